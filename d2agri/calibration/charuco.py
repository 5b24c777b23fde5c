"""Camera calibration with a printed ChArUco board, which corrects lens distortion and camera tilt.

Shape legend:
    K: number of points. A point is (x, y), in pixels or in millimetres on the board.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from d2agri.calibration.camera import CameraIntrinsics, compute_camera_position, estimate_focal_length
from d2agri.calibration.reference_object import NoScaleError
from d2agri.calibration.scale import MM_PER_INCH, CalibrationContext, CameraPosition, Projection, Scale, validate_length
from d2agri.checkpoint.migrations import CALIBRATION_FORMAT_VERSION, upgrade_calibration
from d2agri.errors import InputError
from d2agri.structures.polygons import apply_homography
from d2agri.utils.filesystem import read_json, to_json, write_text

BOARD_SQUARES = (10, 7)  # columns, rows
SQUARE_MM = 25.0
MARKER_TO_SQUARE_RATIO = 0.72
PAGE_SIZE_MM = (297, 210)  # A4 landscape
DPI = 254

MIN_CORNER_COUNT = 20
# The limit on the RMS reprojection error, for images up to REFERENCE_IMAGE_SIZE. It grows in proportion above that.
MAX_REPROJECTION_ERROR_PX = 2.0
REFERENCE_IMAGE_SIZE = 2000
# With fewer images, the principal point is fixed at the image center, and the distortion has one coefficient.
MIN_IMAGES_FOR_PRINCIPAL_POINT = 4


def _build_board(square_mm: float) -> Any:
    dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)
    return cv2.aruco.CharucoBoard(BOARD_SQUARES, square_mm, MARKER_TO_SQUARE_RATIO * square_mm, dictionary)


def draw_board() -> np.ndarray:
    """Return the board centered on an A4 page, as a uint8 grayscale image at `DPI`."""
    page_size_px = np.round(np.array(PAGE_SIZE_MM) * DPI / MM_PER_INCH).astype(int)
    board_size_px = np.round(np.multiply(BOARD_SQUARES, SQUARE_MM) * DPI / MM_PER_INCH).astype(int)
    margin_x, margin_y = (page_size_px - board_size_px) // 2
    board_image = _build_board(SQUARE_MM).generateImage(board_size_px.tolist())
    return np.pad(board_image, ((margin_y, margin_y), (margin_x, margin_x)), constant_values=255)


@dataclass(frozen=True)
class CameraCalibration(Scale):
    """The scale of a fixed camera. The field names are the keys of the calibration file.

    Attributes:
        height: height in pixels of the images that the calibration is valid for.
        width: their width in pixels.
        camera_matrix: (3, 3) OpenCV intrinsics.
        distortion: (5,) OpenCV distortion coefficients.
        homography: (3, 3), from undistorted pixels to millimetres on the board's plane.
        error_px: RMS reprojection error of the board's corners.
        camera_mm: the camera's x, y and height above the board, if they could be determined.
    """

    height: int
    width: int
    camera_matrix: list[list[float]]
    distortion: list[float]
    homography: list[list[float]]
    error_px: float
    camera_mm: list[float] | None = None

    @property
    def camera(self) -> CameraPosition | None:
        if self.camera_mm is None:
            return None
        return self.camera_mm[0], self.camera_mm[1], self.camera_mm[2]

    def to_mm(self, points: np.ndarray) -> np.ndarray:
        """Map (K, 2) `points` from pixels to millimetres on the board's plane."""
        opencv_points = points - 0.5  # OpenCV's integer coordinates lie on pixel centers
        undistorted_points = _undistort_points(opencv_points, np.array(self.camera_matrix), np.array(self.distortion))
        return apply_homography(undistorted_points, self.homography)

    def get_projection(self, context: CalibrationContext) -> Projection:
        if (context.height, context.width) != (self.height, self.width):
            raise NoScaleError(
                f"the calibration is for {self.width} x {self.height} px, not {context.width} x {context.height}"
            )
        return self.to_mm

    def to_dict(self) -> dict[str, Any]:
        return {"source": "calibration", **asdict(self)}

    def save(self, path: Path) -> None:
        """Write the calibration to `path` as JSON."""
        write_text(path, to_json({"d2agri_format": CALIBRATION_FORMAT_VERSION, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> CameraCalibration:
        """Read a file that `save` wrote. Raises `InputError` for any other file."""
        fields = read_json(path)
        invalid_file_message = f"{path}: not a file from d2agri calibrate."
        try:
            upgrade_calibration(path, fields)
            calibration = cls(**fields)
            calibration.to_mm(np.zeros((1, 2)))  # fails if a matrix has the wrong shape or type
            if calibration.camera and not calibration.camera[2] > 0:
                raise InputError(invalid_file_message)
        except (LookupError, TypeError, AttributeError, cv2.error) as error:
            raise InputError(invalid_file_message) from error
        return calibration


class _BoardView(NamedTuple):
    """The chessboard corners that were detected in one image."""

    board_points: np.ndarray  # (K, 3) in mm, with z = 0
    image_points: np.ndarray  # (K, 2) in OpenCV's pixel coordinates


def _undistort_points(points: np.ndarray, camera_matrix: np.ndarray, distortion: np.ndarray) -> np.ndarray:
    """Remove lens distortion from (K, 2) `points`. The result is in pixels too."""
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-6)
    opencv_points = points.reshape(-1, 1, 2).astype(float)
    undistorted = cv2.undistortPoints(opencv_points, camera_matrix, distortion, P=camera_matrix, criteria=criteria)
    return undistorted.reshape(-1, 2)


def _detect_board(board: Any, image_name: str, image: np.ndarray) -> _BoardView:
    image_points, corner_ids, _, _ = cv2.aruco.CharucoDetector(board).detectBoard(image)
    corner_count = 0 if corner_ids is None else len(corner_ids)
    if corner_count < MIN_CORNER_COUNT:
        raise InputError(
            f"{image_name}: {corner_count} board corners were detected, but at least {MIN_CORNER_COUNT} are required. "
            "The whole board must be visible, flat, in focus and free of glare."
        )
    board_points = board.getChessboardCorners().reshape(-1, 3)[corner_ids.ravel()]
    return _BoardView(board_points, image_points.reshape(-1, 2))


def _fit_lens_model(views: list[_BoardView], height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, 3) camera matrix and the radial distortion coefficients, in OpenCV's layout."""
    flags = cv2.CALIB_USE_INTRINSIC_GUESS | cv2.CALIB_FIX_ASPECT_RATIO | cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K3
    if len(views) < MIN_IMAGES_FOR_PRINCIPAL_POINT:
        flags |= cv2.CALIB_FIX_PRINCIPAL_POINT | cv2.CALIB_FIX_K2
    initial_focal_px = max(height, width)
    initial_camera_matrix = np.array(
        [[initial_focal_px, 0, (width - 1) / 2], [0, initial_focal_px, (height - 1) / 2], [0, 0, 1]]
    )
    _, camera_matrix, distortion, _, _ = cv2.calibrateCamera(
        [view.board_points for view in views],
        [view.image_points for view in views],
        (width, height),
        initial_camera_matrix,
        np.zeros(5),
        flags=flags,
    )
    return camera_matrix, distortion


def _is_board_tilted(undistorted_view: _BoardView, principal_point: tuple[float, float]) -> bool:
    """Return whether the board is tilted enough in this view to determine the focal length."""
    plane_to_image, _ = cv2.findHomography(undistorted_view.board_points[:, :2], undistorted_view.image_points)
    return estimate_focal_length(plane_to_image, principal_point) is not None


def _compute_focal_length_from_distance(
    image_to_plane: np.ndarray, principal_point: tuple[float, float], distance_mm: float
) -> float:
    """Return the focal length in pixels, given the distance from the lens to the plane along the optical axis."""
    plane_points = apply_homography(np.add(principal_point, [(0, 0), (1, 0), (0, 1)]), image_to_plane)
    jacobian = plane_points[1:] - plane_points[0]
    # The smaller singular value is the scale along the tilt axis, which is not foreshortened.
    mm_per_px = np.linalg.svd(jacobian, compute_uv=False).min()
    return distance_mm / mm_per_px


def calibrate_camera(
    images: Mapping[str, np.ndarray],
    square_mm: float = SQUARE_MM,
    distance_mm: float | None = None,
    focal_px: float | None = None,
) -> CameraCalibration:
    """Calibrate a fixed camera from images of the board.

    The camera's position is derived from the first of these that is available: `distance_mm`, a tilt of the board in
    any image, and `focal_px`.

    Args:
        images: uint8 BGR images of one size, by name. The first shows the board on the plane of the objects. Further
            images, with the board at other angles, improve the lens model.
        square_mm: the measured side length of a printed square.
        distance_mm: the distance from the lens to the board in the first image.
        focal_px: the focal length from the image's metadata.

    Returns:
        The calibration for images of this size.

    Raises:
        InputError: if the images differ in size, or if the board is not detected or is not planar.
    """
    validate_length("--square-mm", square_mm)
    if distance_mm is not None:
        validate_length("--distance-mm", distance_mm)

    board = _build_board(square_mm)
    height, width = next(iter(images.values())).shape[:2]
    views = []
    for name, image in images.items():
        if image.shape[:2] != (height, width):
            raise InputError(
                f"{name} is {image.shape[1]} x {image.shape[0]} px, but the first image is {width} x {height} px. "
                "Capture all images with the same camera and settings."
            )
        views.append(_detect_board(board, name, image))

    camera_matrix, distortion = _fit_lens_model(views, height, width)
    undistorted_views = [
        view._replace(image_points=_undistort_points(view.image_points, camera_matrix, distortion)) for view in views
    ]

    plane_points = undistorted_views[0].board_points[:, :2].astype(float)
    image_points = undistorted_views[0].image_points
    image_to_plane, _ = cv2.findHomography(image_points, plane_points)
    plane_to_image = np.linalg.inv(image_to_plane)
    residuals = apply_homography(plane_points, plane_to_image) - image_points
    error_px = float(np.sqrt((residuals**2).sum(axis=1).mean()))
    max_error_px = MAX_REPROJECTION_ERROR_PX * max(max(height, width) / REFERENCE_IMAGE_SIZE, 1)
    if not error_px <= max_error_px:
        raise InputError(
            f"The reprojection error of the board's corners is {error_px:.1f} px, above the limit of "
            f"{max_error_px:.1f} px. Mount the board on a flat surface."
        )

    principal_point = (camera_matrix[0, 2], camera_matrix[1, 2])
    if distance_mm:
        focal_px = _compute_focal_length_from_distance(image_to_plane, principal_point, distance_mm)
    elif any(_is_board_tilted(view, principal_point) for view in undistorted_views):
        focal_px = camera_matrix[0, 0]
    camera_mm = None
    if focal_px:
        camera_mm = list(compute_camera_position(plane_to_image, CameraIntrinsics(focal_px, principal_point)))

    return CameraCalibration(
        height=height,
        width=width,
        camera_matrix=camera_matrix.tolist(),
        distortion=distortion.ravel().tolist(),
        homography=image_to_plane.tolist(),
        error_px=error_px,
        camera_mm=camera_mm,
    )
