# Plain Mask R-CNN: no deformable convolutions, and greedy NMS on the proposals.
_BASE_: plain_nms.yaml
MODEL:
  TIMM: {DEFORM_STAGES: []}
