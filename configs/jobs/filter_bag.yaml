# Reports each bag's type, center and opening (a fitted ellipse), and checks them against tolerances.
job: filter_bag
ignore_classes: []
# The nominal major axis of each type, such as {dn130: 130}. This requires a scale.
diameters_mm: {}
# The maximum deviation from the nominal major axis.
tolerance_mm: 2
# The minimum ratio of the minor to the major axis of an undented opening. If empty, it is not checked.
min_roundness:
# Openings are measured as flat, even if the camera's distance is known.
thickness: 0
