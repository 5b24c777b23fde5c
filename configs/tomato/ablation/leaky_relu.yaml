_BASE_: ../paper.yaml
MODEL:
  YOLO: {ACTIVATION: leaky_relu}
