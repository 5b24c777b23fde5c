# The paper's deformable layers, proposal fusion and mask-refined boxes, on a MobileNetV3.
_BASE_: ../base/fast_rcnn.yaml
MODEL:
  TIMM:
    DEFORM_STAGES: [res4]
    DEFORM_EVERY: 6
    DEFORM_MODULATED: false
  FPN: {IN_FEATURES: [res3, res4, res5], OUT_CHANNELS: 96}
  ANCHOR_GENERATOR: {FIT: false, SIZES: [[28, 40], [56, 80], [112, 160]]}
  RPN:
    IN_FEATURES: [p3, p4, p5]
    NMS: {METHOD: fusion}
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 128
    BATCH_SIZE_PER_IMAGE: 128
  ROI_HEADS: {IN_FEATURES: [p3, p4, p5], BATCH_SIZE_PER_IMAGE: 48}
  ROI_BOX_HEAD: {REFINE_BY_MASK: true, POOLER_SAMPLING_RATIO: 1}
  ROI_MASK_HEAD: {NUM_CONV: 2, MASKS_PER_PHOTO: 6, MARGIN: 0.0}
INPUT:
  # Fine-grained classes require a higher resolution.
  TARGET_OBJECT_SIZE: 64
  CROP_SIZE: 224
  # Size and color also distinguish the classes, so their augmentation is weak.
  AUGMENT: {SCALE: [0.8, 1.25], SATURATION: 0.1, HUE: 1.0}
SOLVER:
  IMS_PER_BATCH: 6
