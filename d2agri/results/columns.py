"""The column names of objects.csv."""

from collections.abc import Sequence
from functools import cache
from typing import Any

# One line of an output table, by column name. None is an empty cell.
type Row = dict[str, Any]

SIZE_FIELDS = ("length", "width", "area", "perimeter", "major_axis", "minor_axis")
# These accompany the sizes in millimeters, which an image without a scale lacks.
PIXEL_SIZE_COLUMNS = ("length_px", "width_px", "area_px2")
CENTER_COLUMNS = ("x_px", "y_px")
BOX_COLUMNS = ("x1_px", "y1_px", "x2_px", "y2_px")
COLOR_COLUMNS = ("lab_l", "lab_a", "lab_b")
TRACK_COLUMNS = ("first_frame", "last_frame", "views", "decided_time", "decided_frame", "decided_x_px", "decided_y_px")


def get_size_column(size_field: str, unit: str) -> str:
    """Return the column of one of `SIZE_FIELDS` in `unit` ("mm" or "px"), such as `length_mm` or `area_px2`."""
    exponent = "2" if size_field == "area" else ""
    return f"{size_field}_{unit}{exponent}"


@cache
def get_size_columns(unit: str) -> tuple[str, ...]:
    """Return the columns of all `SIZE_FIELDS` in `unit`."""
    return tuple(get_size_column(size_field, unit) for size_field in SIZE_FIELDS)


def get_object_columns(unit: str, job_columns: Sequence[str], has_video: bool, has_regions: bool) -> list[str]:
    """Return the columns of objects.csv, in order.

    Args:
        unit: the unit of the sizes, "mm" or "px".
        job_columns: the job's columns, which follow the length, width and area.
        has_video: whether any input is a video, which adds `TRACK_COLUMNS`.
        has_regions: whether the job names regions, which adds `region`.
    """
    size_columns = get_size_columns(unit)
    columns = ["photo", "object", "class", "score", *size_columns[:3], *job_columns, *size_columns[3:], "angle_deg"]
    if unit != "px":
        columns += PIXEL_SIZE_COLUMNS
    columns += [*CENTER_COLUMNS, *BOX_COLUMNS, *COLOR_COLUMNS, "cut_by_edge", "flags"]
    if has_video:
        columns += TRACK_COLUMNS
    if has_regions:
        columns.append("region")
    columns.append("sample")
    return columns
