# YOLACT-RFX: ResNeXt-101, a recursive feature pyramid with ASPP, and prototypes from P2.
_BASE_: ../base/yolact.yaml
MODEL:
  BACKBONE: {NAME: build_recursive_fpn_backbone}
  # timm's default ResNeXt weights are for non-commercial use only.
  TIMM: {NAME: resnext101_32x4d.gluon_in1k}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], EXTRA_LEVELS: 1}
  YOLACT: {IN_FEATURES: [p2, p3, p4, p5, p6], PROTO_FEATURE: p2}
SOLVER:
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.0005
  # 60 epochs of the paper's 9,600 images.
  MAX_ITER: 144000
  STEPS: [48000, 100800, 117600, 124800]
SHORT_RECIPE:
  ALWAYS:
    # The prototypes have stride 2, which makes a higher resolution expensive.
    INPUT: {TARGET_OBJECT_SIZE: 20}
