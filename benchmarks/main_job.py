"""Trains and predicts through the command line on one device, and compares the measurements with the CPU's in fp32.

    python benchmarks/main_job.py [--device cuda] [--data DIR] [--minutes 1]

`train_net.py` fine-tunes `grains` on the labelled images in DIR, or on synthetic ones. `d2agri predict` then measures
them, with the trained model and with `grains`. The exit status is 1 if counts or lengths exceed their tolerance.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import synthetic_data
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from timing import print_table

from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

REPOSITORY = Path(__file__).parents[1]
SHIPPED_WEIGHTS = BUNDLED_MODEL_DIRECTORY / "grains.safetensors"
MAX_COUNT_ERROR_PERCENT = 1.0
MAX_LENGTH_ERROR_PERCENT = 0.5

# For each image, (N, 3): the x and y of each object's centroid, and its length, in pixels.
Measurements = dict[str, np.ndarray]


@dataclass(frozen=True)
class Comparison:
    """The differences between two runs on the same images."""

    expected_count: int
    count_error_percent: float  # the sum of the images' absolute count differences, over `expected_count`
    length_errors_percent: np.ndarray  # (M,) absolute, for each object that both runs detect

    @property
    def is_within_tolerance(self) -> bool:
        if not len(self.length_errors_percent) or self.count_error_percent > MAX_COUNT_ERROR_PERCENT:
            return False
        return bool(self.length_errors_percent.mean() <= MAX_LENGTH_ERROR_PERCENT)


def compare_measurements(actual: Measurements, expected: Measurements) -> Comparison:
    """Match the objects of each image by centroid, within a quarter of the expected object's length."""
    no_objects = np.empty((0, 3))
    count_difference = 0
    length_errors = []
    for image_name in actual.keys() | expected.keys():
        actual_objects = actual.get(image_name, no_objects)
        expected_objects = expected.get(image_name, no_objects)
        count_difference += abs(len(actual_objects) - len(expected_objects))
        distances = cdist(actual_objects[:, :2], expected_objects[:, :2])
        is_near = distances < expected_objects[:, 2] / 4
        costs = np.where(is_near, distances, distances.sum() + 1)
        for actual_index, expected_index in zip(*linear_sum_assignment(costs), strict=True):
            if is_near[actual_index, expected_index]:
                length_errors.append(abs(actual_objects[actual_index, 2] / expected_objects[expected_index, 2] - 1))
    expected_count = sum(len(objects) for objects in expected.values())
    return Comparison(expected_count, 100 * count_difference / max(expected_count, 1), 100 * np.array(length_errors))


def read_measurements(csv_path: Path) -> Measurements:
    objects_by_image = defaultdict(list)
    with csv_path.open(encoding="utf-8-sig", newline="") as csv_file:
        for row in csv.DictReader(csv_file):
            objects_by_image[row["photo"]].append([float(row[column]) for column in ("x_px", "y_px", "length_px")])
    return {image_name: np.array(objects) for image_name, objects in objects_by_image.items()}


def train_model(data_directory: Path, run_directory: Path, device: str, minutes: float) -> dict[str, object]:
    """Fine-tune the shipped model, and return a table row."""
    settings = {
        "MODEL.WEIGHTS": SHIPPED_WEIGHTS,
        "MODEL.DEVICE": device,
        "DATASETS.TRAIN": data_directory,
        "OUTPUT_DIR": run_directory,
        "SOLVER.MINUTES": minutes,
        "SOLVER.IMS_PER_BATCH": 0,  # derived from the device
        "INPUT.MIN_SIZE_TEST": 0,  # derived from the labels
        "INPUT.MAX_SIZE_TEST": 0,
        "INPUT.CROP_SIZE": 0,
        "TEST.VALIDATIONS": 1,
    }
    command = [sys.executable, "train_net.py", "--config-file", "configs/rice/grains.yaml"]
    for key, value in settings.items():
        command += [key, str(value)]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    history = json.loads((run_directory / "metrics.json").read_text())
    return {"device": device, "minutes": minutes, "steps": history["step"], "AP": history["validations"][-1]["ap"]}


def run_prediction(model: Path | str, images: Path, output_directory: Path, *options: str) -> Measurements:
    command = [sys.executable, "-m", "d2agri", "predict", model, images, "--out", output_directory, *options]
    subprocess.run(command, check=True)
    return read_measurements(output_directory / "objects.csv")


def compare_with_cpu(model: Path | str, weights: Path, images: Path, work_directory: Path, device: str) -> Comparison:
    """Compare `model` on `device`, with default settings, against `weights` on the CPU, with `--exact`."""
    with ThreadPoolExecutor() as executor:
        actual = executor.submit(run_prediction, model, images, work_directory / "actual", "--device", device)
        expected = executor.submit(
            run_prediction, weights, images, work_directory / "expected", "--device", "cpu", "--exact"
        )
    return compare_measurements(actual.result(), expected.result())


def format_comparison(model_name: str, comparison: Comparison) -> dict[str, object]:
    length_errors = comparison.length_errors_percent if len(comparison.length_errors_percent) else np.array([np.nan])
    return {
        "model": model_name,
        "objects": comparison.expected_count,
        "matched": len(comparison.length_errors_percent),
        "count difference, %": comparison.count_error_percent,
        "length difference, %: mean": float(length_errors.mean()),
        "99th percentile": float(np.quantile(length_errors, 0.99)),
        "maximum": float(length_errors.max()),
        "within tolerance": "yes" if comparison.is_within_tolerance else "NO",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--data", type=Path, help="labelled images; if it has a val/ directory, only that is measured")
    parser.add_argument("--minutes", type=float, default=1.0, help="of training")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor() as executor:
        work_directory = Path(temporary_directory)
        run_directory = work_directory / "run"
        data_directory = (
            args.data.absolute() if args.data else synthetic_data.write_labeled_dataset(work_directory / "images", 6)
        )
        images = data_directory / "val" if (data_directory / "val").is_dir() else data_directory

        shipped_comparison = executor.submit(
            compare_with_cpu, "grains", SHIPPED_WEIGHTS, images, work_directory / "shipped", args.device
        )
        training_row = train_model(data_directory, run_directory, args.device, args.minutes)
        comparisons = {
            "trained": compare_with_cpu(run_directory, run_directory, images, work_directory / "trained", args.device),
            "`grains`": shipped_comparison.result(),
        }

    print_table("Main job: fine-tuning with train_net.py", [training_row])
    rows = [format_comparison(model_name, comparison) for model_name, comparison in comparisons.items()]
    print_table(f"Main job: d2agri predict --device {args.device}, against fp32 on the CPU", rows)
    sys.exit(not all(comparison.is_within_tolerance for comparison in comparisons.values()))


if __name__ == "__main__":
    main()
