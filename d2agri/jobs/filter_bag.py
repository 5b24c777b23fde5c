"""The filter bag job: the type, center and opening of each bag, checked against tolerances."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from d2agri.calibration.scale import Scale
from d2agri.errors import InputError
from d2agri.issues import Issue, IssueCode
from d2agri.jobs.base import (
    SCALE_OPTIONS_HINT,
    Defect,
    Grading,
    Job,
    SampleData,
    Verdict,
    build_frequency_table,
    match_class_names,
)
from d2agri.jobs.settings import JobSettings
from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results import Grades
from d2agri.results.image_result import ImageContent

UNCHECKABLE_FLAGS = frozenset({QualityFlag.CUT_BY_EDGE, QualityFlag.UNSURE_CLASS})


class FilterBagSettings(JobSettings):
    class_name_keys = (*JobSettings.class_name_keys, "diameters_mm")

    diameters_mm: dict[str, PositiveFloat]
    tolerance_mm: NonNegativeFloat
    min_roundness: Annotated[float, Field(gt=0, le=1)] | None


class FilterBagJob(Job):
    settings_class = FilterBagSettings
    columns = ("type", "roundness", "within_tolerance")
    defects = (Defect("out of tolerance", "within_tolerance", False),)
    settings: FilterBagSettings

    def __init__(self, settings: Any, class_names: Sequence[str], scale: Scale) -> None:
        super().__init__(settings, class_names, scale)
        if settings.diameters_mm and scale.unit != "mm":
            raise InputError(f"diameters_mm requires a scale. {SCALE_OPTIONS_HINT}")
        # Keys match classes in any letter case, and an exact match takes precedence.
        self.nominal_diameters_mm: dict[str, float] = {}
        for key, diameter_mm in settings.diameters_mm.items():
            self.nominal_diameters_mm |= dict.fromkeys(match_class_names(class_names, [key]), diameter_mm)
        self.nominal_diameters_mm |= settings.diameters_mm

    @property
    def checks_class_sizes(self) -> bool:
        return bool(self.nominal_diameters_mm)

    @property
    def distribution_columns(self) -> list[str]:
        return [self.get_size_column("major_axis"), self.get_size_column("minor_axis"), "roundness"]

    def grade_instances(self, image: ImageContent) -> Grading:
        return Grading(instance_grades=[self._grade_bag(instance) for instance in image.counted_instances])

    def _grade_bag(self, instance: MeasuredInstance) -> Grades:
        sizes = instance.sizes
        # A box does not give the roundness: a dented opening at an angle has the box of a smaller, round one.
        if sizes is None or not sizes.major_axis or QualityFlag.BOX_ONLY in instance.flags:
            return {"type": instance.name}

        roundness = sizes.minor_axis / sizes.major_axis
        checks = []
        if UNCHECKABLE_FLAGS.isdisjoint(instance.flags):
            if instance.name in self.nominal_diameters_mm:
                deviation_mm = abs(sizes.major_axis - self.nominal_diameters_mm[instance.name])
                checks.append(deviation_mm <= self.settings.tolerance_mm)
            if self.settings.min_roundness:
                checks.append(roundness >= self.settings.min_roundness)
        return {"type": instance.name, "roundness": roundness, "within_tolerance": all(checks) if checks else None}

    def aggregate_sample(self, sample: SampleData) -> Verdict:
        checked_count = 0
        failed_count = 0
        unchecked_count = 0
        for instance in sample.instances:
            within_tolerance = instance.grades["within_tolerance"]
            if within_tolerance is not None:
                checked_count += 1
                failed_count += not within_tolerance
            # A bag that the edge cuts is checked in the image that shows all of it.
            elif not instance.is_truncated:
                unchecked_count += 1

        passed = None
        issues = []
        if self.nominal_diameters_mm or self.settings.min_roundness:
            passed = checked_count > 0 and failed_count == 0 and unchecked_count == 0
            if unchecked_count:
                issues.append(Issue(IssueCode.TOLERANCE_NOT_CHECKED, {"count": unchecked_count}))

        headline = f"{len(sample.instances)} bags"
        if checked_count:
            headline += f", {failed_count} of the {checked_count} checked out of tolerance"
        type_table = build_frequency_table([instance.grades["type"] for instance in sample.instances], "type")
        counts = {"checked": checked_count, "out_of_tolerance": failed_count}
        return Verdict(
            headline=headline,
            passed=passed,
            issues=issues,
            figures={"types": {row["type"]: row["count"] for row in type_table}, **counts},
            sample_values=counts,
            tables={"Types": type_table},
        )
