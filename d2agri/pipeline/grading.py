"""The stages from final detections to an `ImageResult`: measure, select and grade."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from d2agri.calibration.scale import ImageCalibration, ReferenceScale, Scale
from d2agri.io.images import ImageSource, ImageWithMetadata
from d2agri.issues import Issue, IssueCode
from d2agri.jobs.base import Grading, Job
from d2agri.measurement.color import extract_lab_pixels
from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.morphometry import measure_objects
from d2agri.measurement.quality_flags import QualityFlag, QualityFlagMasks
from d2agri.pipeline import selection
from d2agri.results import ImageResult, InstanceResult
from d2agri.results.image_result import ExclusionCounts, ImageContent
from d2agri.results.instance_result import InstanceSize, PixelSize
from d2agri.structures import Detections


@dataclass(frozen=True, eq=False)
class DetectedImage:
    """An image with its detections or labels, before they are measured.

    Attributes:
        source: None for a video frame or an array.
        image: with any color correction of the calibration applied.
        flag_masks: the quality flags that come from the model, each with (N,) booleans over `detections`.
        issues: those of the detection stage.
    """

    name: str
    source: ImageSource | None
    image: ImageWithMetadata
    calibration: ImageCalibration
    detections: Detections
    flag_masks: QualityFlagMasks = field(default_factory=dict)
    issues: tuple[Issue, ...] = ()


class _Selection(NamedTuple):
    instances: list[MeasuredInstance]  # all of them, with those flagged that the calibration's field truncates
    counted_indices: list[int]
    exclusions: ExclusionCounts


def _add_flags(instances: Sequence[MeasuredInstance], flag_masks: QualityFlagMasks) -> list[MeasuredInstance]:
    flagged_instances = list(instances)
    for flag, is_flagged in flag_masks.items():
        for index in np.flatnonzero(is_flagged):
            flagged_instances[index] = flagged_instances[index].with_flags(flag)
    return flagged_instances


def _select_instances(
    job: Job, instances: Sequence[MeasuredInstance], pixels: np.ndarray, field_polygon: np.ndarray | None
) -> _Selection:
    """Apply the job's classes, then its regions and the calibration's field, then its size limits."""
    instances = list(instances)
    included_indices = [index for index, instance in enumerate(instances) if job.includes_instance(instance, pixels)]
    included_instances = [instances[index] for index in included_indices]
    is_in_region = selection.is_in_counted_region(job.settings, included_instances)
    if field_polygon is not None:
        is_in_region &= selection.are_centers_inside(field_polygon, included_instances)
        for index in included_indices:
            if selection.extends_outside(field_polygon, instances[index]):
                instances[index] = instances[index].with_flags(QualityFlag.CUT_BY_EDGE)

    region_indices = [index for index, is_inside in zip(included_indices, is_in_region, strict=True) if is_inside]
    counted_indices = [
        index for index in region_indices if selection.is_within_size_limits(job.settings, instances[index])
    ]
    exclusions = ExclusionCounts(
        outside_regions=len(included_indices) - len(region_indices),
        outside_size_limits=len(region_indices) - len(counted_indices),
    )
    return _Selection(instances, counted_indices, exclusions)


def _find_rejected_references(scale: Scale, instances: Sequence[MeasuredInstance]) -> list[Issue]:
    """Report the untruncated objects of the reference's class that were not used for the scale."""
    if not isinstance(scale, ReferenceScale):
        return []
    instances = [instance for instance in instances if instance.name != scale.reference or not instance.is_truncated]
    _, reasons = scale.measure_references(instances)
    return [Issue(IssueCode.REFERENCE_REJECTED, {"reason": reason}) for reason in reasons]


def _build_instance_results(job: Job, content: ImageContent, grading: Grading, unit: str) -> list[InstanceResult]:
    region_names = selection.get_region_names(job.settings, content.counted_instances)
    empty_grades = dict.fromkeys(job.columns)
    results = []
    for index, detection_index in enumerate(content.counted_indices):
        instance = content.instances[detection_index]
        size = None
        if instance.sizes is not None:
            size = InstanceSize(*(getattr(instance.sizes, name) for name in InstanceSize._fields))
        pixel_size = None
        angle = None
        if instance.pixel_sizes is not None:
            pixel_size = PixelSize(instance.pixel_sizes.length, instance.pixel_sizes.width, instance.pixel_sizes.area)
            angle = instance.pixel_sizes.angle
        color = None
        if instance.mask.area:
            color = tuple(extract_lab_pixels(content.pixels, instance.mask).mean(0).tolist())
        result = InstanceResult(
            image_name=content.name,
            number=index + 1,
            detection_index=detection_index,
            class_name=instance.name,
            score=instance.score,
            unit=unit,
            size=size,
            pixel_size=pixel_size,
            angle=angle,
            center=instance.center,
            box=tuple(instance.box.tolist()),
            color=color,
            quality_flags=instance.flags.union(grading.quality_flags.get(index, ())),
            grades={**empty_grades, **grading.instance_grades[index]},
            region=region_names[index],
        )
        results.append(result)
    return results


def measure_and_grade(detected: DetectedImage, job: Job, scale: Scale | None = None) -> ImageResult:
    """Measure the detections of one image, select those that count, and grade them. Any thread may call this.

    Args:
        detected: the final detections or labels.
        job: selects and grades the instances.
        scale: overrides the scale of `detected.calibration`.

    Returns:
        The result with its `content`, and without the grades that depend on a sample or on a decision.
    """
    calibration = detected.calibration
    detections = detected.detections
    scale = scale or calibration.scale
    measured = measure_objects(detections, scale, detected.image.dpi, thickness=job.settings.thickness)
    instances = _add_flags(measured.objects, detected.flag_masks)
    instances, counted_indices, exclusions = _select_instances(job, instances, detected.image.pixels, calibration.field)

    # Measuring removes stray components from the masks.
    masks = [
        None if mask is None else instance.mask for mask, instance in zip(detections.masks, instances, strict=True)
    ]
    content = ImageContent(
        name=detected.name,
        source=detected.source,
        pixels=detected.image.pixels,
        detections=replace(detections, masks=masks),
        instances=instances,
        counted_indices=counted_indices,
    )
    grading = job.grade_instances(content)

    issues = []
    if measured.scale_error:
        issues.append(Issue(IssueCode.NO_SCALE, {"reason": measured.scale_error}))
    issues += calibration.issues
    issues += selection.find_region_issues(job.settings, detections.height, detections.width)
    if not measured.scale_error:
        issues += _find_rejected_references(scale, instances)
    issues += grading.issues
    issues += detected.issues

    region_polygons = job.settings.get_region_polygons()
    if calibration.field is not None:
        region_polygons.append(calibration.field)
    return ImageResult(
        name=detected.name,
        instances=tuple(_build_instance_results(job, content, grading, scale.unit)),
        issues=tuple(issues),
        height=detections.height,
        width=detections.width,
        mm_per_px=measured.units_per_px if scale.unit == "mm" else None,
        camera_height_mm=scale.camera[2] if scale.camera else None,
        input_scale=detections.input_scale,
        reached_limit=detections.reached_limit,
        dpi=detected.image.dpi,
        exclusions=exclusions if region_polygons or job.settings.size_limits else None,
        job_values=grading.image_values,
        job_tables=grading.tables,
        content=replace(content, guide_lines=(*region_polygons, *grading.guide_lines)),
    )
