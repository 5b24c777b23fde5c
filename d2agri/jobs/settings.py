"""The settings that all jobs share. configs/jobs/shared.yaml documents them and holds their defaults."""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from d2agri.structures.polygons import box_to_corners, box_to_ellipse

SizeLimitColumn = Literal["length_mm", "width_mm", "area_mm2", "length_px", "width_px", "area_px2"]


class StrictModel(BaseModel):
    """Immutable, and rejects unknown keys and non-finite numbers. Its validator is built on first use."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)


class Region(StrictModel):
    """A box, circle or polygon, in pixels of the upright image."""

    box: tuple[float, float, float, float] | None = None
    circle: tuple[float, float, PositiveFloat] | None = None
    polygon: Annotated[list[tuple[float, float]], Field(min_length=3)] | None = None

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if sum(shape is not None for shape in (self.box, self.circle, self.polygon)) != 1:
            raise ValueError("a region must have exactly one of box, circle and polygon")
        if self.box and not (self.box[0] < self.box[2] and self.box[1] < self.box[3]):
            raise ValueError(f"box must be [left, top, right, bottom] with a positive size, got {list(self.box)}")
        return self

    def to_polygon(self) -> np.ndarray:
        """Return its (K, 2) vertices."""
        if self.circle:
            x, y, radius = self.circle
            return box_to_ellipse((x - radius, y - radius, x + radius, y + radius))
        if self.box:
            return box_to_corners(self.box)
        return np.array(self.polygon)


class SizeRange(StrictModel):
    min: NonNegativeFloat | None = None
    max: PositiveFloat | None = None

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"min must not exceed max, got {self.min:g} and {self.max:g}")
        return self


class DecisionLine(StrictModel):
    """The vertical or horizontal line in a video at which tracked objects are decided."""

    x_px: NonNegativeFloat | None = None
    y_px: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _validate_one_axis(self) -> Self:
        if self.x_px is not None and self.y_px is not None:
            raise ValueError("only one of x_px and y_px may be set")
        return self

    def get_axis_and_position(self) -> tuple[int, float] | None:
        """Return (0, x) or (1, y), or None if no line is set."""
        if self.x_px is not None:
            return 0, self.x_px
        if self.y_px is not None:
            return 1, self.y_px
        return None


class JobSettings(StrictModel):
    """The field names are the keys of a job's settings file."""

    # The keys whose values, or whose own keys, must be class names.
    class_name_keys: ClassVar[tuple[str, ...]] = ("ignore_classes",)

    keep: list[Region] = []
    leave_out: list[Region] = []
    regions: dict[str, Region] = {}
    size_limits: dict[SizeLimitColumn, SizeRange] = {}
    job: str
    ignore_classes: list[str]
    thickness: Annotated[float, Field(ge=0, le=3)]
    decide_at: DecisionLine

    def get_region_polygons(self) -> list[np.ndarray]:
        """Return the (K, 2) vertices of every region, whatever its role."""
        return [region.to_polygon() for region in (*self.keep, *self.leave_out, *self.regions.values())]
