# The paper's two branches and boundary head, at half the width. It requires no pretrained weights.
_BASE_: [../base/fast_rcnn.yaml, ../base/slim_vovnet.yaml]
MODEL:
  TIMM:
    ARGS: {stem_chs: [16, 16, 32], stage_conv_chs: [32, 48, 64, 80], stage_out_chs: [48, 96, 160, 224]}
  FPN: {OUT_CHANNELS: 32}
  RPN: {SCORE_FLOOR: 0.1}
  ROI_BOX_HEAD: {POOLER_SAMPLING_RATIO: 1}
  ROI_MASK_HEAD: {NAME: BoundaryMaskHead, NUM_CONV: 2}
INPUT:
  TARGET_OBJECT_SIZE: 26
SOLVER:
  BACKBONE_LR_FACTOR: 1.0
