# Overrides of a paper's recipe that apply with --minutes. d2agri/engine/time_budget.py then adapts the batch size and
# the input size to the speed of the device.
SHORT_RECIPE:
  ALWAYS:
    INPUT:
      # Images are resized to a target object size, and training uses small crops of them.
      STRETCH: false
      MIN_SIZE_TEST: 0
      MAX_SIZE_TEST: 0
      CROP_SIZE: 0
      MIN_CROP_SIZE: 96
      TARGET_OBJECT_SIZE: 26
      # Color augmentation is weak, because a short run cannot learn invariance to color.
      AUGMENT: {SCALE: [0.75, 1.33], BRIGHTNESS: 20.0, CONTRAST: 0.2, SATURATION: 0.1, HUE: 0.0, GREY: 0.0}
    SOLVER:
      OPTIMIZER: adamw
      BASE_LR: 0.001
      DEFORM_LR_FACTOR: 0.1
      WEIGHT_DECAY: 0.05
      LR_SCHEDULER_NAME: WarmupCosineLR
      STEPS: []
      MAX_ITER: 0
      WARMUP_ITERS: 50
      # Per process. This, the crop size and the object size are minimums, which increase if the time budget allows.
      IMS_PER_BATCH: 4
      MAX_GRADIENT_NORM: 10.0
      AVERAGE_WEIGHTS: true
      AMP: {ENABLED: true}
    TEST: {SEARCH_SCALE: false}
  PRETRAINED:
    MODEL:
      BACKBONE: {FREEZE_AT: 2}
    SOLVER: {BACKBONE_LR_FACTOR: 0.3}
