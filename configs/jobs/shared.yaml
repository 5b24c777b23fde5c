# The ratio of an object's thickness to its width, or 0 for flat objects. If the camera's distance is known, sizes
# are corrected for it.
thickness: 1
# If not empty, only objects whose center is in one of these regions count. A region is in image pixels:
# {box: [left, top, right, bottom]}, {circle: [x, y, radius]} or {polygon: [[x, y], ...]}.
keep: []
# Objects whose center is in one of these regions do not count.
leave_out: []
# Named regions, each a separate sample, such as {dish1: {circle: [600, 500, 450]}}. Objects in none do not count.
regions: {}
# Objects outside these ranges do not count, such as {length_mm: {min: 2, max: 15}}. The other keys are width_mm,
# area_mm2, length_px, width_px and area_px2.
size_limits: {}
# In video, an object is decided when its center crosses this line or, if both are empty, when it leaves the frame.
decide_at:
  x_px:
  y_px:
