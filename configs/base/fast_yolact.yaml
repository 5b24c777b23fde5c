# Base config of the fast YOLACT models.
_BASE_: [common.yaml, fast_solver.yaml]
MODEL:
  META_ARCHITECTURE: YOLACT
  MASK_ON: true
  BACKBONE: {NAME: build_yolact_fpn_backbone}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 64, NORM: BN}
  ANCHOR_GENERATOR:
    FIT: true
    SIZES: [[20, 30], [45, 68], [102, 153]]
    ASPECT_RATIOS: [[1.0, 0.55, 1.8]]
  YOLACT:
    IN_FEATURES: [p3, p4, p5]
    PROTO_FEATURE: p2
    PROTO_DIMS: [48, 48]
    BOX_LOSS: ciou
    MASKS_PER_PHOTO: 24
    MASK_POINTS: 32
  NMS: {METHOD: fast, OVERLAP: diou, THRESHOLD: 0.4}
INPUT:
  AUGMENT: {PASTE: 0.6}
