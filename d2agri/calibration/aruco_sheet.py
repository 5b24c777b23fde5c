"""A printed sheet with ArUco markers and gray patches around a field on which the objects lie.

It calibrates each image's perspective, scale, white balance and exposure. The sheet must be printed at 100%, which
cannot be checked, and must lie flat, which is checked on the corners of its markers.

Shape legend:
    H, W: image height and width.
    M: number of markers.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np

from d2agri.calibration.camera import CameraIntrinsics, compute_camera_position, estimate_focal_length
from d2agri.calibration.reference_object import NoScaleError
from d2agri.calibration.scale import (
    CalibrationContext,
    CameraPosition,
    ImageCalibration,
    Projection,
    Scale,
    UnavailableScale,
)
from d2agri.data.resize import scale_image_size
from d2agri.io.color_management import apply_channel_gains
from d2agri.io.color_profiles import srgb_to_linear
from d2agri.io.images import ImageWithMetadata, resize_image
from d2agri.issues import Issue, IssueCode
from d2agri.structures.polygons import apply_homography, box_to_corners

# Layout. From the edge of the page inwards: an unprintable margin, the band of markers and patches, a gap, the field.
PAPER_SIZES_MM = {"a4": (210.0, 297.0), "letter": (215.9, 279.4)}
MARGIN_MM = 9.0
MARKER_SIZE_MM = 18.0
PATCH_SIZE_MM = 12.0
FIELD_GAP_MM = 5.0
FIELD_BORDER_MM = 0.3
CAPTION_BASELINE_MM = 7.5
MARKERS_PER_ROW = 4
MARKERS_PER_COLUMN = 5
MARKER_IDS_PER_LAYOUT = 16
PX_PER_MM = 10
# Printed sRGB levels.
PATCH_GRAY_LEVELS = (200, 120)
DARK_FIELD_LEVEL = 20
CAPTION_GRAY_LEVEL = 90

# Detection.
MAX_DETECTION_SIZE = 1600  # larger images are downscaled to this long side
MIN_MARKER_COUNT = 5
MAX_PLANARITY_ERROR_MM = 0.5  # RMS residual of the marker corners
FIELD_INSET_MM = 1.0  # excludes the printed border from the field
# A patch is usable if the mean of every channel lies strictly between these levels.
MIN_PATCH_LEVEL = 5
MAX_PATCH_LEVEL = 250
MIN_PATCH_COUNT = 3
TOO_FEW_MARKERS_MESSAGE = "too few of the sheet's markers show"


class SheetLayout(NamedTuple):
    """One variant of the sheet. All coordinates are millimetres from the top left corner of the page.

    Attributes:
        paper: a key of `PAPER_SIZES_MM`.
        dark: whether the field is dark, and not white.
    """

    paper: str
    dark: bool

    @property
    def field_box(self) -> np.ndarray:
        """The field as x1, y1, x2, y2."""
        inset = MARGIN_MM + MARKER_SIZE_MM + FIELD_GAP_MM
        page_width, page_height = PAPER_SIZES_MM[self.paper]
        return np.array([inset, inset, page_width - inset, page_height - inset])

    def _compute_marker_centers(self) -> np.ndarray:
        """Return the (M, 2) marker centers, clockwise from the top left."""
        inset = MARGIN_MM + MARKER_SIZE_MM / 2
        page_width, page_height = PAPER_SIZES_MM[self.paper]
        corners = box_to_corners((inset, inset, page_width - inset, page_height - inset))
        next_corners = np.roll(corners, -1, axis=0)
        marker_counts = (MARKERS_PER_ROW, MARKERS_PER_COLUMN, MARKERS_PER_ROW, MARKERS_PER_COLUMN)
        # The last marker of an edge is the first of the next edge.
        centers_per_edge = [
            np.linspace(start, end, marker_count - 1, endpoint=False)
            for start, end, marker_count in zip(corners, next_corners, marker_counts, strict=True)
        ]
        return np.concatenate(centers_per_edge)

    def compute_marker_corners(self) -> dict[int, np.ndarray]:
        """Return the (4, 2) corners of each marker by its id. Each layout has a distinct range of ids."""
        first_id = SHEET_LAYOUTS.index(self) * MARKER_IDS_PER_LAYOUT
        corner_offsets = box_to_corners((-1, -1, 1, 1)) * MARKER_SIZE_MM / 2
        centers = self._compute_marker_centers().round(1)  # aligned with the pixels of `draw_sheet`
        return {first_id + index: center + corner_offsets for index, center in enumerate(centers)}

    def compute_patches(self) -> list[tuple[np.ndarray, int]]:
        """Return the (2,) center and the printed gray level of each patch. One lies between each pair of markers."""
        marker_centers = self._compute_marker_centers()
        patch_centers = (marker_centers + np.roll(marker_centers, -1, axis=0)) / 2
        return [(center, PATCH_GRAY_LEVELS[index % 2]) for index, center in enumerate(patch_centers)]


# The order determines the marker ids of sheets that are already printed.
SHEET_LAYOUTS = [SheetLayout(paper, dark) for paper, dark in product(PAPER_SIZES_MM, (False, True))]


@cache
def _get_marker_dictionary() -> Any:
    return cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_5X5_100)


def draw_sheet(layout: SheetLayout) -> np.ndarray:
    """Return the printable page as a uint8 grayscale image at `PX_PER_MM`."""
    page_width, page_height = PAPER_SIZES_MM[layout.paper]
    page = np.full((round(page_height * PX_PER_MM), round(page_width * PX_PER_MM)), 255, np.uint8)

    def fill_box(box_mm: Any, value: int | np.ndarray) -> None:
        left, top, right, bottom = np.multiply(box_mm, PX_PER_MM).round().astype(int)
        page[top:bottom, left:right] = value

    for marker_id, corners in layout.compute_marker_corners().items():
        marker_image = _get_marker_dictionary().generateImageMarker(marker_id, round(MARKER_SIZE_MM * PX_PER_MM))
        fill_box([*corners[0], *corners[2]], marker_image)
    for center, gray_level in layout.compute_patches():
        fill_box([*(center - PATCH_SIZE_MM / 2), *(center + PATCH_SIZE_MM / 2)], gray_level)
    fill_box(layout.field_box + np.array([-1, -1, 1, 1]) * FIELD_BORDER_MM, PATCH_GRAY_LEVELS[0])
    fill_box(layout.field_box, DARK_FIELD_LEVEL if layout.dark else 255)

    marker_row_mm = page_width - 2 * MARGIN_MM
    caption = f"d2agri sheet, {layout.paper.title()}. Print at 100%: the top row of markers spans {marker_row_mm:g} mm."
    caption_origin = (round(layout.field_box[0] * PX_PER_MM), round(CAPTION_BASELINE_MM * PX_PER_MM))
    cv2.putText(page, caption, caption_origin, (CAPTION_GRAY_LEVEL,), cv2.FontFace("sans"), 26)
    return page


def _detect_markers(image: np.ndarray) -> tuple[SheetLayout, np.ndarray, np.ndarray]:
    """Detect the markers of one sheet.

    Args:
        image: (H, W, 3) uint8 BGR.

    Returns:
        The layout with the most detected markers, their (4 * M, 2) corners in mm, and the same corners in pixels.

    Raises:
        NoScaleError: if too few markers are detected, or if one is detected twice.
    """
    height, width = image.shape[:2]
    scale_factor = min(MAX_DETECTION_SIZE / max(height, width), 1)
    resized_height, resized_width = scale_image_size(height, width, scale_factor)
    gray_image = resize_image(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), resized_height, resized_width)

    parameters = cv2.aruco.DetectorParameters()
    parameters.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    detector = cv2.aruco.ArucoDetector(_get_marker_dictionary(), parameters)
    detected_corners, id_array, _ = detector.detectMarkers(gray_image)
    detected_ids = [] if id_array is None else id_array.ravel().tolist()

    layout = max(SHEET_LAYOUTS, key=lambda candidate: len(candidate.compute_marker_corners().keys() & detected_ids))
    printed_corners = layout.compute_marker_corners()
    indices = [index for index, marker_id in enumerate(detected_ids) if marker_id in printed_corners]
    marker_ids = [detected_ids[index] for index in indices]
    if len(marker_ids) < MIN_MARKER_COUNT:
        raise NoScaleError(TOO_FEW_MARKERS_MESSAGE)
    if len(set(marker_ids)) < len(marker_ids):
        raise NoScaleError("it shows more than one sheet")

    sheet_points = np.concatenate([printed_corners[marker_id] for marker_id in marker_ids])
    opencv_points = np.concatenate([detected_corners[index].reshape(4, 2) for index in indices])
    # OpenCV's integer coordinates lie on pixel centers.
    image_points = (opencv_points + 0.5) * np.array([width / resized_width, height / resized_height])
    return layout, sheet_points, image_points


def _locate_sheet(image: np.ndarray) -> tuple[SheetLayout, np.ndarray]:
    """Return the layout of the sheet in `image`, and the (3, 3) homography from its millimetres to pixels.

    Raises:
        NoScaleError: if the markers do not determine a homography, or do not fit one.
    """
    layout, sheet_points, image_points = _detect_markers(image)
    sheet_to_image, _ = cv2.findHomography(sheet_points, image_points)
    are_markers_collinear = np.ptp(sheet_points, axis=0).min() < 2 * MARKER_SIZE_MM
    if sheet_to_image is None or are_markers_collinear:
        raise NoScaleError(TOO_FEW_MARKERS_MESSAGE)

    residuals = apply_homography(image_points, np.linalg.inv(sheet_to_image)) - sheet_points
    error_mm = np.sqrt((residuals**2).sum(axis=1).mean())
    if error_mm > MAX_PLANARITY_ERROR_MM:
        raise NoScaleError(f"the sheet's markers are {error_mm:.1f} mm out of place, so it is not flat")
    return layout, sheet_to_image


def _estimate_channel_gains(image: np.ndarray, layout: SheetLayout, sheet_to_image: np.ndarray) -> np.ndarray | None:
    """Return the (3,) linear BGR gains that restore the patches' printed gray; None if too few patches are usable."""
    height, width = image.shape[:2]
    # Sample a 9 x 9 grid over the central two thirds of each patch.
    sample_offsets = np.array(list(product(np.linspace(-PATCH_SIZE_MM / 3, PATCH_SIZE_MM / 3, 9), repeat=2)))
    patch_gains = []
    for center, gray_level in layout.compute_patches():
        columns, rows = apply_homography(center + sample_offsets, sheet_to_image).astype(int).T
        if min(columns.min(), rows.min()) < 0 or columns.max() >= width or rows.max() >= height:
            continue
        mean_color = image[rows, columns].mean(axis=0)
        if mean_color.min() > MIN_PATCH_LEVEL and mean_color.max() < MAX_PATCH_LEVEL:
            patch_gains.append(srgb_to_linear(gray_level) / srgb_to_linear(mean_color))
    if len(patch_gains) < MIN_PATCH_COUNT:
        return None
    return np.median(patch_gains, axis=0)


@dataclass(frozen=True, eq=False)
class HomographyScale(Scale):
    """The scale of one image in which the sheet was located.

    Attributes:
        image_to_sheet: (3, 3) homography from pixels to millimetres.
        camera_position: None if the focal length is unknown.
    """

    image_to_sheet: np.ndarray
    camera_position: CameraPosition | None

    @property
    def camera(self) -> CameraPosition | None:
        return self.camera_position

    def get_projection(self, context: CalibrationContext) -> Projection:
        return lambda points: apply_homography(points, self.image_to_sheet)


class SheetScale(Scale):
    """The scale from the printed sheet in each image. `calibrate_image` returns the scale to measure with."""

    def calibrate_image(self, image: ImageWithMetadata) -> tuple[ImageWithMetadata, ImageCalibration]:
        try:
            layout, sheet_to_image = _locate_sheet(image.pixels)
        except NoScaleError as error:
            return image, ImageCalibration(UnavailableScale(str(error)), None, (Issue(IssueCode.SHEET_NOT_LOCATED),))

        issues = []
        height, width = image.pixels.shape[:2]
        inset_field_box = layout.field_box + np.array([1, 1, -1, -1]) * FIELD_INSET_MM
        field = apply_homography(box_to_corners(inset_field_box), sheet_to_image)
        if (field < 0).any() or (field > (width, height)).any():
            issues.append(Issue(IssueCode.SHEET_PARTLY_VISIBLE))

        gains = _estimate_channel_gains(image.pixels, layout, sheet_to_image)
        if gains is None:
            issues.append(Issue(IssueCode.SHEET_PATCHES_CLIPPED))
        else:
            image = image._replace(pixels=apply_channel_gains(image.pixels, gains))

        principal_point = (width / 2, height / 2)
        focal_px = estimate_focal_length(sheet_to_image, principal_point) or image.focal_px
        camera_position = None
        if focal_px:
            camera_position = compute_camera_position(sheet_to_image, CameraIntrinsics(focal_px, principal_point))

        scale = HomographyScale(np.linalg.inv(sheet_to_image), camera_position)
        return image, ImageCalibration(scale, field, tuple(issues))

    def get_projection(self, context: CalibrationContext) -> Projection:
        raise NoScaleError("the sheet has not been looked for")

    def to_dict(self) -> dict[str, Any]:
        return {"source": "sheet"}


def mask_outside_field(image: np.ndarray, field: np.ndarray | None) -> np.ndarray:
    """Fill everything outside the field with its median color, so that the network sees no marker, hand or table.

    Args:
        image: (H, W, 3) uint8; not modified.
        field: (4, 2) corners in pixels, or None to return `image` itself.

    Returns:
        (H, W, 3) uint8.
    """
    if field is None:
        return image
    height, width = image.shape[:2]
    field_mask = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), field.round().astype(np.int32), (1,))

    stride = max(max(height, width) // 200, 1)  # about 200 samples along the long side
    field_colors = image[::stride, ::stride][field_mask[::stride, ::stride] > 0]
    fill_color = np.median(field_colors, axis=0).astype(np.uint8) if len(field_colors) else image[0, 0]
    # Broadcasting a whole row is faster than broadcasting one pixel.
    fill_row = np.tile(fill_color, (width, 1))
    return cv2.copyTo(image, field_mask, np.broadcast_to(fill_row, image.shape).copy())
