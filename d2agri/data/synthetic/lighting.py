"""Smooth noise, and the simulation of illumination and camera artifacts.

Shape legend:
    H, W: image height and width.
"""

from collections.abc import Sequence

import cv2
import numpy as np

CAST_SHADOW_PROBABILITY = 0.12
EXPOSURE_ERROR_PROBABILITY = 0.2
MOTION_BLUR_PROBABILITY = 0.08
JPEG_ARTIFACT_PROBABILITY = 0.25


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a value between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_smooth_noise(
    rng: np.random.Generator, shape: Sequence[int], cell_size: float, aspect_ratio: float = 1
) -> np.ndarray:
    """Generate Gaussian noise on a coarse grid, and upsample it bicubically.

    Args:
        rng: the random number generator.
        shape: (H, W, ...); further dimensions are ignored.
        cell_size: the height of a grid cell in pixels.
        aspect_ratio: the width of a grid cell divided by its height.

    Returns:
        (H, W) float32, with mean 0 and a standard deviation of about 1.
    """
    height, width = shape[:2]
    grid_shape = (int(height / cell_size) + 2, int(width / cell_size / aspect_ratio) + 2)
    coarse_noise = rng.standard_normal(grid_shape, np.float32)
    return cv2.resize(coarse_noise, (width, height), interpolation=cv2.INTER_CUBIC)


def simulate_camera(scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply non-uniform illumination, a color cast, lens blur and sensor noise.

    Args:
        scene: (H, W, 3) uint8 BGR; not modified.
        rng: the random number generator.

    Returns:
        (H, W, 3) uint8 BGR.
    """
    illumination_std = rng.uniform(0, 0.25)
    illumination_cell_size = max(scene.shape) * rng.uniform(0.3, 1)
    illumination = np.exp(illumination_std * generate_smooth_noise(rng, scene.shape, illumination_cell_size))
    channel_gains = np.exp(rng.normal(0, 0.05, 3)).astype(np.float32)
    image = scene * (illumination[..., None] * channel_gains)

    blur_sigma = 0.3 + 1.1 * rng.random() ** 3
    image = cv2.GaussianBlur(image, (0, 0), blur_sigma)

    noise_std = 6 * rng.random() ** 2
    image += noise_std * rng.standard_normal((*scene.shape[:2], 1), np.float32)
    return image.clip(0, 255).round().astype(np.uint8)


def degrade_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a cast shadow, an exposure error, motion blur and JPEG artifacts, each with a small probability.

    Args:
        image: (H, W, 3) uint8 BGR; not modified.
        rng: the random number generator.

    Returns:
        (H, W, 3) uint8 BGR.
    """
    if rng.random() < CAST_SHADOW_PROBABILITY:
        noise = generate_smooth_noise(rng, image.shape, image.shape[0] / 1.5)
        edge_sharpness = rng.uniform(3, 60)
        shadow = (noise * edge_sharpness).clip(0, 1)
        opacity = rng.uniform(0.15, 0.55)
        image = (image * (1 - opacity * shadow[..., None])).astype(np.uint8)
    if rng.random() < EXPOSURE_ERROR_PROBABILITY:
        image = cv2.convertScaleAbs(image, alpha=sample_log_uniform(rng, 0.35, 1.4))
    if rng.random() < MOTION_BLUR_PROBABILITY:
        blur_length = int(rng.choice([3, 5]))
        image = cv2.blur(image, (blur_length, 1))
    if rng.random() < JPEG_ARTIFACT_PROBABILITY:
        quality = int(rng.integers(25, 75))
        _, encoded_image = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
        image = np.asarray(cv2.imdecode(encoded_image, cv2.IMREAD_COLOR))
    return image
