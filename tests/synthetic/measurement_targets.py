"""Images of objects whose length is known exactly, and whose edges are difficult to localize.

A contour is an array of K complex numbers x + iy, except in the result of `generate_target_scene`.
"""

import cv2
import numpy as np

from d2agri.data.synthetic.lighting import generate_smooth_noise
from d2agri.io.images import encode_image

TARGET_KINDS = ("pointed", "shadowed", "lumpy", "glossy", "touching")
# The BGR colors of the object and of the background.
TARGET_COLORS = {
    "pointed": ((150, 195, 215), (35, 35, 40)),
    "shadowed": ((45, 55, 120), (205, 210, 212)),
    "lumpy": ((70, 120, 160), (150, 105, 60)),
    "glossy": ((40, 45, 60), (170, 175, 175)),
    "touching": ((170, 195, 205), (50, 45, 45)),
}
VERTEX_COUNT = 360
SUPERSAMPLING = 4
SUBPIXEL_BITS = 4
# `cv2.fillPoly` also fills the pixels that the contour passes through. This inset, in its pixels, compensates.
FILL_INSET_PX = 0.45
BLUR_SIGMA_PX = 1.0
NOISE_STD = 2.0
JPEG_QUALITY = 85


def _sample_contour(kind: str, rng: np.random.Generator) -> np.ndarray:
    """Return a contour around the origin, with a length of about 2."""
    angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT, endpoint=False)
    x = np.cos(angles)
    y = np.sin(angles)
    if kind == "pointed":  # two parabolas that meet at about 65 degrees
        return x + 1j * rng.uniform(0.28, 0.36) * y * np.abs(y)

    perturbation = np.zeros(VERTEX_COUNT)
    for harmonic in (3, 5, 7):
        amplitude = rng.uniform(0, 0.12 / harmonic**0.5)
        perturbation += amplitude * np.cos(harmonic * angles + rng.uniform(0, 7))
    ellipse = x + 1j * rng.uniform(0.5, 0.7) * y
    return ellipse * (1 + perturbation) if kind == "lumpy" else ellipse


def _compute_coverage(contour: np.ndarray, size: int) -> np.ndarray:
    """Return (size, size) float32: the fraction of each pixel's subpixel centers that lie inside `contour`."""
    outward_normals = -1j * (np.roll(contour, -1) - np.roll(contour, 1))
    inset_contour = contour * SUPERSAMPLING - (0.5 + 0.5j) - FILL_INSET_PX * outward_normals / np.abs(outward_normals)
    vertices = np.column_stack([inset_contour.real, inset_contour.imag])
    fixed_point_vertices = (vertices * 2**SUBPIXEL_BITS).round().astype(np.int32)

    supersampled_mask = np.zeros((size * SUPERSAMPLING, size * SUPERSAMPLING), np.uint8)
    cv2.fillPoly(supersampled_mask, [fixed_point_vertices], (255,), shift=SUBPIXEL_BITS)
    return cv2.resize(supersampled_mask, (size, size), interpolation=cv2.INTER_AREA).astype(np.float32) / 255


def _draw_target(cell: np.ndarray, contour: np.ndarray, kind: str, length: int, rng: np.random.Generator) -> None:
    """Draw one object into the square float32 BGR `cell`, in place."""
    cell_size = len(cell)
    if kind in ("shadowed", "glossy"):
        shadow = _compute_coverage(contour + length * (0.05 + 0.04j), cell_size)
        cell *= 1 - 0.6 * cv2.GaussianBlur(shadow, (0, 0), 0.025 * length)[..., None]

    alpha = _compute_coverage(contour, cell_size)
    height_map = cv2.GaussianBlur(alpha, (0, 0), 0.05 * length)
    shading = 0.55 + 0.45 * height_map + 0.05 * generate_smooth_noise(rng, alpha.shape, length / 15)
    object_color, _ = TARGET_COLORS[kind]
    surface = shading[..., None] * np.array(object_color, np.float32)
    if kind == "glossy":  # a specular highlight near the edge
        center = contour.mean()
        highlight = (contour - center) * 0.22 + center + 0.68 * (rng.choice(contour) - center)
        surface += 190 * _compute_coverage(highlight, cell_size)[..., None]
    cell += alpha[..., None] * (surface - cell)


def generate_target_scene(kind: str, length: int, seed: int, grid_size: int = 3) -> tuple[np.ndarray, list[np.ndarray]]:
    """Generate a blurred, noisy and JPEG-compressed image of a grid of objects.

    Args:
        kind: one of `TARGET_KINDS`. "touching" puts two objects into each cell.
        length: the approximate length of an object in pixels.
        seed: the random seed.
        grid_size: the number of cells along each side.

    Returns:
        The uint8 BGR image, and the exact (K, 2) contour of each object.
    """
    rng = np.random.default_rng(seed)
    cell_size = round(length * (2.4 if kind == "touching" else 1.5))
    _, background_color = TARGET_COLORS[kind]
    image = np.full((grid_size * cell_size, grid_size * cell_size, 3), background_color, np.float32)

    gt_contours = []
    for row, column in np.ndindex(grid_size, grid_size):
        top = row * cell_size
        left = column * cell_size
        cell = image[top : top + cell_size, left : left + cell_size]
        centered_contour = _sample_contour(kind, rng) * length / 2 * np.exp(1j * rng.uniform(0, np.pi))
        offsets = [0]
        if kind == "touching":
            # Two copies of a centered ellipse, displaced by plus and minus one of its points, touch at the origin.
            contact_point = rng.choice(centered_contour)
            offsets = [contact_point, -contact_point]
        center_x, center_y = rng.uniform(-2, 2, 2) + cell_size / 2
        for offset in offsets:
            contour = centered_contour + offset + complex(center_x, center_y)
            _draw_target(cell, contour, kind, length, rng)
            gt_contours.append(np.column_stack([contour.real + left, contour.imag + top]))

    image = cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA_PX) + rng.normal(0, NOISE_STD, image.shape)
    encoded_image = encode_image(image.clip(0, 255).round().astype(np.uint8), quality=JPEG_QUALITY)
    return np.asarray(cv2.imdecode(np.frombuffer(encoded_image, np.uint8), cv2.IMREAD_COLOR)), gt_contours
