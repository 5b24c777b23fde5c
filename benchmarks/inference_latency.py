"""Times inference from a decoded image to masks in host memory, against YOLO26n-seg. Requires `ultralytics`.

    python benchmarks/inference_latency.py WORK [--device cuda] [--seconds 60] [MODEL ...]

The fast configs are first trained on synthetic images, into WORK. Both models run in each of their runtimes, and the
fastest is reported. `tomato` predicts only boxes, so its baseline is YOLO26n.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import synthetic_data
from synthetic_data import IMAGE_SIZE
from timing import TableRow, measure_median_ms, print_table

import d2agri
from d2agri.inference.predictor import Predictor, resolve_model_path
from d2agri.workflows.onnx_export import export
from d2agri.workflows.training import train

MODEL_NAMES = ("grains", "pecan", "rice", "seedling", "tomato", "filter_bag")
WARMUP_CALLS = 8


def prepare_model(model_name: str, work_directory: Path, device: str, training_seconds: float) -> Path:
    """Return the path of a model's weights. A config is trained unless `work_directory` already contains its run."""
    if model_name == "grains":
        return resolve_model_path("grains")

    run_directory = work_directory / model_name
    if not (run_directory / "model.safetensors").exists():
        overrides = {
            "MODEL.DEVICE": device,
            "MODEL.TIMM.WEIGHTS": "random",
            "SOLVER.BACKBONE_LR_FACTOR": 1,
            "TEST.VALIDATIONS": 1,
            "INPUT.MIN_SIZE_TEST": IMAGE_SIZE,
            "INPUT.MAX_SIZE_TEST": IMAGE_SIZE,
            "INPUT.AUGMENT.PASTE": 0,
        }
        settings = []
        for key, value in overrides.items():
            settings += [key, str(value)]
        dataset_directory = synthetic_data.write_labeled_dataset(work_directory / "images")
        train(dataset_directory, run_directory, model=model_name, minutes=training_seconds / 60, settings=settings)
    return resolve_model_path(run_directory)


def load_our_models(model_path: Path, device: str) -> dict[str, Predictor]:
    """Load the model in each runtime, by the runtime's name. ONNX Runtime is used only on the CPU."""
    models = {"torch": d2agri.load(model_path, device)}
    if device == "cpu":
        onnx_path = model_path.with_suffix(".onnx")
        if not onnx_path.exists():
            export(model_path, onnx_path)
        models["ONNX"] = d2agri.load(onnx_path, device)
    return models


def load_peer_models(peer_name: str, device: str, work_directory: Path) -> dict[str, Any]:
    """Like `load_our_models`, for an Ultralytics model."""
    models = {"torch": peers.load_yolo(peer_name)}
    if device == "cpu":
        models["ONNX"] = peers.load_exported_yolo(peer_name, IMAGE_SIZE, work_directory)
    return models


def run_peer_model(model: Any, image: np.ndarray, options: dict[str, Any]) -> Any:
    return model.predict(image, **options)[0].cpu()


def compare_latency(model_name: str, work_directory: Path, device: str, training_seconds: float) -> Iterator[TableRow]:
    """Yield one row for each of `synthetic_data.OBJECT_COUNTS`."""
    model_path = prepare_model(model_name, work_directory, device, training_seconds)
    history_path = model_path.with_name("metrics.json")
    step_count = json.loads(history_path.read_text())["step"] if history_path.exists() else ""
    our_models = load_our_models(model_path, device)
    peer_name = "yolo26n" if model_name == "tomato" else "yolo26n-seg"
    peer_models = load_peer_models(peer_name, device, work_directory)
    timing_seconds = 1.5 if device == "cpu" else 0.5

    for object_count in synthetic_data.OBJECT_COUNTS:
        image, _ = synthetic_data.generate_scene(object_count, 0)
        peer_options = peers.get_yolo_options(IMAGE_SIZE, object_count, device)
        our_functions = [partial(model, image) for model in our_models.values()]
        peer_functions = [partial(run_peer_model, model, image, peer_options) for model in peer_models.values()]
        times_ms = measure_median_ms(*our_functions, *peer_functions, seconds=timing_seconds, warmup_calls=WARMUP_CALLS)
        our_ms, our_runtime = min(zip(times_ms[: len(our_models)], our_models, strict=True))
        peer_ms, peer_runtime = min(zip(times_ms[len(our_models) :], peer_models, strict=True))
        yield {
            "model": f"`{model_name}`",
            "steps trained": step_count,
            "objects detected": f"{len(our_models[our_runtime](image))} of {object_count}",
            "ours ms": our_ms,
            "YOLO26n ms": peer_ms,
            "times faster": peer_ms / our_ms,
            "runtimes": f"{our_runtime}, {peer_runtime}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", default=MODEL_NAMES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each config")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    title = f"An image of {IMAGE_SIZE} px to masks, against Ultralytics {peers.get_ultralytics_version()}"
    rows = (
        row for model_name in args.models for row in compare_latency(model_name, args.work, args.device, args.seconds)
    )
    print_table(title, rows)


if __name__ == "__main__":
    main()
