# The paper's light neck, Mish, clustered anchors and CIoU NMS, on a pretrained MobileNetV3.
_BASE_: [../base/common.yaml, ../base/fast_solver.yaml]
MODEL:
  META_ARCHITECTURE: YOLOv3
  BACKBONE: {NAME: build_timm_backbone}
  YOLO: {NECK_DIMS: [32, 64, 96], NECK_CONVS: 1, EXTRA_ANCHOR_IOU: 0.5, BOX_LOSS: ciou, OBJECTNESS_LOSS: bce}
  NMS: {OVERLAP: ciou, THRESHOLD: 0.45}
  SCORE_FLOOR: 0.005
INPUT:
  # Color indicates ripeness, and the fruit has a fixed orientation.
  AUGMENT: {ROTATION: 0.0, HUE: 0.0, SATURATION: 0.1}
