# Box fusion as an additional pass after greedy NMS. FUSE_THRESHOLD is lower, because after NMS at an IoU of 0.7, no
# proposals of one level overlap by more than 0.7.
_BASE_: ../paper.yaml
MODEL:
  RPN: {GREEDY_FIRST: true, NMS: {FUSE_THRESHOLD: 0.5}}
