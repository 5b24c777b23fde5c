_BASE_: ../paper.yaml
MODEL:
  DARKNET: {BLOCKS: [1, 2, 8, 8, 4]}
  YOLO: {NECK_CONVS: 5}
