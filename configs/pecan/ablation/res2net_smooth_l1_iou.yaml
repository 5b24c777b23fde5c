_BASE_: ../paper.yaml
MODEL:
  YOLACT: {BOX_LOSS: smooth_l1}
  NMS: {OVERLAP: iou}
