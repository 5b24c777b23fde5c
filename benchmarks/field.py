"""Measures a model's count error or false negative rate on kinds of image that it was not trained on.

    python benchmarks/field.py SETS [MODEL]

Each subdirectory of SETS contains images and a `counts.csv` with the columns `photo` and `count`. If it also contains
Labelme polygons, which need not cover all objects, the metric is the fraction of them that no detection matches.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

from timing import TableRow, print_table

import d2agri
from d2agri.data.dataset import read_dataset
from d2agri.evaluation.matching import UNMATCHED, match_detections
from d2agri.inference.predictor import Predictor


def read_counts(csv_path: Path) -> dict[str, int]:
    """Return the ground-truth count of each image that has one, by file name."""
    with csv_path.open(encoding="utf-8-sig", newline="") as csv_file:
        return {row["photo"]: int(row["count"]) for row in csv.DictReader(csv_file) if row["count"]}


def count_false_negatives(model: Predictor, dataset_directory: Path) -> int:
    false_negative_count = 0
    for sample in read_dataset(dataset_directory).samples:
        gt_indices = match_detections(model(sample.image_source), sample.labels, same_class=False)
        false_negative_count += len(sample.labels) - int((gt_indices != UNMATCHED).sum())
    return false_negative_count


def sum_count_errors(model: Predictor, dataset_directory: Path, gt_counts: dict[str, int]) -> int:
    return sum(abs(len(model(dataset_directory / name)) - gt_count) for name, gt_count in gt_counts.items())


def evaluate_datasets(model: Predictor, datasets_directory: Path) -> Iterator[TableRow]:
    """Yield one row for each subdirectory of `datasets_directory` that has ground-truth counts."""
    for csv_path in sorted(datasets_directory.glob("*/counts.csv")):
        dataset_directory = csv_path.parent
        gt_counts = read_counts(csv_path)
        if not gt_counts:
            continue
        if any(dataset_directory.glob("*.json")):
            metric_name = "false negatives"
            error_count = count_false_negatives(model, dataset_directory)
        else:
            metric_name = "count error"
            error_count = sum_count_errors(model, dataset_directory, gt_counts)
        object_count = sum(gt_counts.values())
        yield {
            "dataset": dataset_directory.name,
            "images": len(gt_counts),
            "objects": object_count,
            "metric": metric_name,
            "error": f"{error_count / object_count:.1%}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("model", nargs="?", default="grains")
    args = parser.parse_args()
    print_table("Without training", evaluate_datasets(d2agri.load(args.model), args.sets))


if __name__ == "__main__":
    main()
