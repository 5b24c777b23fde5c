# Modulated deformable convolutions (DCNv2).
_BASE_: ../paper.yaml
MODEL:
  TIMM: {DEFORM_MODULATED: true}
