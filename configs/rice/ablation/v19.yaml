# One branch of the full-width VoVNetV2-19.
_BASE_: one_branch.yaml
MODEL:
  TIMM:
    ARGS:
      stem_chs: [64, 64, 128]
      stage_conv_chs: [128, 160, 192, 224]
      stage_out_chs: [256, 512, 768, 1024]
      layer_per_block: 3
