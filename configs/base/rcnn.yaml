# Base config of all ProduceRCNN models.
_BASE_: common.yaml
MODEL:
  META_ARCHITECTURE: ProduceRCNN
  MASK_ON: true
  BACKBONE: {NAME: build_timm_fpn_backbone}
  FPN: {IN_FEATURES: [res2, res3, res4, res5]}
  PROPOSAL_GENERATOR: {NAME: SuppressingRPN}
  RPN: {IN_FEATURES: [p2, p3, p4, p5], PRE_NMS_TOPK_TRAIN: 2000, POST_NMS_TOPK_TRAIN: 1000}
  ROI_HEADS: {NAME: PyramidROIHeads, IN_FEATURES: [p2, p3, p4, p5]}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
  ROI_MASK_HEAD: {NUM_CONV: 4}
