# Improved YOLACT++: Res2Net-101 with CBAM, the CIoU loss, and Fast NMS by DIoU.
_BASE_: ../base/yolact.yaml
MODEL:
  TIMM:
    NAME: res2net101_26w_4s.in1k
    CBAM_STAGES: [res2, res3, res4, res5]
    DEFORM_STAGES: [res3, res4, res5]
    DEFORM_EVERY: 3
  ANCHOR_GENERATOR: {ASPECT_RATIOS: [[1.0, 0.5, 2.0, 0.333333, 3.0]]}
  YOLACT: {BOX_LOSS: ciou, RESCORE: true}
  NMS: {OVERLAP: diou}
SOLVER:
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0001
  # 800 epochs of the paper's 4,800 images.
  MAX_ITER: 960000
  STEPS: [336000, 720000, 840000, 900000]
SHORT_RECIPE:
  ALWAYS:
    # A small crop contains one or two nuts. Copy-paste augmentation multiplies the number of objects per batch.
    INPUT:
      AUGMENT: {PASTE: 0.6}
    SOLVER: {BASE_LR: 0.0006}
