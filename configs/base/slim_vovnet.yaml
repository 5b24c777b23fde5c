# RiceInstNet's backbone: two slim VoVNetV2 branches in parallel.
MODEL:
  TIMM:
    NAME: ese_vovnet39b
    WEIGHTS: random
    BRANCHES: 2
    ARGS:
      stem_chs: [32, 32, 64]
      stage_conv_chs: [48, 64, 80, 96]
      stage_out_chs: [80, 192, 256, 384]
      layer_per_block: 2
      block_per_stage: [1, 1, 1, 1]
