_BASE_: resnet50.yaml
MODEL:
  TIMM: {NAME: mobilenetv3_small_100.lamb_in1k}
