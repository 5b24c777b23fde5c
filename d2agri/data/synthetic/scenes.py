"""Scenes of textured, shaded ellipses whose contours and sizes are known exactly.

On an object, u runs from -1 to 1 along its length, and v likewise across its width.

Shape legend:
    H, W: height and width of an image, or of the patch around one object.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2agri.data.formats.labelme import to_labelme
from d2agri.data.records import LabeledImage
from d2agri.data.synthetic.lighting import generate_smooth_noise
from d2agri.io.images import write_image
from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import compute_bounding_box
from d2agri.structures.polygons import box_to_ellipse
from d2agri.utils.filesystem import to_json

Color = tuple[float, float, float]  # BGR
SHELL_COLOR: Color = (50, 85, 135)
KERNEL_COLOR: Color = (120, 190, 225)
CAVITY_COLOR: Color = (20, 25, 40)
COIN_COLOR: Color = (185, 190, 190)
BELT_COLOR: Color = (95, 80, 55)

COIN_DIAMETER_MM = 23.0
SHADOW_OPACITY = 0.4
SHADOW_OFFSET = 0.06  # to the right and down, as a fraction of the object's width
PLACEMENT_MARGIN_PX = 3
MAX_PLACEMENT_ATTEMPTS = 1000


class _NutClass(NamedTuple):
    name: str
    texture: str
    probability: float


_NUT_CLASSES = (
    _NutClass("qualified", "crack", 0.6),
    _NutClass("scrap", "smashed", 0.2),
    _NutClass("backflow", "grain", 0.2),
)


@dataclass(frozen=True)
class SyntheticObject:
    """An elliptical object.

    Attributes:
        name: class name.
        x, y: center in pixels.
        length: major axis length in pixels.
        width: minor axis length in pixels.
        angle: direction of the major axis, in degrees from the x axis towards the y axis.
        color: BGR.
        texture: "grain" (a whole shell), "crack", "smashed", "rim" (a coin) or "plain" (uniform and unshaded).
    """

    name: str
    x: float
    y: float
    length: float
    width: float
    angle: float = 0.0
    color: Color = SHELL_COLOR
    texture: str = "grain"

    @property
    def axes(self) -> np.ndarray:
        """(2, 2) rows: the unit vectors along its length and across its width."""
        cos = np.cos(np.radians(self.angle))
        sin = np.sin(np.radians(self.angle))
        return np.array([[cos, sin], [-sin, cos]])

    @property
    def polygon(self) -> np.ndarray:
        """Its contour as (K, 2) vertices in image coordinates."""
        centered_box = np.array([-self.length, -self.width, self.length, self.width]) / 2
        return box_to_ellipse(centered_box) @ self.axes + (self.x, self.y)


def _render_surface(instance: SyntheticObject, u: np.ndarray, v: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (H, W, 3) BGR colors of `instance` at the (H, W) coordinates `u` and `v`."""
    radius = np.hypot(u, v)
    colors = np.full((*u.shape, 3), instance.color, np.float32)
    if instance.texture == "plain":
        return colors
    if instance.texture == "rim":
        ring_shading = np.where(np.abs(radius - 0.8) < 0.06, 0.8, 1.0)
        return colors * (ring_shading + 0.04 * generate_smooth_noise(rng, u.shape, 3))[..., None]

    if instance.texture == "crack":
        crack_distance = np.abs(v + 0.06 * generate_smooth_noise(rng, u.shape, 6))
        colors[crack_distance < 0.16 * (1 - u**2)] = KERNEL_COLOR
    if instance.texture == "smashed":
        noise = generate_smooth_noise(rng, u.shape, instance.width / 4)
        is_interior = radius < 0.85
        colors[is_interior & (noise > 0.15)] = KERNEL_COLOR
        colors[is_interior & (noise < -0.7)] = CAVITY_COLOR
    stripes = 0.06 * np.sin(11 * v + rng.uniform(0, 6)) + 0.06 * generate_smooth_noise(rng, u.shape, 2.5)
    spherical_shading = 0.7 + 0.4 * np.sqrt((1 - radius**2).clip(min=0))
    return colors * (spherical_shading + stripes)[..., None]


def _draw_object(canvas: np.ndarray, instance: SyntheticObject, rng: np.random.Generator) -> None:
    """Draw `instance` and its shadow into the (H, W, 3) float `canvas`, in place."""
    height, width = canvas.shape[:2]
    center = np.array([instance.x, instance.y])
    patch_radius = 0.6 * instance.length + 4
    left, top = (center - patch_radius).clip(0, (width, height)).astype(int)
    right, bottom = (center + patch_radius).clip(0, (width, height)).astype(int)
    if right <= left or bottom <= top:
        return
    patch = canvas[top:bottom, left:right]
    offsets_x = np.arange(left, right) + 0.5 - instance.x
    offsets_y = np.arange(top, bottom) + 0.5 - instance.y
    offsets = np.stack(np.meshgrid(offsets_x, offsets_y), axis=2)
    semi_axes = np.array([instance.length, instance.width]) / 2

    shadow_uv = (offsets - SHADOW_OFFSET * instance.width) @ instance.axes.T / semi_axes
    shadow_alpha = ((1.1 - np.linalg.norm(shadow_uv, axis=2)) * 5).clip(0, 1)
    patch *= 1 - SHADOW_OPACITY * shadow_alpha[..., None]

    uv = offsets @ instance.axes.T / semi_axes
    radius = np.linalg.norm(uv, axis=2)
    # A first-order estimate of the signed distance to the contour, in pixels, gives the coverage of each pixel.
    edge_distance = (1 - radius) * (radius + 1e-9) / (np.linalg.norm(uv / semi_axes, axis=2) + 1e-12)
    alpha = (0.5 + edge_distance).clip(0, 1)
    patch += alpha[..., None] * (_render_surface(instance, uv[..., 0], uv[..., 1], rng) - patch)


def draw_scene(
    objects: Sequence[SyntheticObject], height: int, width: int, seed: int = 0, background: Color = BELT_COLOR
) -> tuple[np.ndarray, Detections]:
    """Render objects on a textured background.

    Args:
        objects: drawn in this order. Each label is the whole ellipse, so they should not occlude each other.
        height: image height in pixels.
        width: image width in pixels.
        seed: the random seed of the textures.
        background: the mean BGR color of the background.

    Returns:
        The (height, width, 3) uint8 BGR image, and the labels of the objects that are at least partly inside it.
        The class names are in alphabetical order.
    """
    rng = np.random.default_rng(seed)
    coarse_noise = generate_smooth_noise(rng, (height, width), 150)
    fine_noise = generate_smooth_noise(rng, (height, width), 2)
    canvas = (1 + 0.08 * coarse_noise + 0.04 * fine_noise)[..., None] * np.array(background, np.float32)
    for instance in objects:
        _draw_object(canvas, instance, rng)
    image = canvas.clip(0, 255).round().astype(np.uint8)

    class_names = sorted({instance.name for instance in objects})
    classes = [class_names.index(instance.name) for instance in objects]
    polygons = [instance.polygon for instance in objects]
    boxes = np.reshape([compute_bounding_box(polygon) for polygon in polygons], (-1, 4))
    boxes = boxes.clip(0, (width, height, width, height))
    masks = [Mask.from_polygons([polygon], height, width) for polygon in polygons]
    labels = Detections.from_arrays(boxes, classes, class_names, height, width, masks=masks)
    is_visible = np.array([mask.area > 0 for mask in masks], bool)
    return image, labels[is_visible]


def scatter_objects(
    objects: Sequence[SyntheticObject], height: int, width: int, rng: np.random.Generator
) -> list[SyntheticObject]:
    """Assign random positions and angles, so that all objects lie inside the image and none overlap.

    Args:
        objects: their `x`, `y` and `angle` are ignored.
        height: image height in pixels.
        width: image width in pixels.
        rng: the random number generator.

    Returns:
        The positioned objects, in the same order.

    Raises:
        ValueError: if no free position is found for an object.
    """
    positioned_objects = []
    is_occupied = np.zeros((height, width), bool)
    for instance in objects:
        min_center = instance.length / 2 + PLACEMENT_MARGIN_PX
        max_center = np.array([width, height]) - instance.length / 2 - PLACEMENT_MARGIN_PX
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            x, y = rng.uniform(min_center, max_center)
            candidate = replace(instance, x=x, y=y, angle=rng.uniform(0, 180))
            mask = Mask.from_polygons([candidate.polygon], height, width)
            if not (is_occupied[mask.window] & mask.pixels).any():
                is_occupied[mask.window] |= mask.pixels
                positioned_objects.append(candidate)
                break
        else:
            raise ValueError(f"{len(objects)} objects do not fit into {width} x {height} px without overlap.")
    return positioned_objects


def generate_nut_scene(seed: int, height: int = 480, width: int = 640) -> tuple[np.ndarray, Detections]:
    """Generate pecans of all grades on a conveyor belt, with a coin of `COIN_DIAMETER_MM` as the class "reference".

    Args:
        seed: the random seed, which also determines the magnification and the brightness.
        height: image height in pixels.
        width: image width in pixels.

    Returns:
        The (height, width, 3) uint8 BGR image and its labels.
    """
    rng = np.random.default_rng(seed)
    px_per_mm = rng.uniform(1.7, 2.2)
    brightness = rng.uniform(0.8, 1.2)
    coin_diameter_px = COIN_DIAMETER_MM * px_per_mm
    objects = [SyntheticObject("reference", 0, 0, coin_diameter_px, coin_diameter_px, 0, COIN_COLOR, "rim")]

    class_probabilities = [nut_class.probability for nut_class in _NUT_CLASSES]
    for _ in range(rng.integers(5, 10)):
        nut_class = _NUT_CLASSES[rng.choice(len(_NUT_CLASSES), p=class_probabilities)]
        length_mm = rng.uniform(31, 52)
        width_mm = 0.7 * length_mm - 6 + rng.uniform(-1.5, 1.5)
        color = tuple(np.array(SHELL_COLOR) * brightness * rng.uniform(0.85, 1.15))
        length_px = length_mm * px_per_mm
        width_px = width_mm * px_per_mm
        objects.append(SyntheticObject(nut_class.name, 0, 0, length_px, width_px, 0, color, nut_class.texture))

    belt_color = tuple(np.array(BELT_COLOR) * brightness * rng.uniform(0.8, 1.2, 3))
    return draw_scene(scatter_objects(objects, height, width, rng), height, width, seed, belt_color)


def save_scene(path: Path, image: np.ndarray, labels: Detections) -> None:
    """Write `image` to `path`, and `labels` to a Labelme file with the same stem."""
    write_image(path, image)
    annotations = to_labelme(LabeledImage(path.name, path, labels, labels[:0]), path.name)
    path.with_suffix(".json").write_text(to_json(annotations), encoding="utf-8")
