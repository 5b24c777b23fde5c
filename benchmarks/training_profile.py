"""Reports what one training step of each config costs, on synthetic images and from random weights.

    python benchmarks/training_profile.py [--device cuda] [--steps 10] [CONFIG ...]

Loader time is the CPU time that one worker needs for a batch; `DATALOADER.NUM_WORKERS` of them run beside the step.
Wall time is that of the step alone, on a batch that is already loaded.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import synthetic_data
import torch
from detectron2.utils.events import EventStorage
from gpu_trace import format_trace_columns
from timing import print_table

from d2agri.checkpoint.model_file import build_detector
from d2agri.data.dataset import read_dataset
from d2agri.data.loader import BatchDataset
from d2agri.data.records import Dataset
from d2agri.engine.auto_config import configure_from_labels
from d2agri.engine.solver import Solver
from d2agri.modeling import read_config

MODEL_NAMES = ("pecan", "rice", "seedling", "tomato", "filter_bag")
CONFIG_NAMES = ["rice/grains", *(f"{name}/{recipe}" for recipe in ("fast", "paper") for name in MODEL_NAMES)]
WARMUP_STEPS = 2
TRACED_STEPS = 1  # the profiler takes far longer to list a step's kernels than the GPU to run them


def profile_config(config_name: str, dataset: Dataset, device: str, step_count: int) -> dict[str, object]:
    cfg = read_config(config_name, ["MODEL.TIMM.WEIGHTS", "random", "MODEL.DEVICE", device, "SOLVER.BASE_LR", "1e-6"])
    configure_from_labels(cfg, dataset, dataset)
    torch.manual_seed(0)
    solver = Solver(cfg, build_detector(cfg).train())

    batches = BatchDataset(cfg, dataset.samples)
    batches[0]  # fills the cache of decoded images
    start_time = time.process_time()
    batch = batches[0]
    loader_seconds = time.process_time() - start_time

    def run_step() -> None:
        if solver.step(batch, 0, 0.0) is None:
            raise RuntimeError(f"The loss of {config_name} is not finite, so the optimizer step was skipped.")

    step_seconds = []
    with EventStorage():
        for _ in range(WARMUP_STEPS + step_count):
            start_time = time.perf_counter()
            run_step()  # waits for the GPU, as it returns the losses
            step_seconds.append(time.perf_counter() - start_time)
        trace_columns = format_trace_columns(run_step, TRACED_STEPS, device)
    return {
        "config": f"`{config_name}`",
        "batch": f"{cfg.SOLVER.IMS_PER_BATCH} x {cfg.INPUT.CROP_SIZE} px",
        "loader ms": 1000 * loader_seconds,
        "wall ms": 1000 * statistics.median(step_seconds[WARMUP_STEPS:]),
    } | trace_columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIG_NAMES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    cv2.setNumThreads(0)  # as in a loader's worker
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset = read_dataset(synthetic_data.write_labeled_dataset(Path(temporary_directory), 6))
        rows = (profile_config(config_name, dataset, args.device, args.steps) for config_name in args.configs)
        print_table(f"A training step on {args.device}", rows)


if __name__ == "__main__":
    main()
