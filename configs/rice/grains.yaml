# Recipe of the bundled model: the heads of `rice` on a pretrained MobileNetV4. scripts/train_grains.py trains it.
_BASE_: ../base/fast_rcnn.yaml
MODEL:
  TIMM: {NAME: mobilenetv4_conv_small.e2400_r224_in1k}
  FPN: {OUT_CHANNELS: 48}
  ANCHOR_GENERATOR: {FIT: false, SIZES: [[14], [26], [48], [96]], ASPECT_RATIOS: [[0.4, 1.0, 2.5]]}
  RPN: {SCORE_FLOOR: 0.1, BATCH_SIZE_PER_IMAGE: 512, PRE_NMS_TOPK_TRAIN: 600, POST_NMS_TOPK_TRAIN: 320}
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 224}
  ROI_BOX_HEAD: {POOLER_SAMPLING_RATIO: 1}
  ROI_MASK_HEAD: {NAME: BoundaryMaskHead, NUM_CONV: 2, MASKS_PER_PHOTO: 24}
  NMS: {THRESHOLD: 0.6}
INPUT:
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 512
  # A model that is trained only on small crops produces false positives in large images.
  CROP_SIZE: 352
  AUGMENT: {SCALE: [0.8, 1.3], HUE: 15.0, SATURATION: 0.4, GREY: 0.08}
SOLVER:
  IMS_PER_BATCH: 3
  BASE_LR: 0.002
  # A low factor preserves the backbone's ImageNet features, which distinguish classes.
  BACKBONE_LR_FACTOR: 0.3
  MAX_ITER: 12265
  WARMUP_ITERS: 200
  CHECKPOINT_PERIOD: 1000
TEST:
  VALIDATIONS: 3
