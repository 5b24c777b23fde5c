"""Measures the length error of a model with and without contour refinement.

    python benchmarks/contour_refinement.py drawn | scans SCAN... | labels MODEL DATA

The ground truth is, respectively: the contours of synthetic objects; the half-contrast contours in scans of light
grains on a dark background; the labels of DATA. `drawn` and `scans` use `grains`.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from timing import TableRow, measure_median_ms, print_table

import d2agri
from d2agri import Detections, Mask
from d2agri.inference.predictor import Predictor
from d2agri.io.images import read_image
from d2agri.measurement.contours import extract_contours
from d2agri.measurement.geometry import measure_contour
from d2agri.workflows.evaluation import evaluate

sys.path.append(str(Path(__file__).parents[1]))  # for `tests`, which is not installed
from tests.synthetic.measurement_targets import TARGET_KINDS, generate_target_scene

OBJECT_LENGTHS = (70, 180, 520)  # in pixels
SEEDS = (100, 101)
UPSAMPLING_FACTOR = 8
CROP_MARGIN = 10  # in pixels
# A half-contrast contour that exceeds the mask's area by this factor includes a neighboring grain.
MAX_AREA_RATIO = 1.3
TIMING_SECONDS = 15


def find_half_contrast_contour(image: np.ndarray, mask: Mask) -> np.ndarray | None:
    """Trace a grain at the gray level halfway between it and the background.

    Args:
        image: (H, W, 3) uint8 BGR.
        mask: the grain's predicted mask, which only selects the crop and the pixels for the foreground level.

    Returns:
        (N, 2) x and y in the pixels of `image`, or None if the grain is not isolated.
    """
    left, top, right, bottom = np.add(mask.box, (-CROP_MARGIN, -CROP_MARGIN, CROP_MARGIN, CROP_MARGIN)).clip(min=0)
    crop = cv2.cvtColor(image[top:bottom, left:right], cv2.COLOR_BGR2GRAY).astype(np.float32)
    border_pixels = np.concatenate([crop[0], crop[-1], crop[:, 0], crop[:, -1]])
    foreground_pixels = crop[mask.translate(-left, -top).window][mask.pixels]
    threshold = (np.median(foreground_pixels) + np.median(border_pixels)) / 2
    if border_pixels.max() >= threshold:
        return None

    upsampled_crop = cv2.resize(crop, None, fx=UPSAMPLING_FACTOR, fy=UPSAMPLING_FACTOR)
    foreground_mask = (upsampled_crop > threshold).view(np.uint8)
    contours, _ = cv2.findContours(foreground_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if len(contours) != 1 or cv2.contourArea(contours[0]) >= MAX_AREA_RATIO * mask.area * UPSAMPLING_FACTOR**2:
        return None
    return (contours[0][:, 0] + 0.5) / UPSAMPLING_FACTOR + (left, top)


def compute_length_errors(detections: Detections, gt_contours: list[np.ndarray]) -> list[float]:
    """Return, for each ground-truth contour, the signed length error of the nearest detection in percent."""
    measurements = [instance.pixel_sizes for instance in extract_contours(detections) if instance.pixel_sizes]
    centers = np.array([(measurement.x, measurement.y) for measurement in measurements])
    errors_percent = []
    for gt_contour in gt_contours:
        expected = measure_contour(gt_contour)
        distances = np.linalg.norm(centers - (expected.x, expected.y), axis=1)
        actual = measurements[distances.argmin()]
        errors_percent.append(100 * (actual.length / expected.length - 1))
    return errors_percent


def compute_median_absolute_error(model: Predictor, scenes: list[tuple[np.ndarray, list[np.ndarray]]]) -> float:
    """Return the median absolute length error in percent, over (image, ground-truth contours) pairs."""
    errors_percent = []
    for image, gt_contours in scenes:
        errors_percent += compute_length_errors(model(image), gt_contours)
    return float(np.median(np.abs(errors_percent)))


def compare_on_synthetic_objects(refined_model: Predictor, unrefined_model: Predictor, kind: str) -> TableRow:
    row: TableRow = {"objects": kind}
    for length in OBJECT_LENGTHS:
        scenes = [generate_target_scene(kind, length, seed) for seed in SEEDS]
        refined_error = compute_median_absolute_error(refined_model, scenes)
        unrefined_error = compute_median_absolute_error(unrefined_model, scenes)
        row[f"{length} px"] = f"{refined_error:.2f}% ({unrefined_error:.2f})"
    return row


def compare_on_scan(refined_model: Predictor, unrefined_model: Predictor, scan_path: Path) -> TableRow:
    image = read_image(scan_path)
    refined_detections = refined_model(image)
    unrefined_detections = unrefined_model(image)
    contours = [find_half_contrast_contour(image, mask) for mask in unrefined_detections.get_masks_or_ellipses()]
    gt_contours = [contour for contour in contours if contour is not None]

    refined_ms, unrefined_ms = measure_median_ms(
        partial(d2agri.Inspector(refined_model), image),
        partial(d2agri.Inspector(unrefined_model), image),
        seconds=TIMING_SECONDS,
    )
    return {
        "scan": scan_path.name,
        "grains": len(unrefined_detections),
        "isolated": len(gt_contours),
        "unrefined bias": f"{np.median(compute_length_errors(unrefined_detections, gt_contours)):+.2f}%",
        "bias": f"{np.median(compute_length_errors(refined_detections, gt_contours)):+.2f}%",
        "added time": f"{refined_ms / unrefined_ms - 1:+.0%} of {unrefined_ms:.0f} ms",
    }


def compare_on_labels(model_path: Path, dataset_path: Path) -> TableRow:
    refined_metrics = evaluate(model_path, dataset_path)
    unrefined_metrics = evaluate(model_path, dataset_path, refine=False)
    refined_bias = refined_metrics["length_error_percent"]["bias"]
    unrefined_bias = unrefined_metrics["length_error_percent"]["bias"]
    return {
        "data": dataset_path,
        "mask AP": f"{refined_metrics['mask']['ap']:.1f} ({unrefined_metrics['mask']['ap']:.1f})",
        "length bias": f"{refined_bias:+.1f}% ({unrefined_bias:+.1f})",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="part", required=True)
    subparsers.add_parser("drawn")
    subparsers.add_parser("scans").add_argument("scans", nargs="+", type=Path)
    labels_parser = subparsers.add_parser("labels")
    labels_parser.add_argument("model", type=Path)
    labels_parser.add_argument("data", type=Path)
    args = parser.parse_args()

    if args.part == "labels":
        print_table("Against labels (without refinement)", [compare_on_labels(args.model, args.data)])
        return

    refined_model = d2agri.load("grains")
    unrefined_model = d2agri.load("grains", refine=False)
    if args.part == "scans":
        print_table("Scans", (compare_on_scan(refined_model, unrefined_model, path) for path in args.scans))
    else:
        rows = (compare_on_synthetic_objects(refined_model, unrefined_model, kind) for kind in TARGET_KINDS)
        print_table("Median length error (without refinement)", rows)


if __name__ == "__main__":
    main()
