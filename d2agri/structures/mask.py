"""Cropped binary instance masks, and connected components.

Shape legend:
    H, W: height and width of a pixel array.
    K: number of polygon vertices. A vertex is (x, y), in image coordinates.
"""

import copy
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
from hotcoco import mask as coco_mask

from d2agri.structures.polygons import apply_affine, box_to_corners, warp_image


class Mask:
    """The binary mask of one instance, cropped to its bounding box and stored with one bit per pixel.

    >>> mask = Mask(np.array([[0, 0, 0], [0, 1, 1]]), x=10, y=20)
    >>> mask.box, mask.area
    ((11, 21, 13, 22), 2)

    Attributes:
        x, y: image coordinates of the top left corner of the crop.
        width, height: size of the crop in pixels; 0 for an empty mask.
        area: number of foreground pixels.
        polygons: the (K, 2) polygons that the mask was rasterized from, if any. They have sub-pixel accuracy.
    """

    __slots__ = ("_packed_bits", "area", "height", "polygons", "width", "x", "y")

    def __init__(self, pixels: np.ndarray, x: int = 0, y: int = 0, polygons: Sequence[np.ndarray] = ()) -> None:
        """
        Args:
            pixels: (H, W), nonzero on the instance. It need not be cropped.
            x: image column of `pixels[0, 0]`.
            y: image row of `pixels[0, 0]`.
            polygons: the (K, 2) polygons that `pixels` was rasterized from.
        """
        pixels = np.ascontiguousarray(pixels, dtype=bool)
        left, top, width, height = cv2.boundingRect(pixels.view(np.uint8)) if pixels.size else (0, 0, 0, 0)
        self.x = int(x) + left
        self.y = int(y) + top
        self.width = width
        self.height = height
        self.area = int(np.count_nonzero(pixels))
        self.polygons = tuple(polygons)
        self._packed_bits = np.packbits(pixels[top : top + height, left : left + width])

    @classmethod
    def from_polygons(cls, polygons: Sequence[np.ndarray], height: int, width: int) -> Mask:
        """Rasterize the union of polygons as COCO does.

        Args:
            polygons: one or more (K, 2) arrays.
            height: image height, to which the pixels are clipped.
            width: image width, to which the pixels are clipped.
        """
        origin, crop_height, crop_width = _compute_crop(np.concatenate(polygons), height, width)
        pixels = np.zeros((crop_height, crop_width), bool)
        if pixels.size:
            for polygon in polygons:
                rle = coco_mask.fr_poly((polygon - origin).ravel().tolist(), crop_height, crop_width)
                pixels |= coco_mask.decode(rle).view(bool)
        return cls(pixels, origin[0], origin[1], polygons)

    @classmethod
    def union(cls, masks: Sequence[Mask]) -> Mask:
        """Return the union of one or more masks. It has polygons only if all of `masks` do."""
        left = min(mask.x for mask in masks)
        top = min(mask.y for mask in masks)
        right = max(mask.x + mask.width for mask in masks)
        bottom = max(mask.y + mask.height for mask in masks)
        pixels = np.zeros((bottom - top, right - left), bool)
        for mask in masks:
            pixels[mask.translate(-left, -top).window] |= mask.pixels

        polygons = []
        if all(mask.polygons for mask in masks):
            polygons = [polygon for mask in masks for polygon in mask.polygons]
        return cls(pixels, left, top, polygons)

    @property
    def pixels(self) -> np.ndarray:
        """A new (height, width) bool array of the crop."""
        bits = np.unpackbits(self._packed_bits, count=self.height * self.width)
        return bits.view(bool).reshape(self.height, self.width)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The bounding box (x1, y1, x2, y2). x2 and y2 are exclusive."""
        return self.x, self.y, self.x + self.width, self.y + self.height

    @property
    def window(self) -> tuple[slice, slice]:
        """The row and column slices of the crop: `image[mask.window]` is aligned with `mask.pixels`."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def compute_intersection_area(self, other: Mask) -> int:
        """Return the number of pixels that belong to both masks."""
        left = max(self.x, other.x)
        top = max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        if right <= left or bottom <= top:
            return 0
        pixels = self.pixels[top - self.y : bottom - self.y, left - self.x : right - self.x]
        other_pixels = other.pixels[top - other.y : bottom - other.y, left - other.x : right - other.x]
        return int(np.count_nonzero(pixels & other_pixels))

    def translate(self, offset_x: int, offset_y: int) -> Mask:
        """Return a copy shifted by `offset_x` pixels to the right and `offset_y` pixels down."""
        translated = copy.copy(self)
        translated.x = self.x + int(offset_x)
        translated.y = self.y + int(offset_y)
        translated.polygons = tuple(polygon + np.array([offset_x, offset_y]) for polygon in self.polygons)
        return translated

    def warp_affine(self, matrix: np.ndarray, height: int, width: int) -> Mask:
        """Apply an affine transform: to the polygons if the mask has any, and otherwise to the pixels.

        Args:
            matrix: (2, 3) transform from the current image's coordinates to the output image's.
            height: output image height, to which the pixels are clipped.
            width: output image width, to which the pixels are clipped.
        """
        if self.polygons:
            return Mask.from_polygons([apply_affine(polygon, matrix) for polygon in self.polygons], height, width)

        corners = apply_affine(box_to_corners(self.box), matrix)
        origin, crop_height, crop_width = _compute_crop(corners, height, width)
        if not (crop_height and crop_width and self.area):
            return Mask(np.zeros((0, 0)))
        translation = apply_affine(np.array([self.x, self.y]), matrix) - origin
        crop_to_crop = np.column_stack([matrix[:, :2], translation])
        coverage = warp_image(self.pixels * np.uint8(255), crop_to_crop, crop_height, crop_width)
        return Mask(coverage > 127, *origin)

    def split_components(self) -> list[Mask]:
        """Return the non-empty components by descending area.

        Each of several disjoint polygons is one component. Otherwise the components are 4-connected pixel regions.
        """
        if len(self.polygons) == 1:
            return [self] if self.area else []
        _, _, right, bottom = self.box
        components = [Mask.from_polygons([polygon], bottom, right) for polygon in self.polygons]
        if sum(component.area for component in components) != self.area:  # no polygons, or overlapping ones
            pixels = self.pixels
            # Counting is faster than extracting, and most masks have one component.
            component_count, _ = label_components(pixels)
            components = [self] if component_count == 1 else extract_components(pixels, self.x, self.y)
        components = [component for component in components if component.area]
        return sorted(components, key=lambda component: -component.area)

    def get_largest_component(self) -> Mask:
        """Return the component with the largest area, or this mask if it is empty."""
        components = self.split_components()
        return components[0] if components else self

    def find_holes(self) -> Mask | None:
        """Return the background pixels that the mask encloses, or None if there are none."""
        pixels = self.pixels.view(np.uint8)
        contours, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        if len(contours) <= 1:
            return None
        external_contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        filled_pixels = cv2.drawContours(pixels, external_contours, -1, (1,), cv2.FILLED)
        holes = Mask(filled_pixels > self.pixels, self.x, self.y)
        return holes if holes.area else None

    def subtract(self, other: Mask) -> Mask:
        """Return the pixels of this mask that are not in `other`."""
        union = Mask.union([self, other])
        pixels = np.zeros((union.height, union.width), bool)
        pixels[self.translate(-union.x, -union.y).window] = self.pixels
        pixels[other.translate(-union.x, -union.y).window] &= ~other.pixels
        return Mask(pixels, union.x, union.y)

    def compute_convex_hull(self) -> Mask:
        """Return the filled convex hull of a non-empty mask."""
        pixels = self.pixels.view(np.uint8)
        hull_points = cv2.convexHull(cv2.findNonZero(pixels))
        return Mask(cv2.fillConvexPoly(pixels, hull_points, (1,)), self.x, self.y)

    def compute_solidity(self) -> float:
        """Return the area of a non-empty mask divided by the area of its convex hull."""
        return self.area / self.compute_convex_hull().area


def _compute_crop(points: np.ndarray, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """Return the origin (x, y), height and width of the pixel range around (K, 2) `points`, clipped to the image."""
    top_left = np.floor(points.min(axis=0)).clip(0, (width, height))
    bottom_right = np.ceil(points.max(axis=0)).clip(0, (width, height))
    crop_width, crop_height = (bottom_right - top_left).astype(int).tolist()
    return top_left, crop_height, crop_width


def label_components(pixels: np.ndarray, connectivity: Literal[4, 8] = 4) -> tuple[int, np.ndarray]:
    """Label the connected components of a binary image.

    Args:
        pixels: (H, W), nonzero on the foreground.
        connectivity: 4 connects pixels that share an edge, and 8 also those that share a corner.

    Returns:
        The number of components, and an (H, W) int32 label map: 0 on the background, and from 1 on the components.
    """
    if not pixels.size:
        return 0, np.zeros(pixels.shape, np.int32)
    foreground = np.asarray(pixels, bool).view(np.uint8)
    label_count, label_map = cv2.connectedComponents(foreground, connectivity=connectivity)
    return label_count - 1, label_map


def extract_components(
    pixels: np.ndarray, x: int = 0, y: int = 0, connectivity: Literal[4, 8] = 4, min_area: int = 1
) -> list[Mask]:
    """Extract the connected components of a binary image as masks.

    Args:
        pixels: (H, W), nonzero on the foreground.
        x: image column of `pixels[0, 0]`.
        y: image row of `pixels[0, 0]`.
        connectivity: see `label_components`.
        min_area: components with fewer pixels are omitted.

    Returns:
        The components in image coordinates, in the order of their labels in `label_components`.
    """
    if not pixels.size:
        return []
    foreground = np.asarray(pixels, bool).view(np.uint8)
    _, label_map, stats, _ = cv2.connectedComponentsWithStats(foreground, connectivity=connectivity)
    components = []
    for label, (left, top, width, height, area) in enumerate(stats[1:].tolist(), start=1):
        if area >= min_area:
            crop = label_map[top : top + height, left : left + width]
            components.append(Mask(crop == label, x + left, y + top))
    return components
