"""Trains and evaluates each row of the accuracy table, through the command line.

    python benchmarks/accuracy.py SETS WORK [ROW ...]

SETS contains the datasets that docs/measurements.md describes. Their `val` images are never used for training. The
masks are the network's, without contour refinement. Rows that WORK already contains are not run again.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from timing import TableRow, print_table

from d2agri.data.dataset import read_dataset
from d2agri.data.formats.coco import to_coco
from d2agri.utils.filesystem import to_json, write_text

D2AGRI_EXECUTABLE = Path(sys.executable).with_name("d2agri")
# In the beans dataset, images with a lower number show beans, and the others coffee.
FIRST_COFFEE_IMAGE = 25
# AP50 is listed by class for datasets with two or more classes, up to this number.
MAX_LISTED_CLASSES = 3


@dataclass(frozen=True)
class Experiment:
    """One row of the accuracy table.

    Attributes:
        dataset_name: a directory in SETS.
        model_name: the `--model` of `d2agri train`.
        minutes: the training time. None evaluates the model without training.
        uses_composed_scenes: train on the output of `d2agri compose`, without the dataset's labels.
        eval_options: additional options of `d2agri eval`.
        train_image_count: train on this many images. None uses all.
    """

    dataset_name: str
    model_name: str
    minutes: float | None = None
    uses_composed_scenes: bool = False
    eval_options: tuple[str, ...] = ()
    train_image_count: int | None = None


MODELS_BY_DATASET = {
    "beans": "pecan",
    "sorghum": "rice",
    "leaves": "seedling",
    "tomatoes": "tomato",
    "coins": "filter_bag",
}
DROP_REFERENCE = ("--drop", "reference")
EXPERIMENTS = {
    **{f"{dataset}-quick": Experiment(dataset, model, 2.5) for dataset, model in MODELS_BY_DATASET.items()},
    **{f"{dataset}-fine-tuned": Experiment(dataset, "grains", 2.5) for dataset in MODELS_BY_DATASET},
    "leaves-five-images": Experiment("leaves", "grains", 1, train_image_count=5),
    "beans-composed": Experiment("beans", "grains", 3, uses_composed_scenes=True, eval_options=DROP_REFERENCE),
    "sorghum-untrained": Experiment("sorghum", "grains"),
    "rice-untrained": Experiment("rice", "grains"),
    "beans-untrained": Experiment("beans", "grains", eval_options=DROP_REFERENCE),
}


def run_d2agri(*arguments: object) -> str:
    """Run the `d2agri` command, and return its standard output."""
    command = [str(argument) for argument in (D2AGRI_EXECUTABLE, *arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def compose_bean_scenes(image_directory: Path, output_directory: Path) -> Path:
    """Compose a dataset from the bean images, and return its path. Label files are not copied, so none can be used."""
    unlabeled_directory = output_directory / "unlabeled"
    for image_path in image_directory.glob("*.jpg"):
        class_name = "bean" if int(image_path.stem) < FIRST_COFFEE_IMAGE else "coffee"
        class_directory = unlabeled_directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image_path, class_directory / image_path.name)
    scene_directory = output_directory / "scenes"
    run_d2agri("compose", unlabeled_directory, "--out", scene_directory)
    return scene_directory


def write_subset(dataset_directory: Path, image_count: int, output_directory: Path) -> Path:
    """Write a COCO file of `image_count` evenly spaced images of a dataset, and return its path."""
    dataset = read_dataset(dataset_directory)
    stride = len(dataset.samples) // image_count
    samples = [replace(sample, split=None) for sample in dataset.samples[::stride][:image_count]]
    subset_path = output_directory / "subset.json"
    write_text(subset_path, to_json(to_coco(samples, dataset.class_names, output_directory)))
    return subset_path


def prepare_training_data(experiment: Experiment, train_directory: Path, output_directory: Path) -> Path:
    if experiment.uses_composed_scenes:
        return compose_bean_scenes(train_directory, output_directory)
    if experiment.train_image_count:
        return write_subset(train_directory, experiment.train_image_count, output_directory)
    return train_directory


def run_experiment(experiment: Experiment, datasets_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Train and evaluate a model.

    Returns:
        The output of `d2agri eval --json`, with the wall time of `d2agri train` under "minutes".
    """
    dataset_directory = datasets_directory / experiment.dataset_name
    model = experiment.model_name
    training_minutes = 0.0
    if experiment.minutes:
        training_data = prepare_training_data(experiment, dataset_directory / "train", output_directory)
        model = str(output_directory / "run")
        shutil.rmtree(model, ignore_errors=True)  # left by an interrupted run
        options = ["--model", experiment.model_name, "--minutes", experiment.minutes, "--out", model]
        start_time = time.monotonic()
        run_d2agri("train", training_data, *options)
        training_minutes = (time.monotonic() - start_time) / 60

    val_directory = dataset_directory / "val"
    if not val_directory.is_dir():
        val_directory = dataset_directory
    output = run_d2agri("eval", model, val_directory, "--json", "--no-refine", *experiment.eval_options)
    return json.loads(output) | {"minutes": training_minutes}


def format_ap(metrics: dict[str, Any]) -> str:
    return f"{metrics['ap']:.1f} / {metrics['ap50']:.1f}"


def format_class_ap50(metrics_by_class: dict[str, Any]) -> str:
    if not 1 < len(metrics_by_class) <= MAX_LISTED_CLASSES:
        return ""
    return ", ".join(f"{class_name} {metrics['ap50']:.1f}" for class_name, metrics in metrics_by_class.items())


def compute_row(experiment_name: str, datasets_directory: Path, work_directory: Path) -> TableRow:
    """Return the table row of an experiment, which is run unless `work_directory` contains its result."""
    experiment = EXPERIMENTS[experiment_name]
    output_directory = work_directory / experiment_name
    result_path = output_directory / "result.json"
    if not result_path.exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        result_path.write_text(json.dumps(run_experiment(experiment, datasets_directory, output_directory)))

    metrics = json.loads(result_path.read_text())
    box_metrics = metrics["box"]
    mask_metrics = metrics["mask"]
    return {
        "row": experiment_name,
        "model": f"`{experiment.model_name}`",
        "minutes": f"{metrics['minutes']:.1f}",
        "box AP / AP50": format_ap(box_metrics),
        "mask AP / AP50": format_ap(mask_metrics) if mask_metrics else "",
        "AP50 by class": format_class_ap50((mask_metrics or box_metrics)["by_class"]),
        "count error": f"{metrics['count_error']:.1f}%",
        "length error": f"{metrics['length_error_percent']['median']:.1f}%" if mask_metrics else "",
        "center offset": f"{metrics['centre_offset_percent']['median']:.1f}%",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", choices=list(EXPERIMENTS))
    args = parser.parse_args()
    print_table("Accuracy", (compute_row(name, args.sets, args.work) for name in args.rows or EXPERIMENTS))


if __name__ == "__main__":
    main()
