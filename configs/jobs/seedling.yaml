# Reports each plant's growth stage and canopy area and, if the tray has rows and columns, a map of the tray.
job: seedling
ignore_classes: []
tray:
  rows:
  columns:
  # The outer corners of the cells in image pixels, as [[x, y], ...]: top left, top right, bottom right, bottom left.
  # If empty, the tray fills the image.
  corners:
# Leaves are measured as flat, even if the camera's distance is known.
thickness: 0
