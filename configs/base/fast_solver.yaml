# Solver of the fast configs, for datasets of tens of images and minutes of training.
MODEL:
  RELATIVE_SIZES: {LEARN: true}
SOLVER:
  OPTIMIZER: adamw
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.5
  # At the full learning rate, the first updates produce offsets large enough to destroy the pretrained features.
  DEFORM_LR_FACTOR: 0.05
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  # The time budget and the batch size are derived from the dataset and the device.
  MAX_ITER: 0
  IMS_PER_BATCH: 0
  MAX_GRADIENT_NORM: 10.0
  AVERAGE_WEIGHTS: true
  AMP: {ENABLED: true}
