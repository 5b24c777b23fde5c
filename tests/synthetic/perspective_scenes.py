"""Renders a printed page with ellipsoids on it, through a tilted pinhole camera and under colored light.

World coordinates are millimetres from the top left corner of the page, with z pointing into the table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from d2agri.data.synthetic.scenes import SyntheticObject
from d2agri.io.color_management import apply_channel_gains
from d2agri.structures.polygons import apply_affine

TABLE_GRAY_LEVEL = 70
SUPERSAMPLING = 3
SUBPIXEL_BITS = 4
# `cv2.fillPoly` also fills the pixels that the contour passes through. This inset, in its pixels, compensates.
FILL_INSET_PX = 0.45
BLUR_SIGMA_PX = 0.7


class PinholeCamera(NamedTuple):
    """A camera whose optical axis passes through the center of the page.

    Attributes:
        tilt: the angle between the optical axis and the page's normal, in degrees.
        azimuth: the rotation around the page's normal, in degrees.
        distance_mm: the distance from the center of the page.
        focal_px: the focal length.
        size: image width and height in pixels.
    """

    tilt: float
    azimuth: float = 0.0
    distance_mm: float = 420.0
    focal_px: float = 1900.0
    size: tuple[int, int] = (1600, 1600)

    def compute_projection_matrix(self, page_size_mm: Sequence[float]) -> np.ndarray:
        """Return the (3, 4) projection from world coordinates to pixels, for a page of (width, height)."""
        tilt_rotation, _ = cv2.Rodrigues(np.radians([self.tilt, 0.0, 0.0]))
        azimuth_rotation, _ = cv2.Rodrigues(np.radians([0.0, 0.0, self.azimuth]))
        rotation = tilt_rotation @ azimuth_rotation
        page_center = (page_size_mm[0] / 2, page_size_mm[1] / 2, 0)
        translation = np.array([0, 0, self.distance_mm]) - rotation @ page_center
        width, height = self.size
        camera_matrix = np.array([[self.focal_px, 0, width / 2], [0, self.focal_px, height / 2], [0, 0, 1]])
        return camera_matrix @ np.column_stack([rotation, translation])


def project_silhouette(instance: SyntheticObject, thickness_mm: float, projection_matrix: np.ndarray) -> np.ndarray:
    """Project an ellipsoid that rests on the page.

    Args:
        instance: its orthographic view from above, in mm.
        thickness_mm: its extent along z.
        projection_matrix: (3, 4).

    Returns:
        The (K, 2) contour of its silhouette in pixels.
    """
    longitude, latitude = np.meshgrid(np.linspace(0, 2 * np.pi, 180), np.linspace(-np.pi / 2, np.pi / 2, 91))
    equator_diameters = np.stack([np.cos(longitude) * instance.length, np.sin(longitude) * instance.width], axis=2)
    local_xy = equator_diameters * np.cos(latitude)[..., None] / 2
    world_xy = local_xy @ instance.axes + (instance.x, instance.y)
    world_z = -(1 + np.sin(latitude)) * thickness_mm / 2
    world_points = np.dstack([world_xy, world_z]).reshape(-1, 3)

    homogeneous_points = world_points @ projection_matrix[:, :3].T + projection_matrix[:, 3]
    image_points = homogeneous_points[:, :2] / homogeneous_points[:, 2:]
    return cv2.convexHull(image_points.astype(np.float32))[:, 0].astype(float)


def render_perspective_scene(
    page: np.ndarray,
    px_per_mm: float,
    objects: Sequence[SyntheticObject],
    camera: PinholeCamera,
    light: Sequence[float] = (1, 1, 1),
    thickness: float = 0.0,
) -> np.ndarray:
    """Render a page and the objects on it.

    Args:
        page: the uint8 grayscale page.
        px_per_mm: the resolution of `page`.
        objects: in mm. Each is drawn in its uniform color.
        camera: the view.
        light: the linear gains of the blue, green and red channel.
        thickness: the ratio of each object's thickness to its width.

    Returns:
        The uint8 BGR image, of `camera.size`.
    """
    projection_matrix = camera.compute_projection_matrix(np.divide(page.shape[::-1], px_per_mm))
    # In both the page and the supersampled image, OpenCV's integer coordinates lie on pixel centers.
    page_to_world = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, px_per_mm]]) / px_per_mm
    image_to_supersampled = np.array([[SUPERSAMPLING, 0, -0.5], [0, SUPERSAMPLING, -0.5], [0, 0, 1]])
    page_to_supersampled = image_to_supersampled @ projection_matrix[:, [0, 1, 3]] @ page_to_world
    supersampled_size = np.multiply(camera.size, SUPERSAMPLING).tolist()
    gray_image = cv2.warpPerspective(page, page_to_supersampled, supersampled_size, borderValue=(TABLE_GRAY_LEVEL,))
    image = cv2.cvtColor(gray_image, cv2.COLOR_GRAY2BGR)

    for instance in objects:
        silhouette = project_silhouette(instance, thickness * instance.width, projection_matrix)
        contour = apply_affine(silhouette, image_to_supersampled[:2])
        radial_offsets = contour - contour.mean(axis=0)
        contour -= FILL_INSET_PX * radial_offsets / np.hypot(*radial_offsets.T)[:, None]
        fixed_point_contour = (contour * 2**SUBPIXEL_BITS).round().astype(np.int32)
        cv2.fillPoly(image, [fixed_point_contour], instance.color, shift=SUBPIXEL_BITS)

    image = cv2.resize(image, camera.size, interpolation=cv2.INTER_AREA)
    return apply_channel_gains(cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA_PX), light)
