# The recursive FPN on a ResNet-101.
_BASE_: ../paper.yaml
MODEL:
  TIMM: {NAME: resnet101.tv_in1k}
