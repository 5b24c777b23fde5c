"""Procedural backgrounds: textured surfaces and light tables, with clutter.

Shape legend:
    S: `image_size`, the side length of the square image in pixels.
"""

# The stubs of `Generator.choice` reject the values that it accepts and returns.
# mypy: disable-error-code="arg-type, call-overload, operator"

from collections.abc import Sequence

import cv2
import numpy as np

from d2agri.data.synthetic import clutter
from d2agri.data.synthetic.lighting import generate_smooth_noise

# The minimum difference between each instance color and the surface color, in at least one channel.
MIN_CONTRAST = 22
GLARE_PROBABILITY = 0.3
TEXTURE_PROBABILITIES = {
    "none": 0.27,
    "grain": 0.23,
    "wood": 0.12,
    "weave": 0.12,
    "folds": 0.12,
    "veins": 0.08,
    "speckle": 0.06,
}
# The count of each kind of clutter is Poisson-distributed, with this mean times one of CLUTTER_DENSITIES.
CLUTTER_MEAN_COUNTS: dict[clutter.ClutterFunction, float] = {
    clutter.draw_dish: 0.2,
    clutter.draw_color_chart: 0.12,
    clutter.draw_ruler: 0.12,
    clutter.draw_text: 1.6,
    clutter.draw_badge: 0.7,
    clutter.draw_logo: 0.7,
    clutter.draw_lines: 0.3,
    clutter.draw_dust: 0.6,
    clutter.draw_chaff: 0.5,
    clutter.draw_border: 0.4,
}
CLUTTER_DENSITIES = (0.1, 0.1, 0.8, 1.8)
LIGHT_TABLE_CLUTTER = (clutter.draw_dust, clutter.draw_chaff, clutter.draw_lines, clutter.draw_border)
LIGHT_TABLE_CLUTTER_PROBABILITY = 0.25
TINTED_LIGHT_TABLE_PROBABILITY = 0.4


def _generate_texture(rng: np.random.Generator, image_size: int, object_size: float) -> np.ndarray:
    """Return an (S, S) texture around 0, without any blob that resembles an instance of `object_size` pixels."""

    def generate_noise(cell_size: float, aspect_ratio: float = 1) -> np.ndarray:
        return generate_smooth_noise(rng, (image_size, image_size), cell_size, aspect_ratio)

    kind = rng.choice(list(TEXTURE_PROBABILITIES), p=list(TEXTURE_PROBABILITIES.values()))
    grain_size = rng.uniform(1, 1 + object_size / 10)
    if kind == "folds":
        height_map = np.abs(generate_noise(object_size * rng.uniform(0.8, 3), rng.uniform(1.5, 5)))
        gradient = np.gradient(cv2.GaussianBlur(height_map, (0, 0), 1 + object_size / 20), axis=0)
        return 1.3 * gradient / gradient.std() + rng.random() * generate_noise(grain_size)
    if kind == "veins":
        # The veins follow the zero crossings of fractal noise.
        fractal_noise = sum(generate_noise(2 + 3 * object_size / 2**octave) / 1.8**octave for octave in range(4))
        veins = np.exp(-np.abs(fractal_noise) * rng.uniform(5, 25)) * generate_noise(2 * object_size).clip(min=0)
        vein_contrast = rng.choice([-4, -4, 3])
        return vein_contrast * veins + 0.5 * generate_noise(object_size / 2) + 0.3 * generate_noise(grain_size)
    if kind == "speckle":
        return 2 * generate_noise(grain_size).round() + 0.5 * generate_noise(object_size / 3)
    if kind == "wood":
        return generate_noise(grain_size, aspect_ratio=25) + generate_noise(5 * grain_size, aspect_ratio=20)
    if kind == "weave":
        threads = np.sin(np.arange(image_size, dtype=np.float32) * 2.2 / grain_size)
        combine_threads = rng.choice([np.add, np.multiply])
        return combine_threads(threads[:, None], threads) + 0.5 * generate_noise(grain_size)
    # "none" consumes the same random numbers as "grain". The bundled model's training scenes depend on that sequence.
    grain = generate_noise(grain_size) + 0.4 * generate_noise(3 * object_size)
    return grain if kind == "grain" else np.zeros_like(grain)


def _generate_glare(rng: np.random.Generator, image_size: int) -> np.ndarray:
    """Return (S, S) gray levels to add: a broad highlight, modulated as on a rough surface."""
    shape = (image_size, image_size)
    roughness = rng.uniform(0, 0.3)
    modulation = 1 + roughness * generate_smooth_noise(rng, shape, rng.uniform(1, 2))
    intensity = rng.uniform(10, 60)
    return intensity * generate_smooth_noise(rng, shape, image_size / 2).clip(min=0) * modulation


def _sample_clutter_color(rng: np.random.Generator, surface_color: np.ndarray) -> clutter.Color:
    """Sample a gray that contrasts with `surface_color`, or with probability 0.3 any color."""
    gray_level = rng.uniform(130, 255) if surface_color.mean() < 128 else rng.uniform(0, 80)
    if rng.random() < 0.7:
        return tuple(np.full(3, gray_level))
    return tuple(rng.uniform(0, 255, 3))


def generate_background(
    rng: np.random.Generator, image_size: int, object_size: float, object_colors: Sequence[np.ndarray]
) -> np.ndarray:
    """Generate a textured surface with clutter.

    Args:
        rng: the random number generator.
        image_size: S.
        object_size: the typical size of the scene's instances, in pixels.
        object_colors: the (3,) BGR colors of the instances, from which the surface differs by `MIN_CONTRAST`.

    Returns:
        (S, S, 3) uint8 BGR.
    """
    surface_color = clutter.sample_surface_color(rng)
    while np.abs(np.array(object_colors) - surface_color).max(axis=1).min() < MIN_CONTRAST:
        surface_color = clutter.sample_surface_color(rng)

    max_amplitude = 2 + 0.12 * surface_color.mean()
    texture = _generate_texture(rng, image_size, object_size) * max_amplitude * rng.random()
    if rng.random() < GLARE_PROBABILITY:
        texture += _generate_glare(rng, image_size)
    texture = np.rot90(texture, rng.integers(2)).copy()
    canvas = (texture[..., None] + surface_color.astype(np.float32)).clip(0, 255).astype(np.uint8)

    clutter_density = rng.choice(CLUTTER_DENSITIES)
    for draw_clutter, mean_count in CLUTTER_MEAN_COUNTS.items():
        for _ in range(rng.poisson(clutter_density * mean_count)):
            draw_clutter(canvas, rng, object_size, _sample_clutter_color(rng, surface_color))
    return canvas


def generate_light_table(rng: np.random.Generator, image_size: int, object_size: float) -> np.ndarray:
    """Generate the background of a backlit scene: white or a bright color, with dust and edges.

    Args:
        rng: the random number generator.
        image_size: S.
        object_size: the typical size of the scene's instances, in pixels.

    Returns:
        (S, S, 3) uint8 BGR.
    """
    surface_color = np.full(3, rng.uniform(190, 255))
    if rng.random() < TINTED_LIGHT_TABLE_PROBABILITY:
        surface_color *= rng.permutation([1, rng.uniform(0.7, 1), rng.uniform(0.2, 1)])
    canvas = np.full((image_size, image_size, 3), surface_color, np.uint8)
    for draw_clutter in LIGHT_TABLE_CLUTTER:
        if rng.random() < LIGHT_TABLE_CLUTTER_PROBABILITY:
            draw_clutter(canvas, rng, object_size, tuple(surface_color * rng.uniform(0.3, 0.9)))
    return canvas
