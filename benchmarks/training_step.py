"""Times a training step, including data loading, against Detectron2's `DefaultTrainer`.

    python benchmarks/training_step.py [--device cuda]

Both train a ResNet-50 Mask R-CNN on the same synthetic images, with the same batch size, input size and worker count,
and with mixed precision where they support it.
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers
import synthetic_data
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.engine import DefaultTrainer
from detectron2.utils.events import EventStorage
from timing import TableRow, measure_median_ms, print_table

from d2agri.checkpoint.model_file import build_detector
from d2agri.data.dataset import read_dataset
from d2agri.data.loader import load_batches
from d2agri.data.records import Dataset
from d2agri.engine.auto_config import configure_from_labels
from d2agri.engine.solver import Solver
from d2agri.modeling import read_config
from d2agri.workflows.conversion import convert

DATASET_NAME = "synthetic"


@dataclass(frozen=True)
class Workload:
    input_size: int
    batch_size: int
    worker_count: int
    warmup_steps: int
    timing_seconds: float


CPU_WORKLOAD = Workload(input_size=320, batch_size=2, worker_count=0, warmup_steps=1, timing_seconds=6)
GPU_WORKLOAD = Workload(input_size=640, batch_size=8, worker_count=8, warmup_steps=10, timing_seconds=4)


def get_common_overrides(workload: Workload) -> list[object]:
    """Return the config overrides of both trainers, as alternating keys and values."""
    return [
        *("SOLVER.IMS_PER_BATCH", workload.batch_size),
        *("SOLVER.BASE_LR", 1e-6),
        *("MODEL.BACKBONE.FREEZE_AT", 0),
        *("DATALOADER.NUM_WORKERS", workload.worker_count),
    ]


def build_our_config(dataset: Dataset, workload: Workload, device: str) -> CfgNode:
    overrides = [
        *get_common_overrides(workload),
        *("INPUT.MIN_SIZE_TEST", workload.input_size),
        *("INPUT.MAX_SIZE_TEST", workload.input_size),
        *("INPUT.CROP_SIZE", workload.input_size),
        *("MODEL.TIMM.WEIGHTS", "random"),
        *("MODEL.DEVICE", device),
        *("SOLVER.AMP.ENABLED", True),
    ]
    cfg = read_config("rice/ablation/resnet50", [str(token) for token in overrides])
    configure_from_labels(cfg, dataset, dataset)
    return cfg


def build_baseline_trainer(
    dataset_directory: Path, workload: Workload, device: str, work_directory: Path
) -> DefaultTrainer:
    coco_path = work_directory / "labels.json"
    convert(dataset_directory, "coco", coco_path)
    DatasetCatalog.register(DATASET_NAME, partial(load_coco_json, str(coco_path), str(dataset_directory), DATASET_NAME))

    cfg = peers.get_mask_rcnn_config(device, class_count=1)
    cfg.merge_from_list(get_common_overrides(workload))
    cfg.DATASETS.TRAIN = (DATASET_NAME,)
    cfg.OUTPUT_DIR = str(work_directory)
    cfg.INPUT.MIN_SIZE_TRAIN = (workload.input_size,)
    cfg.INPUT.MAX_SIZE_TRAIN = workload.input_size
    cfg.MODEL.RESNETS.NORM = "BN"
    cfg.SOLVER.AMP.ENABLED = device != "cpu"  # Detectron2's AMPTrainer requires CUDA
    with redirect_stdout(io.StringIO()):  # the constructor logs the entire model
        return DefaultTrainer(cfg)


def compare_step_times(device: str, work_directory: Path) -> TableRow:
    workload = CPU_WORKLOAD if device == "cpu" else GPU_WORKLOAD
    dataset_directory = synthetic_data.write_labeled_dataset(work_directory / "images")
    dataset = read_dataset(dataset_directory)

    cfg = build_our_config(dataset, workload, device)
    solver = Solver(cfg, build_detector(cfg))
    batches = load_batches(cfg, dataset.samples, first_step=0)
    baseline_trainer = build_baseline_trainer(dataset_directory, workload, device, work_directory)

    def run_our_step() -> None:
        solver.step(next(batches), step=1, completed_fraction=0.5)

    with EventStorage() as storage:
        baseline_trainer._trainer.storage = storage  # otherwise set by `train`, which is not called
        for _ in range(workload.warmup_steps):
            run_our_step()
            baseline_trainer.run_step()
        our_ms, baseline_ms = measure_median_ms(
            run_our_step, baseline_trainer.run_step, seconds=workload.timing_seconds
        )
    return {
        "batch": f"{workload.batch_size} images of {workload.input_size} px",
        "ours ms": our_ms,
        "`DefaultTrainer` ms": baseline_ms,
        "times faster": baseline_ms / our_ms,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_table("A training step", [compare_step_times(args.device, Path(temporary_directory))])


if __name__ == "__main__":
    main()
