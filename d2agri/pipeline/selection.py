"""Selection of the instances that count, by the regions and size limits that every job accepts."""

from collections.abc import Sequence

import cv2
import numpy as np

from d2agri.issues import Issue, IssueCode
from d2agri.jobs.settings import JobSettings, Region
from d2agri.measurement.contours import MeasuredInstance
from d2agri.structures.detections import BORDER_MARGIN_PX


def are_centers_inside(polygon: np.ndarray, instances: Sequence[MeasuredInstance]) -> np.ndarray:
    """Return (N,) booleans: whether each instance's center is inside or on the (K, 2) `polygon`."""
    polygon = polygon.astype(np.float32)
    sides = [cv2.pointPolygonTest(polygon, instance.center, measureDist=False) for instance in instances]
    return np.array(sides) >= 0


def extends_outside(convex_polygon: np.ndarray, instance: MeasuredInstance) -> bool:
    """Return whether the boundary of a (K, 2) polygon truncates `instance`, by the same margin as an image's edge."""
    if instance.pixel_sizes is None:
        return False
    # As complex numbers. Dividing by an edge's direction rotates that edge onto the real axis.
    vertices = convex_polygon @ (1, 1j)
    points = instance.contour_set.points @ (1, 1j)
    edges = np.roll(vertices, -1) - vertices
    signed_distances = ((points[:, None] - vertices) * np.abs(edges) / edges).imag
    inward_distances = signed_distances * np.sign(signed_distances.mean())
    return bool(inward_distances.min() <= BORDER_MARGIN_PX)


def _is_in_any_region(regions: Sequence[Region], instances: Sequence[MeasuredInstance]) -> np.ndarray:
    return np.any([are_centers_inside(region.to_polygon(), instances) for region in regions], axis=0)


def is_in_counted_region(settings: JobSettings, instances: Sequence[MeasuredInstance]) -> np.ndarray:
    """Return (N,) booleans: whether each instance passes the settings `keep`, `regions` and `leave_out`."""
    is_counted = np.ones(len(instances), bool)
    if settings.keep:
        is_counted &= _is_in_any_region(settings.keep, instances)
    if settings.regions:
        is_counted &= _is_in_any_region(list(settings.regions.values()), instances)
    if settings.leave_out:
        is_counted &= ~_is_in_any_region(settings.leave_out, instances)
    return is_counted


def get_region_names(settings: JobSettings, instances: Sequence[MeasuredInstance]) -> list[str | None]:
    """Return, for each instance, the first named region that contains its center."""
    names: list[str | None] = [None] * len(instances)
    for name, region in reversed(settings.regions.items()):
        for index in np.flatnonzero(are_centers_inside(region.to_polygon(), instances)):
            names[index] = name
    return names


def is_within_size_limits(settings: JobSettings, instance: MeasuredInstance) -> bool:
    """Apply `size_limits`. An unknown size passes, and a truncated instance is exempt from the minimums."""
    for column, limits in settings.size_limits.items():
        size_field, unit = column.split("_")
        sizes = instance.sizes if unit.startswith("mm") else instance.pixel_sizes
        if sizes is None:
            continue
        size = getattr(sizes, size_field)
        if limits.min is not None and size < limits.min and not instance.is_truncated:
            return False
        if limits.max is not None and size > limits.max:
            return False
    return True


def find_region_issues(settings: JobSettings, height: int, width: int) -> list[Issue]:
    """Report a region that was drawn on a larger image, which would otherwise pass for an empty one."""
    for polygon in settings.get_region_polygons():
        center = polygon.mean(0)
        if (center < 0).any() or (center > (width, height)).any():
            return [Issue(IssueCode.REGION_OUTSIDE_IMAGE, {"width": width, "height": height})]
    return []
