_BASE_: ../paper.yaml
MODEL:
  NMS: {OVERLAP: iou}
