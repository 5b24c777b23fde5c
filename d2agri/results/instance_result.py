"""The measurements and grades of one counted object."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results.columns import (
    BOX_COLUMNS,
    CENTER_COLUMNS,
    COLOR_COLUMNS,
    PIXEL_SIZE_COLUMNS,
    Row,
    get_size_columns,
)

# A job's values for one instance, by their column in objects.csv.
type Grades = Mapping[str, Any]


class InstanceSize(NamedTuple):
    """Lengths in the result's unit, and the area in its square."""

    length: float
    width: float
    area: float
    perimeter: float
    major_axis: float
    minor_axis: float


class PixelSize(NamedTuple):
    length: float
    width: float
    area: float


class TrackSummary(NamedTuple):
    """When a tracked object was observed. It is decided at its last observation."""

    first_frame: int
    last_frame: int
    observation_count: int
    last_time: float | str  # seconds into a video file, or a camera's ISO 8601 time
    last_x: float
    last_y: float


@dataclass(frozen=True, kw_only=True)
class InstanceResult:
    """One row of objects.csv. Coordinates are pixels of the upright image.

    Attributes:
        number: counts from 1 within an image or video. None in a frame, for a track that is not yet confirmed.
        detection_index: its index in `ImageResult.detections`. None for an object merged from several frames.
        unit: the unit of `size`, "mm" or "px".
        size: None if the mask is empty or the image has no scale.
        pixel_size: None if the mask is empty.
        angle: of the major axis, in degrees from the x axis toward the y axis.
        center: the (x, y) centroid.
        box: (x1, y1, x2, y2).
        color: the mean CIELAB (L*, a*, b*). None if the mask is empty.
        region: the name of the job's region that contains it.
        correction: the kind of manual edit that produced it.
    """

    image_name: str
    number: int | None
    detection_index: int | None
    class_name: str
    score: float
    unit: str
    size: InstanceSize | None
    pixel_size: PixelSize | None
    angle: float | None
    center: tuple[float, float]
    box: tuple[float, ...]
    color: tuple[float, ...] | None
    quality_flags: frozenset[QualityFlag]
    grades: Grades = field(default_factory=dict)
    region: str | None = None
    sample: str | None = None
    track: TrackSummary | None = None
    correction: str | None = None

    @property
    def is_truncated(self) -> bool:
        return QualityFlag.CUT_BY_EDGE in self.quality_flags

    def with_grades(self, grades: Grades) -> Self:
        """Return a copy whose grades are updated with `grades`."""
        if not grades:
            return self
        return replace(self, grades={**self.grades, **grades})

    def get_value(self, column: str) -> Any:
        """Return the value of a grade, color or size column."""
        if column in self.grades:
            return self.grades[column]
        if column in COLOR_COLUMNS:
            return None if self.color is None else self.color[COLOR_COLUMNS.index(column)]
        size_index = get_size_columns(self.unit).index(column)
        return None if self.size is None else self.size[size_index]

    def to_row(self) -> Row:
        """Return its row of objects.csv."""
        row: Row = {"photo": self.image_name, "object": self.number, "class": self.class_name, "score": self.score}
        row |= _zip_columns(get_size_columns(self.unit), self.size)
        row["angle_deg"] = self.angle
        if self.unit != "px":
            row |= _zip_columns(PIXEL_SIZE_COLUMNS, self.pixel_size)
        row |= _zip_columns(CENTER_COLUMNS, self.center)
        row |= _zip_columns(BOX_COLUMNS, self.box)
        row |= _zip_columns(COLOR_COLUMNS, self.color)
        row["cut_by_edge"] = self.is_truncated
        row["flags"] = " ".join(sorted(self.quality_flags))
        if self.region is not None:
            row["region"] = self.region
        row.update(self.grades)
        if self.track is not None:
            row["first_frame"] = self.track.first_frame
            row["last_frame"] = self.track.last_frame
            row["views"] = self.track.observation_count
            row["decided_time"] = self.track.last_time
            row["decided_frame"] = self.track.last_frame
            row["decided_x_px"] = self.track.last_x
            row["decided_y_px"] = self.track.last_y
        if self.sample is not None:
            row["sample"] = self.sample
        return row


def _zip_columns(columns: Sequence[str], values: Sequence[float] | None) -> Row:
    if values is None:
        return dict.fromkeys(columns)
    return dict(zip(columns, values, strict=True))


def collect_untruncated_values(instances: Iterable[InstanceResult], column: str) -> np.ndarray:
    """Collect the values of a column for statistics, without empty cells and instances that the image's edge cuts.

    Returns:
        A float array of shape (N,).
    """
    values = (instance.get_value(column) for instance in instances if not instance.is_truncated)
    return np.array([value for value in values if value is not None], float)
