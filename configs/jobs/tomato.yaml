# Lists the ripe fruit and, with a depth map for each image, their 3D positions and a picking order.
job: tomato
ignore_classes: []
# A model's only class is also ripe, unless it is in unripe_classes. Fruit that is green in the image is never ripe.
ripe_classes: [ripe]
unripe_classes: [green, unripe, half_ripe]
# The color camera's intrinsics, in pixels. If they are set, each image requires an aligned depth map.
camera:
  fx:
  fy:
  cx:
  cy:
depth:
  # The depth map of row1.jpg is row1_depth.png, with one 16-bit channel.
  suffix: _depth.png
  # The directory of the depth maps, relative to this file. If empty, each is in the directory of its image.
  folder:
  mm_per_unit: 1
  # Depths outside this range are invalid.
  min_mm: 100
  max_mm: 10000
