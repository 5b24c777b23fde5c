"""Measures the calibrations that need no training: the printed sheet in synthetic images, and a coin in real ones.

    python benchmarks/calibration_accuracy.py [DATA CLASS]

DATA is a dataset in which the coin is labeled as CLASS. Without it, the sheet is measured.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from timing import TableRow, print_table

import d2agri
from d2agri.calibration.aruco_sheet import PX_PER_MM, SHEET_LAYOUTS, SheetLayout, draw_sheet
from d2agri.calibration.scale import ReferenceScale
from d2agri.data.dataset import read_dataset
from d2agri.data.synthetic.scenes import SyntheticObject
from d2agri.io.images import ImageWithMetadata, encode_image, read_image
from d2agri.jobs import deserialize_job
from d2agri.measurement.color import bgr_to_lab
from d2agri.pipeline.inspector import LabelInspector

sys.path.append(str(Path(__file__).parents[1]))  # for `tests`, which is not installed
from tests.synthetic.perspective_scenes import PinholeCamera, render_perspective_scene

type Color = tuple[int, int, int]

TILTS = (0, 15, 30)  # in degrees
THICKNESSES = (0, 1)  # relative to an object's width
# Linear gains of the blue, green and red channel.
ILLUMINANTS = {"warm": (0.4, 0.65, 0.9), "cold": (0.8, 0.55, 0.4)}
LIGHT_COLOR = (120, 180, 210)
DARK_COLOR = (60, 90, 150)
OBJECT_LENGTH_MM = 24
OBJECT_WIDTH_MM = 14
OBJECT_CENTERS_MM = list(product((60, 105, 150), (60, 115, 170, 220)))
COIN_DIAMETER_MM = 23


def render_sheet_image(
    layout: SheetLayout,
    color: Color,
    illuminant: tuple[float, float, float],
    tilt: float,
    thickness: float,
    rng: np.random.Generator,
) -> ImageWithMetadata:
    """Render randomly rotated objects of `color` on a sheet, from a random azimuth and with JPEG compression."""
    objects = [
        SyntheticObject("", x, y, OBJECT_LENGTH_MM, OBJECT_WIDTH_MM, rng.uniform(0, 180), color)
        for x, y in OBJECT_CENTERS_MM
    ]
    camera = PinholeCamera(tilt, azimuth=rng.uniform(0, 360))
    pixels = render_perspective_scene(draw_sheet(layout), PX_PER_MM, objects, camera, illuminant, thickness)
    jpeg_bytes = np.frombuffer(encode_image(pixels), np.uint8)
    return ImageWithMetadata(cv2.imdecode(jpeg_bytes, cv2.IMREAD_COLOR), focal_px=camera.focal_px)


def measure_sheet_errors(inspector: d2agri.Inspector, tilt: float, thickness: float) -> TableRow:
    """Measure objects on each sheet layout under each illuminant. This sets the `thickness` of the inspector's job."""
    settings = inspector.job.settings.model_dump() | {"thickness": thickness}
    inspector.job = deserialize_job(settings, inspector.class_names, inspector.scale)

    rng = np.random.default_rng(1)
    is_count_correct = []
    length_errors_percent = []
    color_errors = []
    for layout, illuminant in product(SHEET_LAYOUTS, ILLUMINANTS.values()):
        color = LIGHT_COLOR if layout.dark else DARK_COLOR
        (expected_lab,) = bgr_to_lab(np.array([color], np.uint8))
        image = render_sheet_image(layout, color, illuminant, tilt, thickness, rng)
        rows = inspector.inspect_image("", None, image).rows
        is_count_correct.append(len(rows) == len(OBJECT_CENTERS_MM))
        for row in rows:
            length_errors_percent.append(100 * abs(row["length_mm"] / OBJECT_LENGTH_MM - 1))
            actual_lab = np.array([row["lab_l"], row["lab_a"], row["lab_b"]])
            color_errors.append(np.linalg.norm(actual_lab - expected_lab))
    return {
        "tilt": tilt,
        "objects": "as thick as wide" if thickness else "flat",
        "correct counts": f"{sum(is_count_correct)} of {len(is_count_correct)}",
        "median length error": f"{np.median(length_errors_percent):.2f}%",
        "maximum": f"{max(length_errors_percent):.2f}%",
        "maximum color error": f"{max(color_errors):.1f}",
    }


def measure_coin_errors(dataset_directory: Path, coin_class: str) -> TableRow:
    """Compare the scale from the coin that `grains` detects with the scale from the labeled coin."""
    dataset = read_dataset(dataset_directory)
    inspector = d2agri.Inspector("grains", reference=f"coin={COIN_DIAMETER_MM}")
    label_inspector = LabelInspector(dataset.class_names, "count", ReferenceScale(coin_class, COIN_DIAMETER_MM))

    errors_percent = []
    for sample in dataset.samples:
        actual = inspector(sample.image_source)
        image = ImageWithMetadata(read_image(sample.image_source))
        expected = label_inspector.inspect(sample.name, None, image, sample.labels)
        if actual.mm_per_px and expected.mm_per_px:
            errors_percent.append(100 * (actual.mm_per_px / expected.mm_per_px - 1))
        else:
            print(sample.name, actual.problem or "the labels give no scale", file=sys.stderr)
    absolute_errors = np.abs(errors_percent)
    return {
        "images": len(dataset.samples),
        "with a scale": len(errors_percent),
        "within 2% of the label's": int((absolute_errors <= 2).sum()),
        "median error": f"{np.median(errors_percent):+.1f}%",
        "maximum": f"{absolute_errors.max():.1f}%",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("coin_class", nargs="?")
    args = parser.parse_args()

    if args.data is None:
        inspector = d2agri.Inspector("grains", sheet=True)
        rows = (measure_sheet_errors(inspector, tilt, thickness) for tilt, thickness in product(TILTS, THICKNESSES))
        print_table("Sheet calibration", rows)
    elif args.coin_class is None:
        parser.error("coin_class is required if data is given.")
    else:
        print_table("Coin calibration", [measure_coin_errors(args.data, args.coin_class)])


if __name__ == "__main__":
    main()
