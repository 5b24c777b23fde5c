"""The choice of a background for transparent pixels, on which the opaque objects remain visible."""

import cv2
import numpy as np
from PIL import Image

type Rgb = tuple[int, int, int]

WHITE = (255, 255, 255)
# In order of preference: white, black, gray, blue.
BACKGROUND_COLORS = (WHITE, (0, 0, 0), (128, 128, 128), (0, 0, 255))
# A pixel is invisible on a background from which no channel differs by more than this many levels.
MIN_CONTRAST = 40
MAX_INVISIBLE_FRACTION = 0.02
# White paper is an opaque region that covers this fraction of the image...
MIN_PAPER_AREA_FRACTION = 0.5
# ...of which objects cover at least this fraction.
MIN_PAPER_CONTENT_FRACTION = 0.001
PAPER_CONTENT_CONTRAST = 2 * MIN_CONTRAST
ANALYSIS_SIZE = 512


def select_background_color(image: Image.Image) -> Rgb:
    """Return the first of `BACKGROUND_COLORS` that contrasts with the edges of the opaque regions of RGBA `image`."""
    stride = max(image.size) // ANALYSIS_SIZE + 1
    pixels = np.asarray(image)[::stride, ::stride]
    colors = pixels[..., :3].astype(np.int16)
    is_opaque = pixels[..., 3] > 127
    padded = np.pad(is_opaque, 1, mode="edge")
    is_interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    edge_colors = colors[is_opaque & ~is_interior]
    if not len(edge_colors) or _is_paper(colors, is_opaque):
        return WHITE

    def compute_invisible_fraction(background_color: Rgb) -> float:
        """All acceptable fractions are equal, so that the order of preference decides among them."""
        is_invisible = np.abs(edge_colors - background_color).max(axis=1) <= MIN_CONTRAST
        return max(float(is_invisible.mean()), MAX_INVISIBLE_FRACTION)

    return min(BACKGROUND_COLORS, key=compute_invisible_fraction)


def _is_paper(colors: np.ndarray, is_opaque: np.ndarray) -> bool:
    """Return whether the opaque pixels are themselves a background with objects, as in a scan that was rotated."""
    _, label_map = cv2.connectedComponents(is_opaque.view(np.uint8))
    largest_label = np.bincount(label_map[is_opaque]).argmax()
    is_in_largest_region = label_map == largest_label
    if is_in_largest_region.mean() < MIN_PAPER_AREA_FRACTION:
        return False
    is_content = colors[is_in_largest_region].min(axis=1) < 255 - PAPER_CONTENT_CONTRAST
    return bool(is_content.mean() >= MIN_PAPER_CONTENT_FRACTION)
