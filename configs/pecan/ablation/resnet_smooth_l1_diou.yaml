_BASE_: ../paper.yaml
MODEL:
  TIMM: {NAME: resnet101.tv_in1k, CBAM_STAGES: []}
  YOLACT: {BOX_LOSS: smooth_l1}
  NMS: {OVERLAP: diou}
