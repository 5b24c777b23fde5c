"""Compact encodings of polygons for HTML pages."""

from collections.abc import Iterable

import cv2
import numpy as np

# The fixed-point resolution of coordinates. It must equal the constant in templates/scripts/shapes.js.
STEPS_PER_PIXEL = 10
SIMPLIFICATION_TOLERANCE_PX = 0.12


def _encode_polygon(polygon: np.ndarray) -> list[int]:
    simplified_polygon = cv2.approxPolyDP(polygon.astype(np.float32), SIMPLIFICATION_TOLERANCE_PX, closed=True)[:, 0]
    vertices = np.rint(simplified_polygon * STEPS_PER_PIXEL).astype(int)
    deltas = np.diff(vertices, axis=0, prepend=0)
    return deltas.ravel().tolist()


def encode_polygons(polygons: Iterable[np.ndarray]) -> list[list[int]]:
    """Simplify, quantize and delta-encode polygons.

    Args:
        polygons: each (K, 2), in pixels. Empty ones are dropped.

    Returns:
        For each polygon, [x0, y0, dx1, dy1, ...] in units of 1 / `STEPS_PER_PIXEL` pixels.
    """
    return [_encode_polygon(polygon) for polygon in polygons if len(polygon)]


def encode_svg_path(polygons: Iterable[np.ndarray]) -> str:
    """Return the `d` attribute of an SVG path, with a closed subpath for each (K, 2) polygon."""
    subpaths = []
    for deltas in encode_polygons(polygons):
        coordinates = " ".join(f"{delta / STEPS_PER_PIXEL:g}" for delta in deltas)
        subpaths.append(f"M0 0m{coordinates}z")
    return "".join(subpaths)
