"""Measures how time and memory grow with the number of images and objects, on synthetic grains.

    python benchmarks/scalability.py

Each command runs in a new process.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from accuracy import D2AGRI_EXECUTABLE
from process_memory import read_resident_mb
from timing import TableRow, print_table

import d2agri
from d2agri.data.synthetic.procedural_scenes import generate_procedural_scene
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene, scatter_objects
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

# (image count, objects per image)
DATASET_SIZES = [(1000, 5), (10_000, 5), (5, 300), (5, 3000)]
SCAN_GRAIN_COUNTS = (3000, 12_000)
# Memory is sampled after this many frames.
FRAME_COUNTS = (100, 1000, 10_000)
FRAME_SIZE_COUNT = 10
PIXELS_PER_GRAIN = 4000
ASPECT_RATIO = 4 / 3
GRAIN_COLOR = (190, 215, 225)
# Runs a command and prints its peak resident set size in kB. A child inherits its parent's peak, so the command must be
# the child of a small process, and not of the benchmark.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_grain_scene(image_path: Path, grain_count: int, seed: int) -> None:
    """Write an image whose area is proportional to `grain_count`, and its labels."""
    area = grain_count * PIXELS_PER_GRAIN
    height = round(math.sqrt(area / ASPECT_RATIO))
    width = round(math.sqrt(area * ASPECT_RATIO))
    rng = np.random.default_rng(seed)
    lengths = rng.uniform(36, 52, grain_count)
    grains = [SyntheticObject("grain", 0, 0, length, 20, 0, GRAIN_COLOR) for length in lengths]
    image, labels = draw_scene(scatter_objects(grains, height, width, rng), height, width, seed)
    save_scene(image_path, image, labels)


def profile_command(input_description: str, subcommand: str, *arguments: str | Path) -> TableRow:
    """Run `d2agri subcommand arguments...`, and return a row with its wall time and peak memory."""
    start_time = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, D2AGRI_EXECUTABLE, subcommand, *arguments]
    )
    seconds = time.perf_counter() - start_time
    return {"command": subcommand, "input": input_description, "seconds": seconds, "peak MB": int(output) / 1e3}


def profile_label_commands(work_directory: Path) -> Iterator[TableRow]:
    """Yield rows for `d2agri check` and `d2agri measure` on each of `DATASET_SIZES`."""
    for image_count, object_count in DATASET_SIZES:
        dataset_directory = work_directory / f"{image_count}x{object_count}"
        write_grain_scene(dataset_directory / "0.jpg", object_count, seed=0)
        for image_index in range(1, image_count):
            for suffix in (".jpg", ".json"):
                shutil.copy(dataset_directory / f"0{suffix}", dataset_directory / f"{image_index}{suffix}")

        description = f"{image_count:,} images of {object_count:,} objects"
        yield profile_command(description, "check", dataset_directory, "--out", work_directory / "check")
        output_directory = work_directory / f"{dataset_directory.name}-measurements"
        yield profile_command(description, "measure", dataset_directory, "--job", "rice", "--out", output_directory)


def profile_scan_prediction(work_directory: Path) -> Iterator[TableRow]:
    """Yield a row for `d2agri predict` on one scan, for each of `SCAN_GRAIN_COUNTS`."""
    scan_path = work_directory / "scan.jpg"
    output_directory = work_directory / "scan"
    for grain_count in SCAN_GRAIN_COUNTS:
        write_grain_scene(scan_path, grain_count, seed=1)
        description = f"{grain_count * PIXELS_PER_GRAIN // 10**6} MP, {grain_count:,} grains"
        row = profile_command(description, "predict", "grains", scan_path, "--job", "rice", "--out", output_directory)
        summary = json.loads((output_directory / "summary.json").read_text())
        yield row | {"counted": summary["objects"]}


def profile_predictor_memory() -> Iterator[TableRow]:
    """Yield, for each backend, this process's resident memory while one predictor runs on frames of varying size."""
    frames = []
    for seed in range(FRAME_SIZE_COUNT):
        image = generate_procedural_scene(np.random.default_rng(seed))[0]
        frames.append(image[:200, : 200 + 20 * seed])

    model_paths: dict[str, str | Path] = {
        "ONNX Runtime": "grains",
        "torch": BUNDLED_MODEL_DIRECTORY / "grains.safetensors",
    }
    for backend_name, model_path in model_paths.items():
        model = d2agri.load(model_path)
        row: TableRow = {"backend": backend_name}
        for frame_number in range(1, max(FRAME_COUNTS) + 1):
            model(frames[frame_number % len(frames)], scale=0.4)
            if frame_number in FRAME_COUNTS:
                row[f"MB after {frame_number:,}"] = read_resident_mb()
        yield row


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_table("Labels", profile_label_commands(Path(temporary_directory)))
        print_table("Scans, with `grains`", profile_scan_prediction(Path(temporary_directory)))
    print_table(f"Memory over {max(FRAME_COUNTS):,} small frames", profile_predictor_memory())


if __name__ == "__main__":
    main()
