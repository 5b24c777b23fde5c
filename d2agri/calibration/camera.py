"""Camera pose from a plane homography, and the perspective correction for the thickness of objects.

A `plane_to_image` is a (3, 3) homography from millimetres on the object plane to image pixels.
"""

from typing import NamedTuple

import numpy as np

from d2agri.calibration.scale import CameraPosition, Projection
from d2agri.measurement.geometry import ContourSet, ShapeMeasurements
from d2agri.structures.polygons import apply_affine

# At a smaller angle between the optical axis and the plane's normal, the focal length is ill-conditioned.
MIN_TILT_DEGREES = 12
THICKNESS_ITERATIONS = 6


class CameraIntrinsics(NamedTuple):
    """A pinhole camera with square pixels."""

    focal_px: float
    principal_point: tuple[float, float]  # x, y in pixels


def _compute_plane_pose(plane_to_image: np.ndarray, intrinsics: CameraIntrinsics) -> np.ndarray:
    """Return (3, 3) columns in camera coordinates: the plane's unit x axis, its unit y axis, and its origin in mm."""
    center_x, center_y = intrinsics.principal_point
    camera_matrix = [[intrinsics.focal_px, 0, center_x], [0, intrinsics.focal_px, center_y], [0, 0, 1]]
    pose = np.linalg.solve(camera_matrix, plane_to_image)
    return pose / np.linalg.norm(pose[:, :2], axis=0).mean()


def estimate_focal_length(plane_to_image: np.ndarray, principal_point: tuple[float, float]) -> float | None:
    """Estimate the focal length at which the plane's two axes are orthogonal and equally long.

    Args:
        plane_to_image: (3, 3).
        principal_point: (x, y) in pixels.

    Returns:
        The focal length in pixels; None if there is no solution, or if the tilt is below `MIN_TILT_DEGREES`.
    """
    center_x, center_y = principal_point
    centered_homography = np.array([[1, 0, -center_x], [0, 1, -center_y], [0, 0, 1]]) @ plane_to_image
    # With the two axes as the real and imaginary part of (x, y, z), both conditions are x^2 + y^2 + (focal * z)^2 = 0.
    x, y, z = centered_homography[:, :2] @ (1, 1j)
    if not z:
        return None
    squared_focal_px = -((x**2 + y**2) / z**2).real
    if not squared_focal_px > 0:
        return None

    focal_px = squared_focal_px**0.5
    pose = _compute_plane_pose(plane_to_image, CameraIntrinsics(focal_px, principal_point))
    tilt_sine = np.hypot(*pose[2, :2])
    return focal_px if tilt_sine >= np.sin(np.radians(MIN_TILT_DEGREES)) else None


def compute_camera_position(plane_to_image: np.ndarray, intrinsics: CameraIntrinsics) -> CameraPosition:
    """Return the camera's x, y and height in the coordinates of the plane, in mm."""
    x_axis, y_axis, origin = _compute_plane_pose(plane_to_image, intrinsics).T
    rotation = np.column_stack([x_axis, y_axis, np.cross(x_axis, y_axis)])
    x, y, z = -np.linalg.solve(rotation, origin)
    return float(x), float(y), float(abs(z))


def _compute_matrix_sqrt(matrix: np.ndarray) -> np.ndarray:
    """Return the square root of a symmetric positive definite (2, 2) matrix, in closed form."""
    sqrt_determinant = np.linalg.det(matrix) ** 0.5
    return (matrix + sqrt_determinant * np.eye(2)) / (np.trace(matrix) + 2 * sqrt_determinant) ** 0.5


def compute_orthographic_sizes(
    contour_set: ContourSet,
    project: Projection,
    apparent_sizes: ShapeMeasurements,
    camera: CameraPosition,
    thickness: float,
) -> ShapeMeasurements:
    """Estimate the sizes of an instance in an orthographic view from above.

    The instance is modeled as an ellipsoid that rests on the plane. Its silhouette is larger than the orthographic
    view for two reasons: it is closer to the camera than the plane, and an oblique view includes a part of its height.

    Args:
        contour_set: its contours in pixels.
        project: maps pixels to millimetres on the plane.
        apparent_sizes: the measurements of the projected contours, in mm.
        camera: the camera's position in mm.
        thickness: the ratio of its thickness to its width; positive.

    Returns:
        The corrected measurements in mm.
    """
    # An ellipse is represented by its (2, 2) shape matrix: A @ A.T, where the columns of A are the semi-axes.
    cos = np.cos(np.radians(apparent_sizes.angle))
    sin = np.sin(np.radians(apparent_sizes.angle))
    semi_axes = np.array([[cos, -sin], [sin, cos]]) * (apparent_sizes.major_axis, apparent_sizes.minor_axis) / 2
    apparent_shape = semi_axes @ semi_axes.T
    apparent_center = np.array([apparent_sizes.x, apparent_sizes.y])

    camera_height = camera[2]
    ray_slope = (apparent_center - camera[:2]) / camera_height  # horizontal offset per mm of height
    obliquity = np.outer(ray_slope, ray_slope)
    height_constraint = np.eye(2) / thickness**2 + obliquity

    # Fixed-point iteration on the height of the ellipsoid's center, which is its vertical semi-axis.
    center_height = 0.0
    for _ in range(THICKNESS_ITERATIONS):
        shape_at_center = (1 - center_height / camera_height) ** 2 * apparent_shape
        # The largest height at which the remaining width is still at least the height divided by `thickness`.
        eigenvalues = np.linalg.eigvals(np.linalg.solve(height_constraint, shape_at_center))
        center_height = float(eigenvalues.real.min()) ** 0.5
    orthographic_shape = shape_at_center - center_height**2 * obliquity

    # Apply the affine map from the apparent ellipse to the orthographic one to the actual contours.
    linear = _compute_matrix_sqrt(orthographic_shape) @ np.linalg.inv(_compute_matrix_sqrt(apparent_shape))
    translation = apparent_center - center_height * ray_slope - linear @ apparent_center
    correction = np.column_stack([linear, translation])
    return contour_set.measure_shape(lambda points: apply_affine(project(points), correction))
