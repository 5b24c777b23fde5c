_BASE_: ../paper.yaml
MODEL:
  YOLACT: {BOX_LOSS: ciou}
  NMS: {OVERLAP: diou}
