# Greedy NMS on the proposals, instead of Soft-NMS with box fusion.
_BASE_: ../paper.yaml
MODEL:
  RPN: {NMS: {METHOD: greedy}}
