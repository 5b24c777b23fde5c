"""Procedural object types (grains, nuts, fruit, leaves and small parts), and the rendering of their instances.

An instance is built in normalized coordinates: u runs from -1 to 1 along its length, and v likewise across its width.

Shape legend:
    K: `VERTEX_COUNT`.
    H, W: height and width of one cutout.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from d2agri.data.synthetic.canvas import CUTOUT_PADDING_PX, Cutout
from d2agri.data.synthetic.lighting import generate_smooth_noise, sample_log_uniform

SHAPE_PROBABILITIES = {
    "oval": 0.46,
    "pointed": 0.12,
    "bent": 0.07,
    "needle": 0.08,
    "angular": 0.07,
    "lobed": 0.04,
    "ring": 0.06,
    "disc": 0.04,
    "leaf": 0.06,
}
MANUFACTURED_SHAPES = ("ring", "disc", "angular")
SHAPES_WITH_TIPS = ("pointed", "bent", "leaf", "needle")
MAX_OVAL_ONLY_SIZE = 15  # up to this size in pixels, every type is an oval
ASPECT_RATIO_RANGES = {"needle": (5, 20), "bent": (2, 5), "pointed": (1.5, 6), "leaf": (1.05, 2.5), "angular": (1, 1.8)}
DEFAULT_ASPECT_RATIO_RANGE = (1, 1.15)
# The probability that a type has each marking, and that an instance shows a marking of its type.
MARKING_PROBABILITIES = {
    "crease": 0.2,
    "stripes": 0.12,
    "spot": 0.3,
    "tip": 0.25,
    "blotches": 0.3,
    "rim": 0.12,
    "color_step": 0.12,
}
MARKING_VISIBILITY = 0.75
VERTEX_COUNT = 96
SUPERSAMPLING = 4


def _sample_color(rng: np.random.Generator, hue: float | None = None) -> np.ndarray:
    """Sample a (3,) BGR color. Without a `hue` in degrees, it is usually white, straw or brown."""
    if hue is None:
        hue = rng.uniform(5, 60) if rng.random() < 0.65 else rng.uniform(0, 360)
    is_pale = rng.random() < 0.3
    saturation, value = rng.uniform((0, 0.5), (0.3, 1)) if is_pale else rng.uniform((0.1, 0.06), (1, 1))
    return 255 * cv2.cvtColor(np.array([[[hue, saturation, value]]], np.float32), cv2.COLOR_HSV2BGR)[0, 0]


def _sample_aspect_ratio(rng: np.random.Generator, shape: str, size: float) -> float:
    if shape == "oval":
        aspect_ratio = 1 + 3.8 * rng.random() ** 1.8
    else:
        aspect_ratio = sample_log_uniform(rng, *ASPECT_RATIO_RANGES.get(shape, DEFAULT_ASPECT_RATIO_RANGE))
    # The width is size / sqrt(aspect_ratio), and the length is size * sqrt(aspect_ratio).
    width_limit = max((size / 4) ** 2 / 2, 1)  # at least 5.7 px wide
    length_limit = max((170 / size) ** 2, 1.5)  # at most 170 px long, unless the type is nearly round
    return min(aspect_ratio, width_limit, length_limit)


def _sample_zero_inflated(rng: np.random.Generator, probability: float, max_value: float) -> float:
    """With `probability`, sample uniformly from [0, `max_value`); otherwise return 0."""
    value = rng.uniform(0, max_value)
    return value if rng.random() < probability else 0.0


def _sample_markings(rng: np.random.Generator, shape: str) -> frozenset[str]:
    markings = {name for name, probability in MARKING_PROBABILITIES.items() if rng.random() < probability}
    if shape == "leaf":
        markings.add("crease")
    if shape == "disc":
        markings.add("rim")
    return frozenset(markings)


@dataclass(frozen=True)
class ObjectType:
    """The parameters that all instances of one type share.

    Attributes:
        shape: a key of `SHAPE_PROBABILITIES`.
        size: the geometric mean of length and width, in pixels.
        aspect_ratio: length over width.
        bluntness: superellipse exponent along the length. 2 gives the ends of an ellipse, and more those of a capsule.
        pointedness: exponent of the width profile. 0.5 gives round tips, and 1 sharp ones.
        taper: relative change of the width from the center to one end.
        curvature: parabolic deflection of the long axis, in units of half the width.
        irregularity: standard deviation of the contour's random harmonics.
        corner_count: number of corners or lobes. It also sets the hole size of a ring.
        stalk_length: as a fraction of the length; 0 for no stalk.
        broken_probability: the probability that an instance lacks one end.
        color: (3,) BGR.
        marking_color: (3,) BGR.
        markings: keys of `MARKING_PROBABILITIES`.
        roughness: relative amplitude of the fine color noise.
        wrinkle_depth: amplitude of the noise in the height map; 0 for a smooth surface.
        diffuse_strength: contrast of the diffuse shading.
        specular_strength: the maximum gray level that a highlight adds.
    """

    shape: str
    size: float
    aspect_ratio: float
    bluntness: float
    pointedness: float
    taper: float
    curvature: float
    irregularity: float
    corner_count: int
    stalk_length: float
    broken_probability: float
    color: np.ndarray
    marking_color: np.ndarray
    markings: frozenset[str]
    roughness: float
    wrinkle_depth: float
    diffuse_strength: float
    specular_strength: float

    @classmethod
    def sample_random(cls, rng: np.random.Generator, size: float) -> ObjectType:
        """Sample a type whose instances have about `size` pixels as the geometric mean of length and width."""
        shape = "oval"
        if size > MAX_OVAL_ONLY_SIZE:
            shape = str(rng.choice(list(SHAPE_PROBABILITIES), p=list(SHAPE_PROBABILITIES.values())))
        is_manufactured = shape in MANUFACTURED_SHAPES
        aspect_ratio = _sample_aspect_ratio(rng, shape, size)
        color = _sample_color(rng, hue=rng.uniform(65, 140) if shape == "leaf" else None)
        markings = _sample_markings(rng, shape)

        bluntness = 2 if is_manufactured else rng.uniform(1.6, 2.2 + 0.4 * aspect_ratio)
        pointedness = rng.uniform(0.5, 1.1) if shape in SHAPES_WITH_TIPS else 0.5
        taper = 0 if is_manufactured else _sample_zero_inflated(rng, 0.5, 0.45)
        if shape == "bent":
            curvature = rng.uniform(0.25, 0.7) * aspect_ratio
        else:
            curvature = _sample_zero_inflated(rng, 0 if is_manufactured else 0.4, 0.5)
        if is_manufactured:
            irregularity = _sample_zero_inflated(rng, 0.3, 0.02)
        else:
            irregularity = rng.uniform(0.003, 0.03) + _sample_zero_inflated(rng, 0.2, 0.06)
        stalk_probability = 0.6 if shape == "leaf" else 0.06

        return cls(
            shape=shape,
            size=size,
            aspect_ratio=aspect_ratio,
            bluntness=bluntness,
            pointedness=pointedness,
            taper=taper,
            curvature=curvature,
            irregularity=irregularity,
            corner_count=int(rng.choice([3, 4, 4, 4, 5, 6, 7])),
            stalk_length=_sample_zero_inflated(rng, 0 if is_manufactured else stalk_probability, 0.3),
            broken_probability=_sample_zero_inflated(rng, 0.5, 0.6 if aspect_ratio > 2 else 0.15),
            color=color,
            marking_color=_sample_color(rng) if rng.random() < 0.4 else color * rng.uniform(0.3, 1.5),
            markings=markings,
            roughness=0.16 * rng.random() ** 2,
            wrinkle_depth=_sample_zero_inflated(rng, 0.25, 1),
            diffuse_strength=rng.uniform(0.35 if is_manufactured else 0.05, 1),
            specular_strength=_sample_zero_inflated(rng, 0.5, 220),
        )

    def to_backlit(self, color: np.ndarray) -> ObjectType:
        """Return this type as it appears on a light table: in the (3,) BGR `color`, with weak shading and texture."""
        return replace(
            self,
            color=color,
            marking_color=0.6 * color,
            roughness=0.5 * self.roughness,
            diffuse_strength=0.4 * self.diffuse_strength,
            specular_strength=0.1 * self.specular_strength,
        )

    def render_instance(self, rng: np.random.Generator) -> Cutout:
        """Render one random instance, with its long axis horizontal."""
        semi_axes = self.size / 2 * self.aspect_ratio ** np.array([0.5, -0.5]) * np.exp(rng.normal(0, 0.05, 2))
        contour = self._sample_contour(rng) * semi_axes
        stalk_base = contour[VERTEX_COUNT // 2]
        stalk_direction = np.array([-1, rng.normal(0, 0.3)])
        stalk = np.array([stalk_base * 0.8, stalk_base + 2 * self.stalk_length * semi_axes[0] * stalk_direction])

        points = np.vstack([contour, stalk])
        origin = np.floor(points.min(axis=0)) - CUTOUT_PADDING_PX - 1
        width, height = (np.ceil(points.max(axis=0)) + CUTOUT_PADDING_PX + 1 - origin).astype(int)
        supersampled_mask = self._rasterize_mask(contour, stalk, origin, height, width)
        alpha = cv2.resize(supersampled_mask, (width, height), interpolation=cv2.INTER_AREA)

        supersampled_distance = cv2.distanceTransform(supersampled_mask, cv2.DIST_L2, 5)
        edge_distance = cv2.resize(supersampled_distance, (width, height)) / SUPERSAMPLING
        max_edge_distance = max(float(edge_distance.max()), 1)
        height_map = self._sample_height_map(rng, edge_distance, max_edge_distance)
        irradiance = _sample_irradiance(rng, height_map)[..., None]

        u, v = np.meshgrid(
            (np.arange(width) + 0.5 + origin[0]) / semi_axes[0], (np.arange(height) + 0.5 + origin[1]) / semi_axes[1]
        )
        albedo = self._sample_albedo(rng, u, v, edge_distance / max_edge_distance)
        colors = albedo * (1.1 + self.diffuse_strength * (irradiance - 1))
        highlight_level = self.specular_strength * rng.random()
        shininess = rng.uniform(15, 120)
        colors += highlight_level * irradiance**shininess
        return Cutout(np.dstack([colors.clip(0, 255), alpha]).astype(np.uint8))

    def _sample_contour(self, rng: np.random.Generator) -> np.ndarray:
        """Return (K, 2) vertices (u, v)."""
        angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT, endpoint=False)
        u = np.cos(angles)
        v = np.sign(np.sin(angles)) * (1 - np.abs(u) ** self.bluntness) ** self.pointedness
        curvature = self.curvature * rng.uniform(0.7 if self.shape == "bent" else -1, 1)
        points = np.column_stack([u, v * (1 + self.taper * u) + curvature * (u**2 - 0.4)])

        if self.shape == "angular":
            # The radius of a regular polygon, averaged over three rotations to round its corners.
            sector = 2 * np.pi / self.corner_count
            radii = [1 / np.cos((angles + shift + sector / 2) % sector - sector / 2) for shift in (-0.07, 0, 0.07)]
            points *= 0.9 * np.mean(radii, axis=0)[:, None]
        elif self.shape == "lobed":
            points *= 1 + rng.uniform(0.08, 0.28) * np.cos(self.corner_count * angles)[:, None]

        harmonics = np.arange(2, 9)[:, None]
        amplitudes = rng.normal(0, self.irregularity, harmonics.shape)
        phases = rng.uniform(0, 7, harmonics.shape)
        perturbation = (amplitudes * 2 / harmonics * np.cos(harmonics * angles + phases)).sum(axis=0)
        points *= 1 + perturbation[:, None] * (1 / self.aspect_ratio, 1)

        if rng.random() < self.broken_probability and self.shape != "ring":
            fracture_slope = rng.normal(0, 0.4 / self.aspect_ratio)
            fracture_offsets = fracture_slope * points[:, 1] + rng.normal(0, 0.02, VERTEX_COUNT)
            fracture_u = rng.uniform(-0.5 + 0.4 / self.aspect_ratio, 0.5)
            points[:, 0] = np.minimum(points[:, 0], fracture_u + fracture_offsets)
        return points

    def _rasterize_mask(
        self, contour: np.ndarray, stalk: np.ndarray, origin: np.ndarray, height: int, width: int
    ) -> np.ndarray:
        """Return a (SUPERSAMPLING * H, SUPERSAMPLING * W) uint8 mask whose top left corner is at `origin`.

        `contour` (K, 2), `stalk` (2, 2) and `origin` (2,) are in pixels from the center of the instance.
        """

        def to_opencv_polygons(points: np.ndarray) -> list[np.ndarray]:
            return [(SUPERSAMPLING * (points - origin) - 0.5).round().astype(np.int32)]

        mask = np.zeros((SUPERSAMPLING * height, SUPERSAMPLING * width), np.uint8)
        cv2.fillPoly(mask, to_opencv_polygons(contour), (255,))
        if self.stalk_length:
            stalk_thickness = round(min(6 + self.size / 8, 16))
            cv2.polylines(mask, to_opencv_polygons(stalk), False, (255,), stalk_thickness)
        if self.shape == "ring":
            hole_fraction = 0.25 + self.corner_count / 14
            cv2.fillPoly(mask, to_opencv_polygons(contour * hole_fraction), (0,))
        return mask

    def _sample_height_map(
        self, rng: np.random.Generator, edge_distance: np.ndarray, max_edge_distance: float
    ) -> np.ndarray:
        """Return (H, W) surface heights in pixels, given each pixel's (H, W) distance from the contour."""
        # The cross-section is a circular arc: over the whole width, or for a flat shape only near the contour.
        bevel_radius = max_edge_distance
        if self.shape in ("disc", "leaf"):
            bevel_radius = min(max_edge_distance, 1 + self.size / 20)
        bevel_distance = edge_distance.clip(0, bevel_radius)
        height_map = np.sqrt(bevel_distance * (2 * bevel_radius - bevel_distance))
        height_map = cv2.GaussianBlur(height_map, (0, 0), 0.4 + bevel_radius / 12)

        if self.wrinkle_depth or self.shape == "disc":  # a disc is embossed like a coin
            cell_size = 1.5 + self.size / rng.uniform(6, 16)
            noise = generate_smooth_noise(rng, height_map.shape, cell_size, aspect_ratio=rng.uniform(1, 4))
            height_map += 0.5 * cell_size * (self.wrinkle_depth or 0.3) * np.abs(noise)
        return height_map

    def _sample_albedo(self, rng: np.random.Generator, u: np.ndarray, v: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """Return the (H, W, 3) unshaded BGR colors at (H, W) `u`, `v` and `depth`: 0 on the contour, 1 at most."""
        anchor_u, anchor_v = rng.uniform(-0.8, 0.8, 2)
        noise = generate_smooth_noise(rng, u.shape, self.size / rng.uniform(3, 12) + 1)
        spot_sharpness = rng.uniform(7, 16)
        tip_start = rng.uniform(0.2, 0.8)
        has_soft_rim = rng.random() < 0.6
        rim = 1 - 4 * depth if has_soft_rim else (rng.uniform(0.15, 0.35) - depth) * self.size
        stripe_coordinate = np.abs(v) - u if self.shape == "leaf" else v
        # The opacity of each marking, before clipping to [0, 1].
        marking_maps = {
            "crease": np.exp(-(((v - 0.3 * anchor_u + 0.04 * noise) / 0.12) ** 2)) * (1 - u**2),
            "stripes": np.sin(9 * stripe_coordinate + 0.5 * noise),
            "spot": 3 - np.hypot((u - anchor_u) * self.aspect_ratio**0.5, v - anchor_v) * spot_sharpness,
            "tip": (u - tip_start + 0.08 * noise) * 3,
            "blotches": noise - 0.3,
            "rim": rim,
            "color_step": (u - 0.6 * anchor_v + 0.2 * anchor_u * v**2) * self.size / 4,
        }

        colors = np.ones((*u.shape, 1), np.float32) * self.color
        for name, marking_map in marking_maps.items():
            if name in self.markings and rng.random() < MARKING_VISIBILITY:
                alpha = rng.uniform(0.3, 1) * marking_map.clip(0, 1)[..., None]
                colors += alpha * (self.marking_color - colors)
        fine_noise = generate_smooth_noise(rng, u.shape, rng.uniform(1, 3))
        return colors * (1 + self.roughness * fine_noise)[..., None]


def _sample_irradiance(rng: np.random.Generator, height_map: np.ndarray) -> np.ndarray:
    """Return the (H, W) cosine between the surface normal and a random light direction, clipped to [0, 1]."""
    row_gradient, column_gradient = np.gradient(height_map)
    normals = np.dstack([-row_gradient, -column_gradient, np.ones_like(height_map)])
    light_direction = np.append(rng.normal(0, 0.5, 2), 1)
    cosines = normals @ light_direction / np.linalg.norm(light_direction) / np.linalg.norm(normals, axis=2)
    return cosines.clip(0, 1)
