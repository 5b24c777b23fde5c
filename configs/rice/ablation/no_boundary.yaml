# Two backbone branches, and the standard mask head.
_BASE_: [../../base/rice_heads.yaml, ../../base/slim_vovnet.yaml]
