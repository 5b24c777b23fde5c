# The paper's attention, deformable layers, CIoU loss and DIoU Fast NMS, on a MobileNetV3.
_BASE_: ../base/fast_yolact.yaml
MODEL:
  TIMM:
    CBAM_STAGES: [res4, res5]
    DEFORM_STAGES: [res4]
    DEFORM_EVERY: 6
