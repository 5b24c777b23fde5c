# The paper's recursive FPN, ASPP and P2 prototypes, on a MobileNetV3 whose last two stages run twice.
_BASE_: ../base/fast_yolact.yaml
MODEL:
  BACKBONE: {NAME: build_recursive_fpn_backbone}
  FPN: {FEEDBACK_FROM: res4}
  YOLACT: {PROTO_DIMS: [48, 0, 24]}
INPUT:
  # Young leaves and their stalks are thin, and require a higher resolution.
  TARGET_OBJECT_SIZE: 52
  AUGMENT: {PASTE: 0.3}
