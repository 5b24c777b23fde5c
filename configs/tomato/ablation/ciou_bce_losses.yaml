_BASE_: ../paper.yaml
MODEL:
  YOLO: {BOX_LOSS: ciou, OBJECTNESS_LOSS: bce}
