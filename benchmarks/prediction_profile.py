"""Reports where the time goes from an image file to its measurements, with `grains` on torch.

    python benchmarks/prediction_profile.py [--device cuda] [--data DIR]

Wall time and the GPU's figures come from unmodified calls. The stages' times come from separate calls that synchronize
the device after each stage, so their sum is slightly larger. A stage's time excludes that of the stages within it.
"""

import argparse
import pkgutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import synthetic_data
import torch
from gpu_trace import format_trace_columns
from timing import measure_median_ms, print_table

import d2agri
from d2agri.data.synthetic.scenes import save_scene
from d2agri.io.sources import list_inputs
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

WARMUP_CALLS = 4  # enough to capture the CUDA graphs
REAL_IMAGE_COUNT = 3
# Each stage's function, under the name by which its caller finds it.
STAGES = {
    "decode": "d2agri.pipeline.inspector.to_image_with_metadata",
    "resize": "d2agri.inference.backends.base.resize_image",
    "network": "d2agri.inference.backends.torch_backend.TorchBackend.run",
    "mask head, copy": "d2agri.modeling.meta_arch.detector.Detector.to_network_output",
    "mask pasting": "d2agri.structures.network_output.NetworkOutput.to_detections",
    "scale search, tiling": "d2agri.inference.predictor.Predictor.detect_candidates",
    "contour refinement": "d2agri.inference.predictor.refine_contours",
    "duplicates": "d2agri.pipeline.inspector.Inspector._classify_candidates",
    "measure, grade": "d2agri.pipeline.inspector.Inspector.__call__",
}


class StageTimer:
    """Accumulates the exclusive time of nested stages on one thread."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.seconds: Counter[str] = Counter()
        self.call_counts: Counter[str] = Counter()
        self._active_stages: list[str] = []

    def wrap_function(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            self._active_stages.append(stage)
            start_time = time.perf_counter()
            result = function(*args, **kwargs)
            if self.device != "cpu":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start_time
            self._active_stages.pop()
            self.seconds[stage] += seconds
            self.call_counts[stage] += 1
            if self._active_stages:
                self.seconds[self._active_stages[-1]] -= seconds
            return result

        return call_timed


@contextmanager
def time_stages(device: str) -> Iterator[StageTimer]:
    timer = StageTimer(device)
    with ExitStack() as patches:
        for stage, target in STAGES.items():
            patches.enter_context(patch(target, timer.wrap_function(stage, pkgutil.resolve_name(target))))
        yield timer


def profile_image(inspector: d2agri.Inspector, image_path: Path, device: str, repeats: int) -> dict[str, object]:
    inspect_image = partial(inspector, image_path)
    for _ in range(min(WARMUP_CALLS, repeats)):
        object_count = len(inspect_image().rows)
    (wall_ms,) = measure_median_ms(inspect_image, seconds=0.05 * repeats)
    with time_stages(device) as timer:
        for _ in range(repeats):
            inspect_image()

    row = {"image": image_path.name, "objects": object_count, "wall ms": wall_ms}
    row |= format_trace_columns(inspect_image, repeats, device)
    row["network calls"] = timer.call_counts["network"] / repeats
    return row | {stage: 1000 * timer.seconds[stage] / repeats for stage in STAGES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--data", type=Path, help="real images, a few of which are profiled too")
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()

    inspector = d2agri.Inspector(BUNDLED_MODEL_DIRECTORY / "grains.safetensors", device=args.device)
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_paths = []
        for object_count in synthetic_data.OBJECT_COUNTS:
            image_paths.append(Path(temporary_directory, f"synthetic_{object_count}.jpg"))
            save_scene(image_paths[-1], *synthetic_data.generate_scene(object_count, 0))
        if args.data:
            real_paths = list(list_inputs([args.data]).images.values())
            image_paths += real_paths[:: max(len(real_paths) // REAL_IMAGE_COUNT, 1)][:REAL_IMAGE_COUNT]
        rows = (profile_image(inspector, image_path, args.device, args.repeats) for image_path in image_paths)
        print_table(f"Prediction on {args.device}; stages in ms", rows)


if __name__ == "__main__":
    main()
