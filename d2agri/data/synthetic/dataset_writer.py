"""Writing generated scenes as a COCO dataset."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from d2agri.data.formats.coco import to_coco
from d2agri.data.records import LabeledImage
from d2agri.io.images import write_image
from d2agri.io.prefetch import prefetch_map
from d2agri.structures import Detections
from d2agri.utils.filesystem import to_json, write_text
from d2agri.utils.progress import NULL_PROGRESS, Progress

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_SCENES = 100


def save_scenes(
    directory: Path,
    generate_scene: Callable[[np.random.Generator], tuple[np.ndarray, Detections]],
    scene_count: int,
    seed: int,
    progress: Progress = NULL_PROGRESS,
) -> list[LabeledImage]:
    """Generate scenes on several threads, and write `train/`, `val/` and `annotations.json`.

    Masks are run-length encoded, which keeps partly occluded masks exact.

    Args:
        directory: the dataset's root.
        generate_scene: returns an image and its labels. It must be thread-safe.
        scene_count: the number of scenes in both splits together.
        seed: each scene's generator is seeded with this and the scene's index.
        progress: receives progress updates.

    Returns:
        The scenes in the order of their indices.
    """
    validation_count = min(max(VALIDATION_FRACTION * scene_count, 1), MAX_VALIDATION_SCENES)

    def write_scene(index: int) -> LabeledImage:
        split = "val" if index < validation_count else "train"
        name = f"{split}/{index:05}.jpg"
        image, labels = generate_scene(np.random.default_rng([seed, index]))
        write_image(directory / name, image)
        return LabeledImage(name, directory / name, labels, labels[:0], split)

    samples = []
    for sample in prefetch_map(write_scene, range(scene_count)):
        samples.append(sample)
        progress.update("Scenes", len(samples) / scene_count, sample.name)
    write_text(directory / "annotations.json", to_json(to_coco(samples, samples[0].labels.class_names)))
    return samples
