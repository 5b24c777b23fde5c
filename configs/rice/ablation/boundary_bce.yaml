_BASE_: ../paper.yaml
MODEL:
  ROI_MASK_HEAD: {BOUNDARY_LOSSES: [bce]}
