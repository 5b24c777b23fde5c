# Mask R-CNN with heads of the standard width.
_BASE_: ../../base/rice_heads.yaml
MODEL:
  TIMM: {NAME: resnet50.a1_in1k}
  FPN: {OUT_CHANNELS: 256}
  ROI_BOX_HEAD: {FC_DIM: 1024}
  ROI_MASK_HEAD: {CONV_DIM: 256}
