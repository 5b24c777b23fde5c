"""The size in pixels of a reference object, which must be a disc or a rectangle. Its contour is checked for that.

Shape legend:
    K: number of contour points.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.geometry import ShapeMeasurements
from d2agri.measurement.quality_flags import QualityFlag

MIN_SIZE_PX = 10
# The minor axis over the major axis of a disc that is viewed 23 degrees off its normal.
MIN_DISC_AXIS_RATIO = 0.92
# A disc's contour may deviate from its ellipse by this fraction of the radius, plus this many pixels.
CONTOUR_TOLERANCE = 0.04
CONTOUR_TOLERANCE_PX = 0.5
# The fraction of its circumference that an occluded disc must show. An oval follows less than half of any circle.
MIN_OCCLUDED_ARC_FRACTION = 0.58
# The same without an occluding instance, where the missing part is an error of the mask.
MIN_UNOCCLUDED_ARC_FRACTION = 0.7
# The area of the convex hull over that of its minimum-area rectangle. An ellipse has 0.79, and a bean up to 0.88.
MIN_RECTANGULARITY = 0.92
RESAMPLED_POINT_COUNT = 120
CIRCLE_FIT_ITERATIONS = 3


class NoScaleError(Exception):
    """One image cannot be measured in millimetres. The message is a clause that gives the reason."""


def _resample_contour(contour: np.ndarray) -> np.ndarray:
    """Resample a closed (K, 2) contour at equal arc lengths, as (RESAMPLED_POINT_COUNT,) complex numbers x + iy."""
    points = contour @ (1, 1j)
    closed_path = np.append(points, points[0])
    arc_lengths = np.append(0, np.abs(np.diff(closed_path)).cumsum())
    sample_positions = np.linspace(0, arc_lengths[-1], RESAMPLED_POINT_COUNT, endpoint=False)
    return np.interp(sample_positions, arc_lengths, closed_path)


def compute_ellipse_residuals(contour: np.ndarray, sizes: ShapeMeasurements) -> np.ndarray:
    """Compute the radial deviation of a contour from an ellipse.

    Args:
        contour: (K, 2).
        sizes: gives the center, axes and angle of the ellipse, in the unit of `contour`.

    Returns:
        (RESAMPLED_POINT_COUNT,) absolute deviations at equal arc lengths, as fractions of the ellipse's radius.
    """
    centered_points = _resample_contour(contour) - complex(sizes.x, sizes.y)
    aligned_points = centered_points * np.exp(-1j * np.radians(sizes.angle))
    normalized_radii = 2 * np.hypot(aligned_points.real / sizes.major_axis, aligned_points.imag / sizes.minor_axis)
    return np.abs(normalized_radii - 1)


def _is_disc(contour: np.ndarray, sizes: ShapeMeasurements) -> bool:
    tolerance = CONTOUR_TOLERANCE + 2 * CONTOUR_TOLERANCE_PX / sizes.minor_axis
    is_circular = sizes.minor_axis >= MIN_DISC_AXIS_RATIO * sizes.major_axis
    return is_circular and compute_ellipse_residuals(contour, sizes).max() <= tolerance


def _is_any_instance_near(instances: Sequence[MeasuredInstance], points: np.ndarray, max_distance: float) -> bool:
    """Return whether one of (K, 2) `points` lies inside one of `instances`, or within `max_distance` pixels of it."""
    for instance in instances:
        is_after_box_start = (points > instance.box[:2] - max_distance).all(axis=1)
        is_before_box_end = (points < instance.box[2:] + max_distance).all(axis=1)
        if not (is_after_box_start.any() and is_before_box_end.any()):
            continue
        for contour in instance.contour_set.contours:
            for point in points.tolist():
                signed_distance = cv2.pointPolygonTest(contour.astype(np.float32), point, measureDist=True)
                if signed_distance > -max_distance:  # positive inside the contour
                    return True
    return False


def _measure_partial_disc(instance: MeasuredInstance, other_instances: Sequence[MeasuredInstance]) -> float | None:
    """Return the diameter in pixels of a disc with a missing part, or None if `instance` is not such a disc."""
    points = _resample_contour(instance.contour_set.contours[0])
    (center_x, center_y), radius = cv2.minEnclosingCircle(instance.contour_set.points.astype(np.float32))
    tolerance_px = CONTOUR_TOLERANCE / 2 * radius + CONTOUR_TOLERANCE_PX

    # Least-squares fit of x^2 + y^2 = 2 * center_x * x + 2 * center_y * y + offset to the points near the circle.
    for _ in range(CIRCLE_FIT_ITERATIONS):
        inliers = points[np.abs(points - complex(center_x, center_y)) > radius - tolerance_px]
        design_matrix = np.column_stack([2 * inliers.real, 2 * inliers.imag, np.ones(len(inliers))])
        center_x, center_y, offset = np.linalg.lstsq(design_matrix, np.abs(inliers) ** 2)[0]
        radius = math.sqrt(max(offset + center_x**2 + center_y**2, 0))

    centered_points = points - complex(center_x, center_y)
    distances = np.abs(centered_points)
    angle_steps = np.abs(np.angle(np.roll(centered_points, 1) / centered_points))
    arc_fraction = angle_steps[distances > radius - tolerance_px].sum() / (2 * math.pi)
    is_occluded = _is_any_instance_near(other_instances, np.array([[center_x, center_y]]), radius)
    min_arc_fraction = MIN_OCCLUDED_ARC_FRACTION if is_occluded else MIN_UNOCCLUDED_ARC_FRACTION
    if arc_fraction >= min_arc_fraction and distances.max() < radius + tolerance_px:
        return 2 * radius
    return None


def _measure_rectangle(instance: MeasuredInstance, other_instances: Sequence[MeasuredInstance]) -> float | None:
    """Return the length in pixels of a rectangle, or None if `instance` is not a rectangle.

    Raises:
        NoScaleError: if another instance may occlude one of its ends.
    """
    points = instance.contour_set.points.astype(np.float32)
    rectangle = cv2.minAreaRect(points)
    center, side_lengths, _ = rectangle
    width, length = sorted(side_lengths)
    if cv2.contourArea(cv2.convexHull(points)) < MIN_RECTANGULARITY * width * length:
        return None

    corners = cv2.boxPoints(rectangle)
    edge_midpoints = (corners + np.roll(corners, 1, axis=0)) / 2
    distances_to_center = np.hypot(*(edge_midpoints - center).T)
    end_points = edge_midpoints[distances_to_center.argsort()[2:]]
    if _is_any_instance_near(other_instances, end_points, width / 4):
        raise NoScaleError(f"an end of the {instance.name} may be hidden")
    return length


def measure_reference_size(instance: MeasuredInstance, other_instances: Sequence[MeasuredInstance]) -> float:
    """Measure a reference object.

    Args:
        instance: the reference object.
        other_instances: all other instances of the image, which may occlude it.

    Returns:
        The diameter of a disc or the length of a rectangle, in pixels.

    Raises:
        NoScaleError: if the instance is truncated, too small, too occluded, or neither a disc nor a rectangle.
    """
    name = instance.name
    sizes = instance.pixel_sizes
    contours = instance.contour_set.contours
    if instance.is_truncated:
        raise NoScaleError(f"the {name} is cut by the edge")
    if not sizes or sizes.length < MIN_SIZE_PX:
        raise NoScaleError(f"the {name} is under {MIN_SIZE_PX} px across")
    if _is_disc(contours[0], sizes) and len(contours) == 1:
        return math.sqrt(sizes.major_axis * sizes.minor_axis)
    if QualityFlag.BOX_ONLY in instance.flags:
        raise NoScaleError(f"the {name} has only a box, which is not square")

    size_px = _measure_rectangle(instance, other_instances) or _measure_partial_disc(instance, other_instances)
    if not size_px:
        raise NoScaleError(f"the {name} is not a whole disc or rectangle ({sizes.length:.0f} x {sizes.width:.0f} px)")
    return size_px
