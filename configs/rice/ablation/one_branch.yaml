_BASE_: no_boundary.yaml
MODEL:
  TIMM: {BRANCHES: 1}
