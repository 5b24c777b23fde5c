"""Distractors on procedural backgrounds: things that a model must not detect.

Every `draw_*` function has the signature `ClutterFunction`, and takes:
    canvas: (S, S, 3) uint8 BGR, which is modified in place.
    rng: the random number generator.
    object_size: the typical size of the scene's instances, in pixels.
    color: a BGR color that contrasts with the background.
"""

# The stubs of OpenCV and of `Generator.choice` reject the NumPy values that these functions accept and return.
# mypy: disable-error-code="arg-type, call-overload, operator"

import string
from collections.abc import Callable

import cv2
import numpy as np

from d2agri.data.synthetic.lighting import generate_smooth_noise

Color = tuple[float, ...]  # BGR
ClutterFunction = Callable[[np.ndarray, np.random.Generator, float, Color], None]

# Printed elements stop growing with `object_size` at these sizes, in pixels.
MAX_PRINT_SIZE = 36
MAX_CHART_CELL_SIZE = 40
MIN_TEXT_HEIGHT_PX = 7
ALPHABETS = [string.ascii_uppercase, string.ascii_lowercase + " ", string.digits + ".,-"]


def sample_surface_color(rng: np.random.Generator) -> np.ndarray:
    """Sample a (3,) BGR color: near black, near white or gray, with a tint that is usually weak."""
    gray_levels = [rng.uniform(0, 45), rng.uniform(200, 255), rng.uniform(30, 220)]
    gray_level = rng.choice(gray_levels, p=[0.35, 0.25, 0.4])
    tint_std = rng.choice([0.03, 0.03, 0.15, 0.5, 0.9])
    return (gray_level * np.exp(rng.normal(0, tint_std, 3))).clip(0, 255)


def _sample_point(rng: np.random.Generator, canvas: np.ndarray) -> np.ndarray:
    return rng.integers(0, len(canvas), 2)


def _draw_sticker(canvas: np.ndarray, rng: np.random.Generator, top_left: np.ndarray, bottom_right: np.ndarray) -> None:
    """Draw a filled rectangle with rounded corners and a border."""
    corner_radius = int((bottom_right - top_left).min() * rng.uniform(0, 0.3)) + 1
    border_width = rng.integers(1, 5)
    if rng.random() < 0.6:
        fill_color = tuple(canvas.mean(axis=(0, 1)) * rng.uniform(0.4, 1.6) + 10)
    else:
        fill_color = tuple(sample_surface_color(rng))
    border_color = tuple(rng.uniform(0, 255, 3))

    (left, top), (right, bottom) = top_left, bottom_right
    polygons = [np.array([(left, top), (right, top), (right, bottom), (left, bottom)])]
    # Thick lines have round joins.
    cv2.polylines(canvas, polygons, True, border_color, 2 * (corner_radius + border_width), cv2.LINE_AA)
    cv2.polylines(canvas, polygons, True, fill_color, 2 * corner_radius, cv2.LINE_AA)
    cv2.fillPoly(canvas, polygons, fill_color)


def draw_text(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw lines of text of random weight and width, on a sticker with probability 0.5."""
    canvas_size = len(canvas)
    origin = _sample_point(rng, canvas) - (int(object_size), 0)
    text_height = max(round(min(object_size, MAX_PRINT_SIZE) * rng.uniform(0.3, 1.6)), MIN_TEXT_HEIGHT_PX)
    line_count = rng.integers(1, 5)
    if rng.random() < 0.5:
        bottom_right = origin + text_height * np.array([rng.integers(3, 8), line_count])
        _draw_sticker(canvas, rng, origin - (0, 2 * text_height), bottom_right)

    # The text is rendered into a wider layer, which is then stretched horizontally.
    text_layer = np.zeros((canvas_size, 2 * canvas_size), np.uint8)
    stretch = rng.uniform(0.6, 1.4)
    for line_index in range(line_count):
        alphabet = rng.choice(ALPHABETS)
        text = "".join(rng.choice(list(alphabet), rng.integers(2, 11)))
        font = cv2.FontFace(rng.choice(["sans", "italic"]))
        font_weight = int(rng.integers(300, 1000))
        font_size = round(text_height * rng.uniform(0.6, 1.1))
        line_origin = (round(origin[0] / stretch), origin[1] + round(1.2 * line_index * text_height))
        cv2.putText(text_layer, text, line_origin, (255,), font, font_size, font_weight)
    alpha = cv2.resize(text_layer, None, fx=stretch, fy=1)[:, :canvas_size, None] / np.float32(255)
    canvas[:] = canvas + alpha * (np.array(color, np.float32) - canvas)


def draw_badge(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw a filled rectangle or disc, with arcs in the background's color on it."""
    center = _sample_point(rng, canvas)
    half_size = (min(object_size, MAX_PRINT_SIZE) * rng.uniform(0.4, 1.3, 2)).astype(int) + 4
    background_color = tuple(canvas[center[1], center[0]].tolist())
    if rng.random() < 0.7:
        cv2.rectangle(canvas, center - half_size, center + half_size, color, cv2.FILLED)
    else:
        cv2.circle(canvas, center, 2 * half_size.max(), color, cv2.FILLED, cv2.LINE_AA)

    thickness = 1 + half_size.min() // 8
    for size_fraction in np.linspace(0.25, 1, rng.integers(2, 5)):
        arc_center = center + rng.normal(0, half_size / 4).astype(int)
        start_angle, end_angle = np.sort(rng.uniform(-200, 400, 2))
        semi_axes = (size_fraction * half_size).astype(int)
        cv2.ellipse(canvas, arc_center, semi_axes, 0, start_angle, end_angle, background_color, thickness, cv2.LINE_AA)


def draw_logo(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw a cluster of ellipses, arcs and rectangles."""
    center = _sample_point(rng, canvas)
    for _ in range(rng.integers(1, 5)):
        half_size = (object_size * rng.uniform(0.3, 2.5, 2)).astype(int) + 3
        thickness = int(rng.uniform(0.05, 0.3) * half_size.min()) + 1
        center = center + rng.normal(0, object_size / 2, 2).astype(int)
        if rng.random() < 0.6:
            rotation = rng.uniform(0, 360)
            end_angle = rng.choice([360, rng.uniform(180, 330)])
            cv2.ellipse(canvas, center, half_size, rotation, 0, end_angle, color, thickness, cv2.LINE_AA)
        else:
            thickness = rng.choice([thickness, cv2.FILLED])
            cv2.rectangle(canvas, center - half_size, center + half_size, color, thickness, cv2.LINE_AA)


def draw_lines(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw straight lines, mostly thin, like scratches and table edges."""
    for _ in range(rng.integers(1, 5)):
        start, end = rng.integers(-len(canvas) // 2, 3 * len(canvas) // 2, (2, 2))
        thickness = 1 + int(object_size * rng.random() ** 4)
        cv2.line(canvas, start, end, color, thickness, cv2.LINE_AA)


def _draw_grid(canvas: np.ndarray, spacing: float, color: Color) -> None:
    for position in np.arange(0, len(canvas), spacing).astype(int):
        blended_row = (canvas[position] + np.array(color)) / 2
        blended_column = (canvas[:, position] + np.array(color)) / 2
        canvas[position] = blended_row
        canvas[:, position] = blended_column


def draw_ruler(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw a horizontal ruler, or with probability 0.3 the lines of graph paper."""
    top = rng.integers(len(canvas))
    tick_spacing = rng.uniform(0.15, 0.7) * object_size + 2
    if rng.random() < 0.3:
        _draw_grid(canvas, 3 * tick_spacing, color)
        return

    canvas[top : top + round(14 * tick_spacing)] = sample_surface_color(rng)
    for tick_index, x in enumerate(np.arange(0, len(canvas), tick_spacing).astype(int)):
        relative_length = 5 if tick_index % 5 == 0 else 3
        canvas[top : top + round(relative_length * tick_spacing), x] = color
        if tick_index % 10 == 0:
            origin = (x, top + round(9 * tick_spacing))
            cv2.putText(canvas, str(tick_index // 10), origin, color, cv2.FontFace("sans"), round(4 * tick_spacing))


def draw_dish(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw the rim of a dish."""
    radius = round(object_size * rng.uniform(3, 10))
    thickness = round(object_size * rng.uniform(0.1, 0.6))
    cv2.circle(canvas, _sample_point(rng, canvas), radius, color, thickness, cv2.LINE_AA)


def draw_color_chart(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw a grid of uniform patches of random colors, like a color chart or a checked cloth."""
    left, top = _sample_point(rng, canvas) // 2
    cell_size = round(min(object_size, MAX_CHART_CELL_SIZE) * rng.uniform(0.25, 1.3)) + 4
    column_count, row_count = rng.integers(3, 7, 2).tolist()
    gap = 1 + round(cell_size * rng.uniform(0, 0.2))

    frame_color = sample_surface_color(rng) * rng.random()
    canvas[top : top + row_count * cell_size + gap, left : left + column_count * cell_size + gap] = frame_color
    for row, column in np.ndindex(row_count, column_count):
        y = top + row * cell_size
        x = left + column * cell_size
        canvas[y + gap : y + cell_size, x + gap : x + cell_size] = rng.uniform(20, 255, 3)


def draw_dust(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw up to about 1,000 translucent specks."""
    subpixel_bits = 2  # centers and radii are in quarter pixels
    speck_count = int(np.exp(rng.uniform(2, 7)))
    max_radius = min(0.35 * object_size, 11)
    dust_layer = canvas.copy()
    for center in rng.integers(0, len(canvas) << subpixel_bits, (speck_count, 2)):
        radius = int(1 + max_radius * rng.random() ** 5)
        cv2.circle(dust_layer, center, radius, color, cv2.FILLED, cv2.LINE_AA, subpixel_bits)
    opacity = rng.uniform(0.3, 1)
    cv2.addWeighted(dust_layer, opacity, canvas, 1 - opacity, 0, canvas)


def draw_chaff(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw low-contrast fragments that are much smaller than an instance."""
    background_color = canvas.mean(axis=(0, 1))
    chaff_color = tuple(background_color + rng.uniform(0.2, 0.7) * (np.array(color) - background_color))
    for _ in range(rng.integers(2, 14)):
        start = _sample_point(rng, canvas)
        step_std = object_size * rng.uniform(0.03, 0.25)
        polyline = start + rng.normal(0, step_std, (3, 2)).cumsum(axis=0)
        thickness = 1 + int(0.16 * object_size * rng.random())
        cv2.polylines(canvas, [polyline.astype(np.int32)], False, chaff_color, thickness, cv2.LINE_AA)


def draw_border(canvas: np.ndarray, rng: np.random.Generator, object_size: float, color: Color) -> None:
    """Draw an irregular band along one image border, like the edge of a scanner bed or a tray."""
    rotated_view = np.rot90(canvas, rng.integers(4))
    mean_width = rng.uniform(0, 0.4) * object_size
    width_std = rng.uniform(0.05, 0.15) * object_size
    widths = mean_width + width_std * generate_smooth_noise(rng, (1, len(canvas)), 1, object_size)
    rotated_view[np.arange(len(canvas))[:, None] < widths] = np.array(color) * rng.uniform(0.3, 1)
