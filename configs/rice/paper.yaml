# RiceInstNet: Mask R-CNN with two slim VoVNetV2 branches and a boundary branch in its mask head.
_BASE_: [../base/rice_heads.yaml, ../base/slim_vovnet.yaml]
MODEL:
  ROI_MASK_HEAD: {NAME: BoundaryMaskHead}
