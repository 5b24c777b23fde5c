# Baseline for datasets that have only box annotations.
_BASE_: mask_rcnn.yaml
MODEL:
  MASK_ON: false
SHORT_RECIPE:
  ALWAYS:
    MODEL:
      ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 48, POSITIVE_FRACTION: 0.5}
