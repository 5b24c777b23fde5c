# Plain YOLACT on a ResNet-101, without the recursive FPN.
_BASE_: yolact_rf.yaml
MODEL:
  BACKBONE: {NAME: build_yolact_fpn_backbone}
  FPN: {IN_FEATURES: [res3, res4, res5], EXTRA_LEVELS: 2}
  YOLACT: {IN_FEATURES: [p3, p4, p5, p6, p7], PROTO_FEATURE: p3}
