# Counts grains and estimates a lot's defect rates. All images of one command are one lot.
job: rice
ignore_classes: []
# A grain is broken if it is shorter than this fraction of a whole grain.
broken_below: 0.75
# The length of a whole grain, in the unit of the scale. If empty, it is estimated from the lot's longest grains.
whole_length:
# The threshold on the yellowness column, which is the b* of the grain at an exposure that makes its L* 75.
yellow_above_b: 25
# An L* threshold for chalk, under constant lighting. If empty, chalk is relative to the grain's translucent part.
chalky_above_lightness:
# A grain is chalky if at least this fraction of its area is.
chalky_share: 0.5
# The maximum rates of a lot that passes, in percent by area. An empty limit is not checked.
limits:
  broken:
  yellow:
  chalky:
  chalkiness_degree:
