# Mask R-CNN with deformable res3 to res5, and Soft-NMS with box fusion on the proposals.
_BASE_: [../base/rcnn.yaml, ../base/short_rcnn.yaml]
MODEL:
  TIMM:
    NAME: resnet50.a1_in1k
    FREEZE_NORM: true
    DEFORM_STAGES: [res3, res4, res5]
    DEFORM_MODULATED: false
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256]]}
  RPN: {NMS: {METHOD: fusion}, PRE_NMS_TOPK_TRAIN: 500, POST_NMS_TOPK_TRAIN: 512}
  ROI_BOX_HEAD: {CANONICAL_LEVEL: 5, REFINE_BY_MASK: true}
INPUT:
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1024
  CROP_SIZE: 800
  AUGMENT: {SCALE: [0.8, 1.25], BRIGHTNESS: 0.0, CONTRAST: 0.0, SATURATION: 0.0, HUE: 0.0, BLUR: 0.0}
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  MAX_ITER: 20000
  STEPS: []
SHORT_RECIPE:
  ALWAYS:
    MODEL:
      ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 24}
      ROI_MASK_HEAD: {MASKS_PER_PHOTO: 1}
    # Fine-grained classes require a higher resolution.
    INPUT: {TARGET_OBJECT_SIZE: 48}
    SOLVER: {BASE_LR: 0.0004}
    # An undertrained model predicts hundreds of masks per image, which takes this mask head minutes on a CPU.
    TEST: {VALIDATIONS: 1}
