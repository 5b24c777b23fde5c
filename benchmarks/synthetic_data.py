"""Synthetic images, for the benchmarks that must run without a dataset."""

from pathlib import Path

import numpy as np

from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene, scatter_objects
from d2agri.structures import Detections

IMAGE_SIZE = 640
OBJECT_COUNTS = (10, 150)
# (length, width) in pixels.
MIN_OBJECT_SIZE = (34, 20)
MAX_OBJECT_SIZE = (44, 25)
OBJECT_COLOR = (170, 205, 225)


def generate_scene(object_count: int, seed: int) -> tuple[np.ndarray, Detections]:
    """Return an (IMAGE_SIZE, IMAGE_SIZE, 3) BGR image of `object_count` scattered objects, and its labels."""
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(MIN_OBJECT_SIZE, MAX_OBJECT_SIZE, (object_count, 2))
    objects = [SyntheticObject("seed", 0, 0, length, width, 0, OBJECT_COLOR) for length, width in sizes]
    scattered_objects = scatter_objects(objects, IMAGE_SIZE, IMAGE_SIZE, rng)
    return draw_scene(scattered_objects, IMAGE_SIZE, IMAGE_SIZE, seed)


def write_labeled_dataset(directory: Path, image_count: int = 16) -> Path:
    """Write labeled images whose object counts span `OBJECT_COUNTS`, and return `directory`.

    The random seeds start at 1, which reserves seed 0 for test images.
    """
    for seed, object_count in enumerate(np.geomspace(*OBJECT_COUNTS, image_count), start=1):
        image, labels = generate_scene(round(object_count), seed)
        save_scene(directory / f"{seed}.jpg", image, labels)
    return directory
