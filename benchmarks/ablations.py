"""Trains each `fast` config with and without a component from its paper, for equal steps and with several seeds.

    python benchmarks/ablations.py SETS WORK [--steps N] [--seeds N] [MODEL ...]

`d2agri table` does the same for the papers' networks. Runs that WORK already contains are not repeated.
"""

import argparse
import json
import math
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from accuracy import MODELS_BY_DATASET
from timing import TableRow, print_table

from d2agri.workflows.training import train

DATASETS_BY_MODEL = {model_name: dataset_name for dataset_name, model_name in MODELS_BY_DATASET.items()}
# Validate only the final weights, without rescoring by size.
VALIDATION_SETTINGS = ["TEST.VALIDATIONS", "1", "MODEL.RELATIVE_SIZES.LEARN", "false"]
# For each model and component, the config overrides that remove the component.
ABLATIONS = {
    "rice": {
        "boundary head": ["MODEL.ROI_MASK_HEAD.NAME", "MaskRCNNConvUpsampleHead"],
        "second branch": ["MODEL.TIMM.BRANCHES", "1"],
    },
    "pecan": {
        "CBAM": ["MODEL.TIMM.CBAM_STAGES", "[]"],
        "CIoU with DIoU NMS": ["MODEL.YOLACT.BOX_LOSS", "smooth_l1", "MODEL.NMS.OVERLAP", "iou"],
    },
    "seedling": {"recursive pyramid": ["MODEL.BACKBONE.NAME", "build_yolact_fpn_backbone"]},
}
# A gain is significant if it exceeds this many standard errors.
MIN_STANDARD_ERRORS = 2.5


def train_and_validate(model_name: str, dataset_directory: Path, run_directory: Path, settings: list[str]) -> float:
    """Return the final validation AP of a run. The model is trained unless `run_directory` holds a finished run."""
    if not (run_directory / "report.html").exists():
        shutil.rmtree(run_directory, ignore_errors=True)
        train(
            dataset_directory / "train",
            run_directory,
            dataset_directory / "val",
            model_name,
            settings=[*settings, *VALIDATION_SETTINGS],
        )
        (run_directory / "checkpoint.pt").unlink()
    history = json.loads((run_directory / "metrics.json").read_text())
    return history["validations"][-1]["ap"]


def format_mean_and_std(values: list[float]) -> str:
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"


def format_gain_columns(full_aps: list[float], ablated_aps: list[float]) -> TableRow:
    """Compare the APs, one for each seed, of the full model and of the model without a component."""
    gain = statistics.mean(full_aps) - statistics.mean(ablated_aps)
    variance = statistics.variance(full_aps) + statistics.variance(ablated_aps)
    standard_error = math.sqrt(variance / len(full_aps))
    if abs(gain) <= MIN_STANDARD_ERRORS * standard_error:
        significance = "no"
    elif gain > 0:
        significance = "helps"
    else:
        significance = "hurts"
    return {
        "AP with": format_mean_and_std(full_aps),
        "AP without": format_mean_and_std(ablated_aps),
        "gain": f"{gain:+.1f}",
        "significant": significance,
    }


def ablate_model(
    model_name: str, datasets_directory: Path, work_directory: Path, step_count: int, seed_count: int
) -> Iterator[TableRow]:
    """Yield one row for each component in `ABLATIONS[model_name]`."""
    dataset_name = DATASETS_BY_MODEL[model_name]

    def train_all_seeds(removed_component: str, overrides: list[str]) -> list[float]:
        aps = []
        for seed in range(seed_count):
            run_name = f"{model_name} without {removed_component}, {step_count} steps, seed {seed}"
            settings = [*overrides, "SOLVER.MAX_ITER", str(step_count), "SEED", str(seed)]
            ap = train_and_validate(model_name, datasets_directory / dataset_name, work_directory / run_name, settings)
            aps.append(ap)
        return aps

    full_aps = train_all_seeds("nothing", [])
    for component, overrides in ABLATIONS[model_name].items():
        ablated_aps = train_all_seeds(component, overrides)
        row: TableRow = {"component": component, "model, dataset": f"`{model_name}`, {dataset_name}"}
        yield row | format_gain_columns(full_aps, ablated_aps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", choices=list(ABLATIONS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error(f"--seeds must be at least 2 to compute a standard deviation, got {args.seeds}.")

    rows = (
        row
        for model_name in args.models or ABLATIONS
        for row in ablate_model(model_name, args.sets, args.work, args.steps, args.seeds)
    )
    print_table("Ablations", rows)


if __name__ == "__main__":
    main()
