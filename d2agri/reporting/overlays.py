"""Draws contours and captions on images and video frames.

Shape legend:
    H, W: height and width of an image. Images are uint8 BGR.
    K: number of vertices of a polygon, each (x, y) in pixels.
"""

import math
import zlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import NamedTuple

import cv2
import numpy as np

from d2agri.data.records import LabeledImage
from d2agri.data.resize import scale_image_size
from d2agri.io.images import read_image, resize_image
from d2agri.jobs.base import Job
from d2agri.measurement.geometry import fit_contour
from d2agri.results import ImageResult
from d2agri.structures import Detections
from d2agri.structures.polygons import box_to_corners

type Color = tuple[int, int, int]  # BGR

PALETTE: list[Color] = [
    (80, 220, 60),
    (40, 170, 255),
    (255, 190, 40),
    (220, 90, 255),
    (60, 240, 250),
    (90, 90, 255),
    (210, 230, 90),
    (255, 130, 150),
    (170, 200, 255),
    (150, 255, 190),
]
WHITE = (255, 255, 255)
GRAY = (170, 170, 170)
FILL_OPACITY = 0.15
SUBPIXEL_BITS = 4
# More captions would hide the image, so none is drawn.
MAX_CAPTION_COUNT = 40

# Sizes in pixels.
MAX_IMAGE_OVERLAY_SIZE = 3000
MAX_VIDEO_OVERLAY_SIZE = 1280
MIN_FONT_SIZE = 11
CAPTION_PADDING = 4
TILE_GAP = 4
TILE_HEADER_HEIGHT = 20
TILE_FOOTER_HEIGHT = 2
TILE_FONT_SIZE = 13

MAX_TILE_CAPTION_LENGTH = 44
MIN_CONTACT_SHEET_COLUMNS = 6
CONTACT_SHEET_GRAY_LEVEL = 30


class OverlayShape(NamedTuple):
    """A closed polygon to draw.

    Attributes:
        polygon: (K, 2), in the coordinates of the original image.
        caption: drawn at the top left corner of the polygon's bounding box.
        filled: whether the interior is tinted.
    """

    polygon: np.ndarray
    color: Color
    caption: str = ""
    filled: bool = True


def get_category_color(name: str, categories: Sequence[str]) -> Color:
    """Return the palette color of `name`: by its index in `categories`, or else by a stable hash."""
    index = categories.index(name) if name in categories else zlib.crc32(name.encode())
    return PALETTE[index % len(PALETTE)]


def _build_component_shapes(polygons: Sequence[np.ndarray], color: Color, caption: str) -> list[OverlayShape]:
    """Return a shape for each connected component of one object. Only the first has the caption."""
    return [OverlayShape(polygon, color, caption if index == 0 else "") for index, polygon in enumerate(polygons)]


def build_detection_shapes(detections: Detections) -> list[OverlayShape]:
    """Return a shape for each connected component of each mask, or for the box of a detection without a mask."""
    shapes = []
    for name, box, mask in zip(detections.names, detections.boxes, detections.masks, strict=True):
        if mask is None or not mask.area:
            polygons: Sequence[np.ndarray] = [box_to_corners(box)]
        elif mask.polygons:
            polygons = mask.polygons
        else:
            polygons = [fit_contour(component) for component in mask.split_components()]
        shapes += _build_component_shapes(polygons, get_category_color(name, detections.class_names), name)
    return shapes


@cache
def _load_font(is_ascii: bool) -> cv2.FontFace:
    if not is_ascii:
        # OpenCV's built-in font has no Chinese glyphs, and falls back to the font that is registered as "uni".
        font_path = resources.files("d2agri.reporting") / "fonts/wqy-microhei.ttc.gz"
        cv2.FontFace.setBuiltinFont("uni", str(font_path))
    return cv2.FontFace("sans")


def draw_caption(image: np.ndarray, text: str, x: float, y: float, font_size: int, color: Color = WHITE) -> None:
    """Draw one line of text on a darkened background, in place.

    Args:
        image: (H, W, 3).
        text: surrogates, as in undecodable file names, are drawn as "?".
        x, y: the bottom left corner, which is moved if the caption would cross the top, left or right edge.
        font_size: in pixels.
        color: the color of the text.
    """
    font = _load_font(text.isascii())
    text = text.encode(errors="replace").decode()
    text_width = cv2.getTextSize((0, 0), text, (0, 0), font, font_size)[2]
    box_width = text_width + CAPTION_PADDING
    box_height = font_size + CAPTION_PADDING

    max_left = image.shape[1] - box_width
    left = max(min(int(x), max_left), 0)
    bottom = max(int(y), box_height)
    image[bottom - box_height : bottom, left : left + box_width] //= 4
    cv2.putText(image, text, (left + CAPTION_PADDING // 2, bottom - CAPTION_PADDING), color, font, font_size)


def _to_fixed_point(polygon: np.ndarray) -> np.ndarray:
    """Convert (K, 2) vertices to OpenCV's drawing coordinates, whose origin is the center of the first pixel."""
    return ((polygon - 0.5) * 2**SUBPIXEL_BITS).round().astype(np.int32)


def draw_overlay(
    image: np.ndarray, shapes: Sequence[OverlayShape], max_size: int, original_size: tuple[int, int] | None = None
) -> np.ndarray:
    """Draw shapes on a copy of an image.

    Args:
        image: (H, W, 3).
        shapes: drawn in this order.
        max_size: the copy is downscaled so that its longer side is at most this many pixels.
        original_size: the (height, width) that `shapes` refer to, if `image` was decoded at a lower resolution.

    Returns:
        The overlay, of shape (H', W', 3).
    """
    height, width = original_size or image.shape[:2]
    scale_factor = min(max_size / max(height, width), 1)
    resized_image = resize_image(image, *scale_image_size(height, width, scale_factor))
    shapes = [shape for shape in shapes if len(shape.polygon)]
    polygons = [_to_fixed_point(shape.polygon * scale_factor) for shape in shapes]

    filled_image = resized_image.copy()
    for shape, polygon in zip(shapes, polygons, strict=True):
        if shape.filled:
            cv2.fillPoly(filled_image, [polygon], shape.color, shift=SUBPIXEL_BITS)
    overlay = cv2.addWeighted(resized_image, 1 - FILL_OPACITY, filled_image, FILL_OPACITY, 0)

    # Lines and text grow with the overlay, so that they stay legible when it is fitted to a screen.
    line_thickness = 1 + max(overlay.shape) // 1300
    font_size = max(max(overlay.shape) // 85, MIN_FONT_SIZE)
    for shape, polygon in zip(shapes, polygons, strict=True):
        cv2.polylines(overlay, [polygon], True, shape.color, line_thickness, cv2.LINE_AA, SUBPIXEL_BITS)

    captioned_shapes = [shape for shape in shapes if shape.caption]
    if len(captioned_shapes) <= MAX_CAPTION_COUNT:
        for shape in captioned_shapes:
            x, y = shape.polygon.min(axis=0) * scale_factor
            draw_caption(overlay, shape.caption, x, y, font_size, shape.color)
    return overlay


def _build_instance_shapes(result: ImageResult, job: Job) -> list[OverlayShape]:
    """Instances that have no row are gray."""
    content = result.content
    assert content is not None
    categories = job.categories or job.class_names
    shapes = []
    for measured_instance in content.uncounted_instances:
        shapes += _build_component_shapes(measured_instance.contour_set.contours, GRAY, measured_instance.name)
    for measured_instance, instance in zip(content.counted_instances, result.instances, strict=True):
        caption = job.format_caption(instance)
        if instance.number is not None:
            caption = f"{instance.number}: {caption}"
        color = get_category_color(job.get_category(instance), categories)
        shapes += _build_component_shapes(measured_instance.contour_set.contours, color, caption)
    return shapes


def _build_line_shapes(lines: Sequence[np.ndarray]) -> list[OverlayShape]:
    return [OverlayShape(line, WHITE, filled=False) for line in lines]


def draw_result(result: ImageResult, job: Job) -> np.ndarray:
    """Draw the overlay of a still image.

    Args:
        result: with its `content`.
        job: provides the captions and the categories, which determine the colors.

    Returns:
        (H, W, 3), with a longer side of at most `MAX_IMAGE_OVERLAY_SIZE`.
    """
    assert result.content is not None
    shapes = _build_line_shapes(result.content.guide_lines) + _build_instance_shapes(result, job)
    return draw_overlay(result.content.pixels, shapes, MAX_IMAGE_OVERLAY_SIZE)


def draw_video_frame(
    frame: np.ndarray, result: ImageResult, job: Job, displacement: np.ndarray, object_count: int
) -> np.ndarray:
    """Draw one frame of an overlay video.

    Args:
        frame: (H, W, 3).
        result: of this frame or, if the network skipped it, of an earlier one.
        job: provides the captions, the categories and the decision line.
        displacement: (2,) in pixels, of the belt since the frame of `result`.
        object_count: the objects counted so far.

    Returns:
        (H', W', 3), with a longer side of at most `MAX_VIDEO_OVERLAY_SIZE`.
    """
    assert result.content is not None
    height, width = frame.shape[:2]
    lines = list(result.content.guide_lines)
    decision_line = job.settings.decide_at
    if decision_line.x_px is not None:
        lines.append(np.array([(decision_line.x_px, 0), (decision_line.x_px, height)]))
    if decision_line.y_px is not None:
        lines.append(np.array([(0, decision_line.y_px), (width, decision_line.y_px)]))

    shapes = _build_line_shapes(lines)
    shapes += [shape._replace(polygon=shape.polygon + displacement) for shape in _build_instance_shapes(result, job)]
    overlay = draw_overlay(frame, shapes, MAX_VIDEO_OVERLAY_SIZE)
    draw_caption(overlay, f"{object_count} counted", x=0, y=0, font_size=max(overlay.shape) // 40)
    return overlay


def draw_contact_sheet(samples: Sequence[LabeledImage], tile_size: int = 320) -> np.ndarray:
    """Draw images with their labels and names in a grid.

    Args:
        samples: at least one image.
        tile_size: the maximum height and width of each image, in pixels.

    Returns:
        The grid, of shape (H, W, 3).
    """
    column_count = max(MIN_CONTACT_SHEET_COLUMNS, round(math.sqrt(len(samples))))
    column_count = min(column_count, len(samples))
    row_count = math.ceil(len(samples) / column_count)
    cell_height = TILE_HEADER_HEIGHT + tile_size + TILE_FOOTER_HEIGHT
    cell_width = tile_size + TILE_GAP
    sheet = np.full((row_count * cell_height, column_count * cell_width, 3), CONTACT_SHEET_GRAY_LEVEL, np.uint8)

    for index, sample in enumerate(samples):
        image = read_image(sample.image_source, tile_size)
        original_size = (sample.labels.height, sample.labels.width)
        tile = draw_overlay(image, build_detection_shapes(sample.labels), tile_size, original_size)
        tile_height, tile_width = tile.shape[:2]

        row, column = divmod(index, column_count)
        top = row * cell_height + TILE_HEADER_HEIGHT
        left = column * cell_width
        sheet[top : top + tile_height, left : left + tile_width] = tile
        draw_caption(sheet, sample.name[-MAX_TILE_CAPTION_LENGTH:], left, top - 1, TILE_FONT_SIZE)
    return sheet
