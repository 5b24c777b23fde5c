"""Sub-pixel contours of masks, and the shape measurements of contours.

Shape legend:
    K: number of contour points. A point is (x, y).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from d2agri.measurement.bridges import compute_polygon_area, split_bridged_polygon
from d2agri.native import kernels
from d2agri.structures import Mask

# A polygon whose area differs from its mask's by this fraction is clipped by the image border, or intersects itself.
MAX_POLYGON_AREA_ERROR = 0.1


class ShapeMeasurements(NamedTuple):
    """Measurements of one contour, in the unit of its coordinates.

    Attributes:
        length: maximum Feret diameter.
        width: minimum Feret diameter.
        area: enclosed area, in squared units.
        perimeter: length of the contour.
        major_axis: major axis length of the ellipse with the same second moments.
        minor_axis: minor axis length of that ellipse.
        angle: direction of the major axis, in degrees from the x axis towards the y axis (clockwise in an image).
        x, y: centroid.
    """

    length: float
    width: float
    area: float
    perimeter: float
    major_axis: float
    minor_axis: float
    angle: float
    x: float
    y: float


class _FittedComponent(NamedTuple):
    contours: list[np.ndarray]  # external ones; several only for a bridged polygon
    area: float  # without holes, in pixels
    hole_area: float


def _fit_component(component: Mask) -> _FittedComponent:
    """Use the polygon of a non-empty `component` if it has exactly one, whose area agrees with the pixel count."""
    if len(component.polygons) == 1:
        contours, holes = split_bridged_polygon(component.polygons[0])
        hole_area = sum(map(compute_polygon_area, holes))
        area = sum(map(compute_polygon_area, contours)) - hole_area
        if abs(area - component.area) < MAX_POLYGON_AREA_ERROR * component.area:
            return _FittedComponent(contours, area, hole_area)
    contour = kernels.fit_contour(component.pixels, component.x, component.y)
    hole_mask = component.find_holes()
    return _FittedComponent([contour], component.area, hole_mask.area if hole_mask else 0)


def fit_contour(component: Mask) -> np.ndarray:
    """Fit a sub-pixel contour to a mask.

    Args:
        component: a non-empty mask with one connected component.

    Returns:
        (K, 2) points in image coordinates: the mask's polygon if it has a valid one, and otherwise the simplest closed
        curve that is consistent with its pixels.
    """
    return max(_fit_component(component).contours, key=compute_polygon_area)


def measure_contour(points: np.ndarray) -> ShapeMeasurements:
    """Measure the closed contour through (K, 2) `points`."""
    return ShapeMeasurements(*kernels.measure_contour(points))


@dataclass(frozen=True, eq=False)
class ContourSet:
    """The external contours of all components of one instance.

    Attributes:
        contours: one (K, 2) array per component, in image coordinates.
        hole_fraction: the fraction of the area inside the contours that is holes.
    """

    contours: list[np.ndarray]
    hole_fraction: float

    @classmethod
    def from_components(cls, components: Sequence[Mask]) -> ContourSet:
        """Fit a contour to each of `components`, which may be an empty sequence."""
        fitted_components = [_fit_component(component) for component in components]
        contours = [contour for fitted in fitted_components for contour in fitted.contours]
        hole_area = sum(fitted.hole_area for fitted in fitted_components)
        foreground_area = sum(fitted.area for fitted in fitted_components)
        hole_fraction = hole_area / (hole_area + foreground_area) if hole_area else 0.0
        return cls(contours, hole_fraction)

    @property
    def points(self) -> np.ndarray:
        """The (K, 2) points of all contours."""
        return np.concatenate(self.contours)

    def measure_shape(self, project: Callable[[np.ndarray], np.ndarray] = np.asarray) -> ShapeMeasurements:
        """Measure all contours as one shape. The area excludes holes.

        Args:
            project: maps (K, 2) points from pixels to the unit of the result. The default keeps pixels.
        """
        contours = [project(contour) for contour in self.contours]
        sizes = measure_contour(contours[0]) if len(contours) == 1 else _measure_disjoint_contours(contours)
        if self.hole_fraction:
            return sizes._replace(area=sizes.area * (1 - self.hole_fraction))
        return sizes


def _measure_disjoint_contours(contours: list[np.ndarray]) -> ShapeMeasurements:
    """Measure several contours as one closed path that traverses each with the same orientation.

    The segments that connect the contours are traversed in both directions, so they enclose no area.
    """
    oriented_contours = []
    for contour in contours:
        signed_area = cv2.contourArea(contour.astype(np.float32), oriented=True)
        oriented_contours.append(contour if signed_area > 0 else contour[::-1])

    start_point = oriented_contours[0][:1]
    path_segments = []
    for contour in oriented_contours:
        path_segments += [contour, contour[:1], start_point]
    perimeter = sum(measure_contour(contour).perimeter for contour in oriented_contours)
    return measure_contour(np.concatenate(path_segments))._replace(perimeter=perimeter)
