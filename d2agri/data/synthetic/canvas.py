"""Copy-paste compositing: pastes instances so that they touch and occlude each other, and tracks their visible masks.

Shape legend:
    H, W: height and width of an image or a cutout.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from d2agri.structures import Detections, Mask
from d2agri.structures.polygons import warp_image

CUTOUT_PADDING_PX = 2  # leaves space for the anti-aliased edge
MIN_FRACTION_INSIDE_IMAGE = 0.3  # of a cutout's area
# Below this scale, a cutout is first downscaled with area interpolation, since a bilinear warp would alias.
MIN_BILINEAR_SCALE = 0.7
HARD_SHADOW_PROBABILITY = 0.2  # scenes with one light source at a low angle

Window = tuple[slice, slice]  # rows, columns


@dataclass(frozen=True, eq=False)
class Cutout:
    """One instance without its background.

    Attributes:
        pixels: (H, W, 4) uint8 BGRA. Alpha is the fraction of a pixel that the instance covers.
        class_index: index into the class names of the scene.
    """

    pixels: np.ndarray
    class_index: int = 0

    @classmethod
    def from_mask(cls, image: np.ndarray, mask: Mask, class_index: int = 0) -> Cutout:
        """Extract the pixels of the non-empty `mask` from `image`, which is (H, W, 3) uint8 BGR.

        Boundary pixels take their color from the interior, or the original background would appear as a halo.
        """
        foreground = np.pad(mask.pixels, CUTOUT_PADDING_PX).astype(np.float32)
        padding = (CUTOUT_PADDING_PX, CUTOUT_PADDING_PX)
        colors = np.pad(image[mask.window], (padding, padding, (0, 0)), "edge").astype(np.float32)

        # Boundary pixels keep a small weight, for thin parts that have no interior.
        weights = np.maximum(cv2.erode(foreground, np.ones((3, 3))), 1e-3 * foreground)[..., None]
        weighted_sums = cv2.blur(colors * weights, (5, 5))
        weight_sums = cv2.blur(weights, (5, 5))[..., None].clip(min=1e-6)
        colors = np.where(weights == 1, colors, weighted_sums / weight_sums)

        alpha = 255 * cv2.GaussianBlur(foreground, (3, 3), 0.6)
        return cls(np.dstack([colors, alpha]).round().clip(0, 255).astype(np.uint8), class_index)

    @property
    def foreground(self) -> np.ndarray:
        """(H, W) bool: the pixels that are more than half covered."""
        return self.pixels[..., 3] > 127

    def transform_randomly(self, rng: np.random.Generator, scale: float, gain: float | np.ndarray = 1.0) -> Cutout:
        """Return a copy that is rotated by a random angle, resized and tinted.

        Args:
            rng: the random number generator.
            scale: the resize factor.
            gain: a scalar or (3,) BGR factor for the colors.
        """
        pixels = self.pixels
        if scale < MIN_BILINEAR_SCALE:
            pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            scale = 1
        input_size = np.array([pixels.shape[1], pixels.shape[0]])
        linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)[:, :2]
        output_width, output_height = np.ceil(np.abs(linear) @ input_size).astype(int)
        translation = np.array([output_width, output_height]) / 2 - linear @ input_size / 2

        channel_gains = np.append(np.ones(3) * gain, 1)  # alpha is unchanged
        pixels = cv2.transform(pixels, np.diag(channel_gains))
        pixels = warp_image(pixels, np.column_stack([linear, translation]), output_height, output_width)
        return Cutout(pixels, self.class_index)


@dataclass(frozen=True)
class Shadow:
    """The drop shadow of all instances of a scene. The default is no shadow.

    Attributes:
        opacity: the fraction of the light that the shadow removes.
        offset_x: displacement to the right, as a fraction of the instance's radius.
        offset_y: displacement downwards, likewise.
        blur_sigma: standard deviation of the Gaussian blur, likewise.
    """

    opacity: float = 0.0
    offset_x: float = 0.0
    offset_y: float = 0.0
    blur_sigma: float = 0.1

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Shadow:
        """Sample a hard shadow, a soft shadow or none."""
        soft_opacity = max(rng.uniform(-0.2, 0.7), 0)
        offset_x, offset_y = rng.normal(0, 0.2, 2)
        if rng.random() < HARD_SHADOW_PROBABILITY:
            return cls(rng.uniform(0.25, 0.8), 2 * offset_x, 2 * offset_y, rng.uniform(0.02, 0.12))
        return cls(soft_opacity, offset_x, offset_y, rng.uniform(0.05, 0.35))


class CopyPasteCanvas:
    """Pastes cutouts into an image in place, and updates the masks and boxes of the instances that they occlude."""

    def __init__(self, image: np.ndarray, labels: Detections, max_occlusion: float, shadow: Shadow) -> None:
        """
        Args:
            image: (H, W, 3) uint8 BGR, which is modified.
            labels: the instances that `image` already contains.
            max_occlusion: the maximum fraction of an instance that others may cover. It also limits the fraction of a
                pasted cutout that overlaps other instances.
            shadow: the shadow that each pasted cutout casts.
        """
        self.image = image
        self.max_occlusion = max_occlusion
        self.shadow = shadow
        self.class_names = labels.class_names
        self.masks = labels.get_masks_or_ellipses()
        self.classes = list(labels.classes)
        self.boxes = list(labels.boxes)
        self._unoccluded_areas = [mask.area for mask in self.masks]
        # For each pixel, the index of the topmost instance plus 1; 0 on the background.
        self._instance_map = np.zeros(image.shape[:2], np.int32)
        for instance_id, mask in enumerate(self.masks, start=1):
            self._instance_map[mask.window][mask.pixels] = instance_id

    @classmethod
    def from_background(
        cls, image: np.ndarray, class_names: tuple[str, ...], max_occlusion: float, shadow: Shadow
    ) -> CopyPasteCanvas:
        """Create a canvas on an `image` that contains no instances."""
        height, width = image.shape[:2]
        return cls(image, Detections.from_arrays([], [], class_names, height, width), max_occlusion, shadow)

    @property
    def labels(self) -> Detections:
        """The visible parts of all instances."""
        height, width = self._instance_map.shape
        return Detections.from_arrays(self.boxes, self.classes, self.class_names, height, width, masks=self.masks)

    def paste_cutout(self, cutout: Cutout, rng: np.random.Generator, touching: bool) -> bool:
        """Try to paste a cutout.

        Args:
            cutout: the instance to paste.
            rng: the random number generator.
            touching: whether to paste it against a random instance, and not at a uniformly random position.

        Returns:
            Whether it was pasted. It is not if it would exceed `max_occlusion`, or lie mostly outside the image.
        """
        foreground = cutout.foreground
        area = np.count_nonzero(foreground)
        positions = self._sample_positions(foreground.shape, area, rng, touching)
        max_overlap_area = area * (0.02 + self.max_occlusion * rng.random() ** 3)
        for x, y in positions:
            image_window, cutout_window = self._compute_windows(foreground.shape, x, y)
            covered_ids = self._instance_map[image_window][foreground[cutout_window]]
            if len(covered_ids) <= MIN_FRACTION_INSIDE_IMAGE * area:
                return False
            if np.count_nonzero(covered_ids) > max_overlap_area:
                continue

            covered_areas = np.bincount(covered_ids)[1:]
            occluded_indices = np.flatnonzero(covered_areas)
            for index in occluded_indices:
                visible_area = self.masks[index].area - covered_areas[index]
                if visible_area < (1 - self.max_occlusion) * self._unoccluded_areas[index]:
                    return False
            self._draw_shadow(cutout, x, y, radius=(area / np.pi) ** 0.5)
            self._draw_cutout(cutout, x, y, occluded_indices)
            return True
        return False

    def _sample_positions(
        self, shape: tuple[int, ...], area: int, rng: np.random.Generator, touching: bool
    ) -> list[list[int]]:
        """Return the candidates (x, y) for the top left corner of a cutout of `shape`, in the order to try them."""
        height, width = self._instance_map.shape
        half_size = np.array([shape[1], shape[0]]) / 2
        positions = [rng.random(2) * (width, height) - half_size]
        if touching and self.masks:
            # Move outwards from the center of a neighbor, in steps of 1/16 of the cutout's size.
            neighbor_box = self.boxes[rng.integers(len(self.boxes))]
            start = np.reshape(neighbor_box, (2, 2)).mean(axis=0) - half_size
            angle = rng.uniform(0, 2 * np.pi)
            step_px = max(area**0.5 / 16, 1)
            positions = start + np.arange(5, 45)[:, None] * step_px * np.array([np.cos(angle), np.sin(angle)])
        return np.array(positions, int).tolist()

    def _compute_windows(self, shape: tuple[int, ...], x: int, y: int) -> tuple[Window, Window]:
        """Intersect the image with a patch of `shape` at (`x`, `y`). Returns the image's window and the patch's."""
        height, width = self._instance_map.shape
        left = min(max(x, 0), width)
        top = min(max(y, 0), height)
        right = max(min(x + shape[1], width), left)
        bottom = max(min(y + shape[0], height), top)
        return np.s_[top:bottom, left:right], np.s_[top - y : bottom - y, left - x : right - x]

    def _draw_shadow(self, cutout: Cutout, x: int, y: int, radius: float) -> None:
        shadow = self.shadow
        if not shadow.opacity:
            return
        padding = round(2 * shadow.blur_sigma * radius) + 1
        kernel_size = 2 * padding + 1
        alpha = cv2.copyMakeBorder(cutout.pixels[..., 3], padding, padding, padding, padding, cv2.BORDER_CONSTANT)
        alpha = cv2.GaussianBlur(alpha, (kernel_size, kernel_size), shadow.blur_sigma * radius)

        shadow_x = x - padding + round(shadow.offset_x * radius)
        shadow_y = y - padding + round(shadow.offset_y * radius)
        image_window, shadow_window = self._compute_windows(alpha.shape, shadow_x, shadow_y)
        transmittance = 1 - np.float32(shadow.opacity / 255) * alpha[shadow_window][..., None]
        self.image[image_window] = self.image[image_window] * transmittance

    def _draw_cutout(self, cutout: Cutout, x: int, y: int, occluded_indices: np.ndarray) -> None:
        """Blend `cutout` into the image, add its label, and subtract it from the instances at `occluded_indices`."""
        image_window, cutout_window = self._compute_windows(cutout.pixels.shape, x, y)
        pixels = cutout.pixels[cutout_window]
        alpha = pixels[..., 3] / np.float32(255)
        self.image[image_window] = cv2.blendLinear(pixels[..., :3], self.image[image_window], alpha, 1 - alpha)

        rows, columns = image_window
        mask = Mask(alpha > 0.5, columns.start, rows.start)
        self.masks.append(mask)
        self.classes.append(cutout.class_index)
        self.boxes.append(np.array(mask.box))
        self._unoccluded_areas.append(mask.area)
        instance_id = len(self.masks)
        self._instance_map[mask.window][mask.pixels] = instance_id

        for index in occluded_indices:
            occluded_mask = self.masks[index]
            visible_pixels = occluded_mask.pixels & (self._instance_map[occluded_mask.window] != instance_id)
            self.masks[index] = Mask(visible_pixels, occluded_mask.x, occluded_mask.y)
            self.boxes[index] = np.array(self.masks[index].box)
