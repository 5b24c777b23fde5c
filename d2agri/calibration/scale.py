"""Scales, which convert the pixel coordinates of an image to the unit of the measurements.

The message of a `NoScaleError` appears in the `problem` column, after "no millimetres: ".
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from d2agri.calibration.reference_object import NoScaleError, measure_reference_size
from d2agri.errors import InputError
from d2agri.io.images import ImageWithMetadata
from d2agri.io.resolution import MM_PER_INCH as MM_PER_INCH
from d2agri.io.resolution import Dpi, format_dpi, is_dpi_close
from d2agri.issues import Issue
from d2agri.measurement.contours import MeasuredInstance

# The maximum relative difference between the sizes of several reference objects in one image.
REFERENCE_TOLERANCE = 0.05
# The maximum relative difference between a measured or rounded scale and the image's resolution tag.
DPI_TOLERANCE = 0.04

# Maps (K, 2) points from image pixels to the plane that the objects lie on.
Projection = Callable[[np.ndarray], np.ndarray]
# In mm: the x and y of the point on that plane below the camera, and the camera's height above the plane.
CameraPosition = tuple[float, float, float]


class CalibrationContext(NamedTuple):
    """The properties of one image that a scale is derived from, or validated against.

    Attributes:
        instances: all instances, measured in pixels.
        height: image height in pixels.
        width: image width in pixels.
        dpi: the horizontal and vertical resolution tag, if a scanner wrote one.
    """

    instances: list[MeasuredInstance]
    height: int
    width: int
    dpi: tuple[float, float] | None = None


class Scale:
    """The base class of all scales. It is the identity, and leaves sizes in pixels; subclasses give millimetres."""

    @property
    def unit(self) -> str:
        """The unit of the measurements: "px" or "mm"."""
        return "px" if type(self) is Scale else "mm"

    @property
    def reference(self) -> str | None:
        """The class name of the reference object, which is not counted; None if the scale uses none."""
        return None

    @property
    def camera(self) -> CameraPosition | None:
        """The camera's position relative to the object plane, if it is known."""
        return None

    def calibrate_image(self, image: ImageWithMetadata) -> tuple[ImageWithMetadata, ImageCalibration]:
        """Run the part of the calibration that precedes detection.

        Args:
            image: the decoded image.

        Returns:
            The image with any color correction applied, and the calibration that is valid for this image only.
        """
        return image, ImageCalibration(self)

    def get_projection(self, context: CalibrationContext) -> Projection:
        """Return the map from the pixels of one image to `unit`.

        Raises:
            NoScaleError: if the scale is unavailable or invalid for this image.
        """
        return lambda points: points

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the JSON object that `deserialize_scale` reads."""
        return {"source": "none"}


class ImageCalibration(NamedTuple):
    """The result of `Scale.calibrate_image`.

    Attributes:
        scale: the scale for this image.
        field: (4, 2) corners, in pixels, of the region in which instances are counted; None for the whole image.
        issues: the calibration steps that failed.
    """

    scale: Scale
    field: np.ndarray | None = None
    issues: tuple[Issue, ...] = ()


def validate_length(parameter_name: str, length_mm: float) -> None:
    """Raise `InputError` unless `length_mm` is positive and finite."""
    if not 0 < length_mm < math.inf:
        raise InputError(f"{parameter_name} must be a positive number of millimetres, got {length_mm}.")


PIXEL_SCALE = Scale()


@dataclass(frozen=True)
class FixedScale(Scale):
    """One constant scale for all images.

    Attributes:
        mm_per_px: the side length of a pixel on the object plane.
        ignore_dpi: whether to accept an image whose resolution tag contradicts `mm_per_px`.
    """

    mm_per_px: float
    ignore_dpi: bool = False

    def __post_init__(self) -> None:
        validate_length("--mm-per-px", self.mm_per_px)

    def calibrate_image(self, image: ImageWithMetadata) -> tuple[ImageWithMetadata, ImageCalibration]:
        candidates = image.rejected_resolution.candidates if image.rejected_resolution else ()
        contradiction = self._describe_contradiction(candidates)
        return image, ImageCalibration(UnavailableScale(contradiction) if contradiction else self)

    def get_projection(self, context: CalibrationContext) -> Projection:
        contradiction = self._describe_contradiction([context.dpi] if context.dpi else [])
        if contradiction:
            raise NoScaleError(contradiction)
        return lambda points: points * self.mm_per_px

    def _describe_contradiction(self, tagged_resolutions: Sequence[Dpi]) -> str | None:
        """Return a message if there are `tagged_resolutions`, and none of them agrees with this scale."""
        if self.ignore_dpi or not tagged_resolutions:
            return None
        expected_dpi = MM_PER_INCH / self.mm_per_px
        if any(is_dpi_close(dpi, (expected_dpi, expected_dpi), DPI_TOLERANCE) for dpi in tagged_resolutions):
            return None
        return (
            f"it is tagged {' and '.join(map(format_dpi, tagged_resolutions))} dpi, but the scale is "
            f"{expected_dpi:.0f} dpi (if the tag is wrong, give --ignore-dpi)"
        )

    def to_dict(self) -> dict[str, Any]:
        return {"source": "mm_per_px", "mm_per_px": self.mm_per_px, "ignore_dpi": self.ignore_dpi}


class DpiTagScale(Scale):
    """The scale in each image's resolution tag."""

    def calibrate_image(self, image: ImageWithMetadata) -> tuple[ImageWithMetadata, ImageCalibration]:
        if image.rejected_resolution:
            return image, ImageCalibration(UnavailableScale(image.rejected_resolution.reason))
        return image, ImageCalibration(self)

    def get_projection(self, context: CalibrationContext) -> Projection:
        if not context.dpi:
            raise NoScaleError("it has no scanner's resolution tag")
        mm_per_px = MM_PER_INCH / np.array(context.dpi)
        return lambda points: points * mm_per_px

    def to_dict(self) -> dict[str, Any]:
        return {"source": "dpi_tag"}


@dataclass(frozen=True)
class ReferenceScale(Scale):
    """The scale from a reference object in each image.

    Attributes:
        name: the class name of the reference object.
        diameter_mm: its diameter if it is a disc, or its length if it is a rectangle.
    """

    name: str
    diameter_mm: float

    def __post_init__(self) -> None:
        validate_length("The size in --reference", self.diameter_mm)

    @property
    def reference(self) -> str:
        return self.name

    def measure_references(self, instances: list[MeasuredInstance]) -> tuple[list[float], list[str]]:
        """Measure every instance of the reference class.

        Args:
            instances: the instances of one image, of all classes.

        Returns:
            The size in pixels of each valid reference object, and the reason for rejecting each invalid one.
        """
        sizes_px = []
        rejection_reasons = []
        for instance in instances:
            if instance.name != self.name:
                continue
            other_instances = [other for other in instances if other is not instance]
            try:
                sizes_px.append(measure_reference_size(instance, other_instances))
            except NoScaleError as error:
                rejection_reasons.append(str(error))
        return sizes_px, rejection_reasons

    def get_projection(self, context: CalibrationContext) -> Projection:
        sizes_px, rejection_reasons = self.measure_references(context.instances)
        if not sizes_px:
            raise NoScaleError(rejection_reasons[0] if rejection_reasons else f"no {self.name} found")
        if max(sizes_px) > (1 + REFERENCE_TOLERANCE) * min(sizes_px):
            raise NoScaleError(f"objects of class {self.name} disagree: {min(sizes_px):.1f} and {max(sizes_px):.1f} px")
        mm_per_px = self.diameter_mm / float(np.mean(sizes_px))
        return lambda points: points * mm_per_px

    def to_dict(self) -> dict[str, Any]:
        return {"source": "reference", "class": self.name, "diameter_mm": self.diameter_mm}


@dataclass(frozen=True)
class UnavailableScale(Scale):
    """The scale of an image whose calibration failed: `get_projection` raises `NoScaleError(reason)`."""

    reason: str

    def get_projection(self, context: CalibrationContext) -> Projection:
        raise NoScaleError(self.reason)


def validate_reference(scale: Scale, class_names: tuple[str, ...]) -> None:
    """Raise `InputError` if `scale` has a reference class that is not in `class_names`."""
    if scale.reference is not None and scale.reference not in class_names:
        raise InputError(f"The reference {scale.reference!r} is not one of the classes: {', '.join(class_names)}.")
