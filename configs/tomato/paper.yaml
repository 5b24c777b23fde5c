# Light YOLOv3: a slim Darknet with Mish, anchors clustered from the dataset, and NMS by CIoU.
_BASE_: [../base/common.yaml, ../base/short_recipe.yaml]
MODEL:
  META_ARCHITECTURE: YOLOv3
  BACKBONE: {NAME: build_darknet_backbone}
  DARKNET: {BLOCKS: [1, 2, 4, 4, 1]}
  YOLO: {NECK_CONVS: 1}
  NMS: {OVERLAP: ciou}
  SCORE_FLOOR: 0.005
INPUT:
  MIN_SIZE_TEST: 416
  MAX_SIZE_TEST: 416
  CROP_SIZE: 416
  AUGMENT: {SCALE: [1.0, 1.0], ROTATION: 15.0, BRIGHTNESS: 0.0, CONTRAST: 0.5, SATURATION: 0.5, HUE: 36.0, GREY: 0.1}
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0005
  LR_SCHEDULER_NAME: WarmupCosineLR
  # 100 epochs of the paper's 1,600 images.
  MAX_ITER: 20000
SHORT_RECIPE:
  ALWAYS:
    MODEL:
      # A higher initial logit, because the gradient of the squared error vanishes where the sigmoid saturates.
      YOLO: {FIRST_OBJECTNESS: -3.0}
    INPUT: {TARGET_OBJECT_SIZE: 24}
    SOLVER: {IMS_PER_BATCH: 6}
