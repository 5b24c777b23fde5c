# YOLACT with ResNet-101 as published: the base config of the pecan and seedling papers.
_BASE_: [common.yaml, short_recipe.yaml]
MODEL:
  META_ARCHITECTURE: YOLACT
  MASK_ON: true
  BACKBONE: {NAME: build_yolact_fpn_backbone}
  TIMM: {NAME: resnet101.tv_in1k, FREEZE_NORM: true}
  FPN: {IN_FEATURES: [res3, res4, res5], EXTRA_LEVELS: 2}
  ANCHOR_GENERATOR:
    SIZES: [[24], [48], [96], [192], [384]]
    ASPECT_RATIOS: [[1.0, 0.5, 2.0]]
  NMS: {METHOD: fast}
INPUT:
  STRETCH: true
  MIN_SIZE_TEST: 550
  MAX_SIZE_TEST: 550
  CROP_SIZE: 550
  AUGMENT: {SCALE: [0.4, 2.0], ROTATION: 0.0, BRIGHTNESS: 32.0, CONTRAST: 0.5, SATURATION: 0.5, HUE: 18.0, BLUR: 0.0}
SOLVER:
  IMS_PER_BATCH: 4
SHORT_RECIPE:
  ALWAYS:
    MODEL:
      YOLACT: {MASKS_PER_PHOTO: 24}
    INPUT:
      TARGET_OBJECT_SIZE: 28
      AUGMENT: {ROTATION: 180.0}
  RANDOM:
    MODEL:
      # Residual blocks are initialized to the identity, and a few hundred iterations change them little.
      TIMM: {SKIP_BLOCKS: 0.7}
