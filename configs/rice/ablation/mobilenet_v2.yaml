_BASE_: resnet50.yaml
MODEL:
  TIMM: {NAME: mobilenetv2_100.ra_in1k}
