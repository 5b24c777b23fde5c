"""Times complete tasks on real images, against other tools. Requires `ultralytics` and `scikit-image`.

    python benchmarks/end_to_end.py SETS WORK [--device cuda] [PART ...]

SETS and WORK are those of accuracy.py, whose trained models this benchmark uses.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import peers
from accuracy import D2AGRI_EXECUTABLE, MODELS_BY_DATASET
from detectron2.config import CfgNode
from skimage.measure import regionprops_table
from timing import TableRow, format_speedup_columns, measure_median_ms, print_table

import d2agri
from d2agri.calibration.scale import PIXEL_SCALE
from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.model_file import build_detector
from d2agri.data.dataset import read_dataset
from d2agri.data.resize import ResizeShortestEdge
from d2agri.inference.backends.torch_backend import TorchBackend
from d2agri.inference.predictor import NO_RETRY
from d2agri.io.images import read_image
from d2agri.measurement.morphometry import measure_objects
from d2agri.modeling import read_config
from d2agri.workflows.evaluation import evaluate
from d2agri.workflows.inspection import predict
from d2agri.workflows.onnx_export import export

CPU_DIRECTORY_IMAGE_COUNT = 100
GPU_DIRECTORY_IMAGE_COUNT = 1000
MAX_MEASURED_MASKS = 1000
REGION_PROPERTIES = [
    "feret_diameter_max",
    "area",
    "perimeter",
    "axis_major_length",
    "axis_minor_length",
    "orientation",
    "centroid",
]


@dataclass(frozen=True)
class BenchmarkContext:
    """The inputs of all parts of the benchmark."""

    datasets_directory: Path
    work_directory: Path
    temporary_directory: Path
    device: str

    def get_run_directory(self, dataset_name: str, variant: str = "quick") -> Path:
        """Return the run that accuracy.py trained for the row `{dataset_name}-{variant}`."""
        return self.work_directory / f"{dataset_name}-{variant}" / "run"

    def get_val_directory(self, dataset_name: str) -> Path:
        return self.datasets_directory / dataset_name / "val"

    def read_median_image(self, dataset_name: str) -> np.ndarray:
        """Read the validation image with the median number of objects."""
        samples = read_dataset(self.get_val_directory(dataset_name)).samples
        sorted_samples = sorted(samples, key=lambda sample: len(sample.labels))
        return read_image(sorted_samples[len(samples) // 2].image_source)


def format_row(task: str, baseline: str, our_ms: float, baseline_ms: float) -> TableRow:
    return {"task": task, "baseline": baseline, **format_speedup_columns(our_ms, baseline_ms)}


def bind_untrained_network(cfg: CfgNode, image: np.ndarray, exact: bool) -> Callable[[], object]:
    """Return a function that runs a network with random weights once on `image`, without post-processing."""
    backend = TorchBackend(build_detector(cfg), cfg, ModelMetadata(), exact)
    input_size = ResizeShortestEdge.from_config(cfg)(*image.shape[:2])
    min_score = 0
    return partial(backend, image, input_size, min_score, NO_RETRY)


def time_paper_configs(context: BenchmarkContext) -> Iterator[TableRow]:
    """Time the `paper` configs. They have no trained weights, so each is configured to return 20 detections."""
    overrides = [
        *("MODEL.TIMM.WEIGHTS", "random"),
        *("MODEL.DEVICE", context.device),
        *("TEST.DETECTIONS_PER_IMAGE", "20"),
        *("MODEL.SCORE_FLOOR", "0"),
    ]
    for dataset_name, model_name in MODELS_BY_DATASET.items():
        cfg = read_config(f"{model_name}/paper", overrides)
        cfg.MODEL.CLASS_NAMES = ["object"]
        image = context.read_median_image(dataset_name)
        run_default = bind_untrained_network(cfg, image, exact=False)
        run_exact = bind_untrained_network(cfg, image, exact=True)
        run_baseline = peers.use_torchvision_operators()(run_exact)
        our_ms, baseline_ms = measure_median_ms(run_default, run_baseline, warmup_calls=3)
        yield format_row(f"`{model_name}/paper`", "fp32 on torchvision's operators", our_ms, baseline_ms)


def time_directory_prediction(context: BenchmarkContext) -> Iterator[TableRow]:
    """Time `predict`, which also measures and writes overlays, masks and the report. The baseline only segments."""
    image_count = CPU_DIRECTORY_IMAGE_COUNT if context.device == "cpu" else GPU_DIRECTORY_IMAGE_COUNT
    image_directory = context.temporary_directory / "images"
    image_directory.mkdir()
    source_paths = sorted(context.get_val_directory("beans").glob("*.jpg"))
    for image_index, source_path in enumerate(islice(cycle(source_paths), image_count)):
        shutil.copyfile(source_path, image_directory / f"{image_index}.jpg")

    output_directory = context.temporary_directory / "predictions"
    run_directories = {
        "`pecan`": context.get_run_directory("beans"),
        "`grains`, fine-tuned": context.get_run_directory("beans", "fine-tuned"),
    }
    for model_name, run_directory in run_directories.items():
        start_time = time.perf_counter()
        summary = predict(run_directory, [image_directory], output_directory, device=context.device)
        our_ms = 1000 * (time.perf_counter() - start_time)

        input_size = d2agri.load(run_directory).resize_transform.max_size
        objects_per_image = round(summary["objects"] / image_count)
        peer_options = peers.get_yolo_options(input_size, objects_per_image, context.device)
        start_time = time.perf_counter()
        for result in peers.load_yolo("yolo26n-seg").predict(image_directory, stream=True, **peer_options):
            result.cpu()
        baseline_ms = 1000 * (time.perf_counter() - start_time)
        yield format_row(f"{image_count:,} images to CSV, {model_name}", "YOLO26n-seg, streamed", our_ms, baseline_ms)


def time_measurement(context: BenchmarkContext) -> Iterator[TableRow]:
    """Time `measure_objects` on predicted masks. Unlike scikit-image, it also computes the minimum Feret diameter."""
    image = np.tile(context.read_median_image("sorghum"), (2, 3, 1))
    model = d2agri.load(context.get_run_directory("sorghum"), context.device)
    detections = model(image, scale=model.metadata.sizes.scale)[:MAX_MEASURED_MASKS]
    label_image = np.zeros(image.shape[:2], np.int32)
    for label, mask in enumerate(detections.get_masks_or_ellipses(), start=1):
        label_image[mask.window][mask.pixels] = label

    our_ms, baseline_ms = measure_median_ms(
        partial(measure_objects, detections, PIXEL_SCALE),
        partial(regionprops_table, label_image, properties=REGION_PROPERTIES),
        seconds=1,
    )
    yield format_row(f"Measuring {len(detections):,} masks", "`regionprops`", our_ms, baseline_ms)


def time_int8_export(context: BenchmarkContext) -> Iterator[TableRow]:
    """Time int8 ONNX exports against fp32 ones, always on the CPU."""
    fp32_path = context.temporary_directory / "fp32.onnx"
    int8_path = context.temporary_directory / "int8.onnx"
    for dataset_name in ("sorghum", "tomatoes"):
        run_directory = context.get_run_directory(dataset_name)
        val_directory = context.get_val_directory(dataset_name)
        export(run_directory, fp32_path, val_directory)
        int8_report = export(run_directory, int8_path, val_directory, int8=True)
        fp32_metrics, int8_metrics = int8_report["versions"][-2:]
        ap_change = int8_metrics["AP"] - fp32_metrics["AP"]

        image = context.read_median_image(dataset_name)
        run_int8 = partial(d2agri.load(int8_path, "cpu"), image)
        run_fp32 = partial(d2agri.load(fp32_path, "cpu"), image)
        int8_ms, fp32_ms = measure_median_ms(run_int8, run_fp32, seconds=2, warmup_calls=2)
        task = f"`{MODELS_BY_DATASET[dataset_name]}` as int8, AP {ap_change:+.1f}"
        yield format_row(task, "its fp32 export", int8_ms, fp32_ms)


def evaluate_ap(context: BenchmarkContext, dataset_name: str, exact: bool) -> float:
    """Return the mask AP of a dataset's run, or its box AP if it predicts no masks."""
    run_directory = context.get_run_directory(dataset_name)
    metrics = evaluate(run_directory, context.get_val_directory(dataset_name), device=context.device, exact=exact)
    return (metrics["mask"] or metrics["box"])["ap"]


def time_fast_path(context: BenchmarkContext) -> Iterator[TableRow]:
    """Time the default inference against `--exact`."""
    for dataset_name, model_name in MODELS_BY_DATASET.items():
        ap_change = evaluate_ap(context, dataset_name, exact=False) - evaluate_ap(context, dataset_name, exact=True)
        run_directory = context.get_run_directory(dataset_name)
        image = context.read_median_image(dataset_name)
        run_default = partial(d2agri.load(run_directory, context.device), image)
        run_exact = partial(d2agri.load(run_directory, context.device, exact=True), image)
        default_ms, exact_ms = measure_median_ms(run_default, run_exact, warmup_calls=3)
        yield format_row(f"`{model_name}` by default, AP {ap_change:+.2f}", "`--exact`", default_ms, exact_ms)


def bind_command(*arguments: str | Path) -> Callable[[], object]:
    return partial(subprocess.run, arguments, capture_output=True, check=True)


def time_startup(context: BenchmarkContext) -> Iterator[TableRow]:
    """Time short commands, each in a new process, against importing torch."""
    val_directory = context.get_val_directory("beans")
    image_path = next(val_directory.glob("*.jpg"))
    run_directory = context.get_run_directory("beans")
    check_output = context.temporary_directory / "check"
    predict_output = context.temporary_directory / "single_image"
    arguments_by_task: dict[str, list[str | Path]] = {
        "`d2agri --help`": ["--help"],
        "`d2agri check` on 25 images": ["check", val_directory, "--out", check_output],
        "`d2agri predict grains` on one image": ["predict", "grains", image_path, "--out", predict_output],
        "`d2agri predict` with torch on one image": ["predict", run_directory, image_path, "--out", predict_output],
    }
    commands = [bind_command(D2AGRI_EXECUTABLE, *arguments) for arguments in arguments_by_task.values()]
    *command_times_ms, import_ms = measure_median_ms(*commands, bind_command(sys.executable, "-c", "import torch"))
    for task, command_ms in zip(arguments_by_task, command_times_ms, strict=True):
        yield format_row(task, "`import torch` alone", command_ms, import_ms)


PARTS = {
    "paper": time_paper_configs,
    "folder": time_directory_prediction,
    "measuring": time_measurement,
    "int8": time_int8_export,
    "fast_path": time_fast_path,
    "start_up": time_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(args.sets, args.work, Path(temporary_directory), args.device)
        print_table("End to end", (row for part_name in args.parts or PARTS for row in PARTS[part_name](context)))


if __name__ == "__main__":
    main()
