# Base config of the fast R-CNN models.
_BASE_: [rcnn.yaml, fast_solver.yaml]
MODEL:
  FPN: {OUT_CHANNELS: 64, NORM: BN}
  ANCHOR_GENERATOR: {FIT: true, SIZES: [[16], [32], [64], [128]]}
  PROPOSAL_GENERATOR: {MIN_SIZE: 3}
  # With few proposals, the background samples of the box head are hard negatives.
  RPN: {PRE_NMS_TOPK_TRAIN: 250, POST_NMS_TOPK_TRAIN: 80, BATCH_SIZE_PER_IMAGE: 192}
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 64, POSITIVE_FRACTION: 0.5}
  ROI_BOX_HEAD: {FC_DIM: 256, CLS_AGNOSTIC_BBOX_REG: true}
  ROI_MASK_HEAD: {CONV_DIM: 32, CLS_AGNOSTIC_MASK: true, POOLER_SAMPLING_RATIO: 1, MASKS_PER_PHOTO: 12, MARGIN: 0.1}
