"""Measures the error of lengths and widths, on shapes rasterized as binary masks at random angles and offsets.

    python benchmarks/measurement_error.py

All sizes and errors are in pixels.
"""

import argparse

import numpy as np
from timing import TableRow, print_table

from d2agri import Mask
from d2agri.measurement.geometry import fit_contour, measure_contour

TRIAL_COUNT = 500
# (kind, length, width). Each trial adds a random fraction of a pixel to both sizes.
SHAPES = [
    ("ellipse", 20, 8),
    ("ellipse", 44, 18),
    ("ellipse", 100, 99),
    ("ellipse", 300, 160),
    ("capsule", 70, 22),
    ("rectangle", 80, 40),
]


def rasterize_shape(kind: str, length: float, width: float, rng: np.random.Generator) -> np.ndarray:
    """Return the (S, S) boolean mask of a shape at a random angle and subpixel offset, where S is about 2 x length."""
    half_size = int(length)
    y, x = np.mgrid[-half_size:half_size, -half_size:half_size]
    x_offset = rng.random()
    y_offset = rng.random()
    angle = 2 * np.pi * rng.random()
    # Pixel centers in the shape's coordinate system, as complex numbers.
    points = (x + x_offset + 1j * (y + y_offset)) * np.exp(1j * angle)
    major_distance = np.abs(points.real)
    minor_distance = np.abs(points.imag)
    if kind == "ellipse":
        return np.hypot(major_distance / length, minor_distance / width) <= 0.5

    corner_radius = width / 2 if kind == "capsule" else 0
    major_excess = (major_distance - length / 2 + corner_radius).clip(min=0)
    minor_excess = (minor_distance - width / 2 + corner_radius).clip(min=0)
    return np.hypot(major_excess, minor_excess) <= corner_radius


def measure_errors(kind: str, nominal_length: int, nominal_width: int) -> TableRow:
    rng = np.random.default_rng(0)
    length_errors = []
    width_errors = []
    for _ in range(TRIAL_COUNT):
        length = nominal_length + rng.random()
        width = nominal_width + rng.random()
        actual = measure_contour(fit_contour(Mask(rasterize_shape(kind, length, width, rng))))
        # The maximum Feret diameter of a rectangle is its diagonal.
        expected_length = np.hypot(length, width) if kind == "rectangle" else length
        length_errors.append(actual.length - expected_length)
        width_errors.append(actual.width - width)

    absolute_errors = np.abs(length_errors + width_errors)
    return {
        "shape, px": f"{kind}, {nominal_length} x {nominal_width}",
        "length bias": f"{np.mean(length_errors):+.2f}",
        "width bias": f"{np.mean(width_errors):+.2f}",
        "95% within": f"{np.quantile(absolute_errors, 0.95):.2f}",
        "maximum": f"{absolute_errors.max():.2f}",
        "within 0.5 px": f"{np.mean(absolute_errors < 0.5):.1%}",
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table("Feret diameters", (measure_errors(kind, length, width) for kind, length, width in SHAPES))


if __name__ == "__main__":
    main()
