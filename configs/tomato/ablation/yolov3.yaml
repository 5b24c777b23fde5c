# Stock YOLOv3, with the anchors that its authors clustered on COCO.
_BASE_: full_depth.yaml
MODEL:
  YOLO:
    ACTIVATION: leaky_relu
    ANCHORS: [[10, 13], [16, 30], [33, 23], [30, 61], [62, 45], [59, 119], [116, 90], [156, 198], [373, 326]]
    OBJECTNESS_LOSS: bce
  NMS: {OVERLAP: iou}
