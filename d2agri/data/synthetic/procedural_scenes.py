"""Procedural scenes: the only instance annotations that the bundled `grains` model is trained on.

Each scene is a function of its random number generator. A change in the order of the random draws, here or in the
modules imported below, changes the training set that scripts/train_grains.py reproduces.
"""

from dataclasses import replace

import numpy as np

from d2agri.data.synthetic.backgrounds import generate_background, generate_light_table
from d2agri.data.synthetic.canvas import CopyPasteCanvas, Shadow
from d2agri.data.synthetic.lighting import degrade_image, sample_log_uniform, simulate_camera
from d2agri.data.synthetic.procedural_objects import ObjectType
from d2agri.structures import Detections

# Sizes are the geometric mean of length and width, in pixels. Half of the scenes use each of the first two ranges.
FULL_SIZE_RANGE = (10, 110)
TYPICAL_SIZE_RANGE = (18, 40)
OUTLIER_SIZE_RANGE = (14, 150)
MIN_INSTANCE_SIZE = 9
MAX_RENDERED_INSTANCES = 10  # further instances are rotated, resized and tinted copies
MAX_INSTANCES = 250
BACKLIT_PROBABILITY = 0.13
SIZE_OUTLIER_PROBABILITY = 0.15
TRANSLUCENT_PROBABILITY = 0.15
EMPTY_PROBABILITY = 0.05


def _sample_backlit_color(rng: np.random.Generator, background_color: np.ndarray) -> np.ndarray:
    """Sample the (3,) BGR color of instances on a light table of `background_color`."""
    transmittance = rng.uniform(0.02, 0.65)
    tint = np.exp(rng.normal(0, rng.choice([0.1, 0.9]), 3))
    return np.minimum(background_color * transmittance * tint, background_color * (1, 0.7, 0.7))


def _paste_instances(
    canvas: CopyPasteCanvas, rng: np.random.Generator, object_types: list[ObjectType], object_size: float
) -> None:
    """Paste a random number of instances of `object_types`, whose typical size is `object_size` pixels."""
    density = sample_log_uniform(rng, 0.03, 1)
    target_count = min(round(density * (len(canvas.image) / object_size) ** 2) + 1, MAX_INSTANCES)
    if rng.random() <= EMPTY_PROBABILITY:
        target_count = 0
    cutouts = [
        object_types[index % len(object_types)].render_instance(rng)
        for index in range(min(MAX_RENDERED_INSTANCES, target_count))
    ]

    touching_probability = rng.uniform(0.1, 1)
    log_gain_std = rng.uniform(0.02, 0.2)
    log_scale_std = rng.choice([0.07, 0.07, 0.15, 0.3])
    min_scale = max(0.5, MIN_INSTANCE_SIZE / object_size)
    for _ in range(2 * target_count):  # an attempt can fail
        if len(canvas.masks) >= target_count:
            break
        gain = np.exp(rng.normal(0, log_gain_std) + rng.normal(0, log_gain_std / 4, 3))
        scale = float(np.exp(rng.normal(0, log_scale_std)).clip(min_scale, 1.8))
        cutout = cutouts[rng.integers(len(cutouts))].transform_randomly(rng, scale, gain)
        canvas.paste_cutout(cutout, rng, touching=rng.random() < touching_probability)


def generate_procedural_scene(rng: np.random.Generator, image_size: int = 512) -> tuple[np.ndarray, Detections]:
    """Generate separated, touching or overlapping instances of one or more object types, on a cluttered background.

    Args:
        rng: the random number generator.
        image_size: the side length of the square image, in pixels.

    Returns:
        The (image_size, image_size, 3) uint8 BGR image, and the visible masks of its instances, all of class "grain".
    """
    object_size = sample_log_uniform(rng, *FULL_SIZE_RANGE) if rng.random() < 0.5 else rng.uniform(*TYPICAL_SIZE_RANGE)
    type_count = rng.choice([1, 1, 1, 2, 3, 4])
    object_types = [ObjectType.sample_random(rng, object_size * rng.uniform(0.7, 1.4)) for _ in range(type_count)]
    # Types of an unrelated size, with one instance each.
    outlier_count = rng.integers(1, 4) if rng.random() < SIZE_OUTLIER_PROBABILITY else 0
    outlier_types = [
        ObjectType.sample_random(rng, sample_log_uniform(rng, *OUTLIER_SIZE_RANGE)) for _ in range(outlier_count)
    ]

    shadow = Shadow.sample_random(rng)
    if rng.random() < BACKLIT_PROBABILITY:
        shadow = Shadow()
        image = generate_light_table(rng, image_size, object_size)
        backlit_color = _sample_backlit_color(rng, image.mean(axis=(0, 1)))
        object_types = [object_type.to_backlit(backlit_color) for object_type in object_types]
        outlier_types = [object_type.to_backlit(backlit_color) for object_type in outlier_types]
    else:
        object_colors = [object_type.color for object_type in object_types + outlier_types]
        image = generate_background(rng, image_size, object_size, object_colors)

    if rng.random() < TRANSLUCENT_PROBABILITY:
        # Fragments of the first type, through which the background is visible.
        base_type = object_types[0]
        translucent_color = base_type.color + rng.uniform(0.2, 0.55) * (image.mean(axis=(0, 1)) - base_type.color)
        object_types.append(replace(base_type, color=translucent_color, broken_probability=0.9))

    max_occlusion = float(rng.choice([0.1, 0.25, 0.45]))
    canvas = CopyPasteCanvas.from_background(image, ("grain",), max_occlusion, shadow)
    for object_type in outlier_types:
        cutout = object_type.render_instance(rng).transform_randomly(rng, scale=1)
        canvas.paste_cutout(cutout, rng, touching=False)
    _paste_instances(canvas, rng, object_types, object_size)
    return degrade_image(simulate_camera(canvas.image, rng), rng), canvas.labels
