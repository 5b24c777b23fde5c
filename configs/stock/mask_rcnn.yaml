# Baseline: Detectron2's stock Mask R-CNN R50-FPN, with timm's ImageNet weights and the short recipe of the papers.
_BASE_: [../base/common.yaml, ../base/short_recipe.yaml]
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  MASK_ON: true
  BACKBONE: {NAME: build_timm_fpn_backbone, FREEZE_AT: 2}
  TIMM: {NAME: resnet50.a1_in1k, FREEZE_NORM: true}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], EXTRA_LEVELS: 1}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5]}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
  ROI_MASK_HEAD: {NUM_CONV: 4}
INPUT:
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  CROP_SIZE: 800
  AUGMENT: {SCALE: [0.8, 1.0], ROTATION: 0.0, BRIGHTNESS: 0.0, CONTRAST: 0.0, SATURATION: 0.0, HUE: 0.0, BLUR: 0.0}
SOLVER:
  # Detectron2's schedule for COCO, at an eighth of its batch and learning rate.
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  MAX_ITER: 90000
  STEPS: [60000, 80000]
SHORT_RECIPE:
  ALWAYS:
    MODEL:
      RPN: {PRE_NMS_TOPK_TRAIN: 200, POST_NMS_TOPK_TRAIN: 100, BATCH_SIZE_PER_IMAGE: 128}
      # Detectron2 runs the mask head on every foreground proposal, which dominates the time of an iteration.
      ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 24, POSITIVE_FRACTION: 0.2}
    INPUT: {TARGET_OBJECT_SIZE: 36}
    SOLVER: {BASE_LR: 0.0004}
    # An undertrained model predicts hundreds of masks per image, which takes this mask head minutes on a CPU.
    TEST: {VALIDATIONS: 1}
  RANDOM:
    MODEL:
      BACKBONE: {FREEZE_AT: 0}
