"""Measurement of an image's instances in the unit of a scale."""

from dataclasses import dataclass, replace

import numpy as np

from d2agri.calibration.camera import compute_orthographic_sizes
from d2agri.calibration.reference_object import NoScaleError
from d2agri.calibration.scale import CalibrationContext, Projection, Scale
from d2agri.measurement.contours import MeasuredInstance, extract_contours
from d2agri.measurement.geometry import measure_contour
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.structures import Detections
from d2agri.structures.polygons import box_to_corners

# A relative thickness correction of the length or width above this sets `QualityFlag.ASSUMED_THICKNESS`.
MAX_UNFLAGGED_CORRECTION = 0.05


@dataclass(frozen=True)
class MeasuredImage:
    """The result of `measure_objects`."""

    objects: list[MeasuredInstance]  # in the order of the detections
    units_per_px: float | None  # at the image center; None if the image has no scale
    scale_error: str | None  # the message of the `NoScaleError`, if the image has no scale


def measure_objects(
    detections: Detections,
    scale: Scale,
    dpi: tuple[float, float] | None = None,
    keep_small_components: bool = False,
    thickness: float = 0,
) -> MeasuredImage:
    """Extract the contours of all instances, evaluate the scale on the image, and measure them in its unit.

    Args:
        detections: the instances of one image, including any reference objects.
        scale: converts pixels to the unit of the result.
        dpi: the image's horizontal and vertical resolution tag, if it has one.
        keep_small_components: see `extract_contours`.
        thickness: the assumed ratio of an instance's thickness to its width. If it is positive and `scale` has a camera
            position, sizes are corrected for perspective magnification.

    Returns:
        The measured instances. If the scale cannot be evaluated on this image, they have no `sizes` and carry
        `QualityFlag.NO_SCALE`.
    """
    instances = extract_contours(detections, keep_small_components)
    try:
        project = scale.get_projection(CalibrationContext(instances, detections.height, detections.width, dpi))
    except NoScaleError as error:
        return MeasuredImage([instance.with_flags(QualityFlag.NO_SCALE) for instance in instances], None, str(error))

    instances = [_measure_instance(instance, scale, project, thickness) for instance in instances]
    center_pixel = box_to_corners((0, 0, 1, 1)) + np.array([detections.width, detections.height]) / 2
    units_per_px = measure_contour(project(center_pixel)).area ** 0.5
    return MeasuredImage(instances, units_per_px, None)


def _measure_instance(
    instance: MeasuredInstance, scale: Scale, project: Projection, thickness: float
) -> MeasuredInstance:
    """Return a copy of `instance` with `sizes` set."""
    if not instance.pixel_sizes or scale.unit == "px":
        return replace(instance, sizes=instance.pixel_sizes)

    apparent_sizes = instance.contour_set.measure_shape(project)
    if not (thickness and scale.camera and apparent_sizes.minor_axis):
        return replace(instance, sizes=apparent_sizes)

    sizes = compute_orthographic_sizes(instance.contour_set, project, apparent_sizes, scale.camera, thickness)
    magnification = max(apparent_sizes.length / sizes.length, apparent_sizes.width / sizes.width)
    if magnification > 1 + MAX_UNFLAGGED_CORRECTION:
        instance = instance.with_flags(QualityFlag.ASSUMED_THICKNESS)
    return replace(instance, sizes=sizes)
