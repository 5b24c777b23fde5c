# Additional overrides for R-CNN models that apply with --minutes.
_BASE_: short_recipe.yaml
SHORT_RECIPE:
  ALWAYS:
    MODEL:
      # The box head is trained only on the top proposals, so SCORE_FLOOR excludes low-scoring ones in inference.
      RPN: {PRE_NMS_TOPK_TRAIN: 200, POST_NMS_TOPK_TRAIN: 64, BATCH_SIZE_PER_IMAGE: 128, SCORE_FLOOR: 0.1}
      PROPOSAL_GENERATOR: {MIN_SIZE: 3}
      ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 48, POSITIVE_FRACTION: 0.5}
      ROI_MASK_HEAD: {MASKS_PER_PHOTO: 6}
