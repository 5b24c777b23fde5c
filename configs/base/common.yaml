# Base config of all models. d2agri/config/defaults.py documents the keys that Detectron2 does not have.
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {FREEZE_AT: 0}
INPUT:
  FORMAT: RGB
  MASK_FORMAT: bitmask
  # A value of 0 is derived from the dataset.
  MIN_SIZE_TEST: 0
  MAX_SIZE_TEST: 0
TEST:
  DETECTIONS_PER_IMAGE: 0
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false
SOLVER:
  WARMUP_ITERS: 500
  WARMUP_FACTOR: 0.1
  CHECKPOINT_PERIOD: 200
SEED: 0
