"""The rice job: a lot's broken, yellow and chalky rates, estimated from the sizes and colors of its grains."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from d2agri.issues import Issue, IssueCode, format_issue
from d2agri.jobs.base import Defect, Grading, Job, SampleData, Verdict
from d2agri.jobs.rice_color import grade_colors
from d2agri.jobs.rice_lengths import GrainSizes, WholeLengthError, compute_asymmetry, estimate_whole_lengths
from d2agri.jobs.rice_rates import Rate, compute_outcome, compute_rate
from d2agri.jobs.settings import JobSettings, StrictModel
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results import Grades, InstanceResult
from d2agri.results.image_result import ImageContent
from d2agri.results.instance_result import collect_untruncated_values

# Grains with these flags are not part of the population that the rates are about.
EXCLUDING_FLAGS = frozenset({QualityFlag.CUT_BY_EDGE, QualityFlag.NO_SCALE})
# These flags never keep a grain from being rated.
HARMLESS_FLAGS = frozenset({QualityFlag.IN_PIECES, QualityFlag.UNSURE_CLASS, QualityFlag.ASSUMED_THICKNESS})
# The column of objects.csv that each rate averages.
RATE_COLUMNS = {"broken": "broken", "yellow": "yellow", "chalky": "chalky", "chalkiness_degree": "chalky_share"}
# This rate is a fraction of the grains' area by definition, so it has no estimate by count.
AREA_ONLY_RATE = "chalkiness_degree"

Fraction = Annotated[float, Field(gt=0, le=1)]
PercentLimit = Annotated[float, Field(ge=0, le=100)] | None


class RateLimits(StrictModel):
    broken: PercentLimit
    yellow: PercentLimit
    chalky: PercentLimit
    chalkiness_degree: PercentLimit


class RiceSettings(JobSettings):
    broken_below: Fraction
    whole_length: PositiveFloat | None
    yellow_above_b: float
    chalky_above_lightness: float | None
    chalky_share: Fraction
    limits: RateLimits


def _is_measured(instance: InstanceResult) -> bool:
    if not EXCLUDING_FLAGS.isdisjoint(instance.quality_flags):
        return False
    return bool(instance.grades["ratio"] and instance.size and instance.size.length)


def _explain_unrated_grains(population: Sequence[InstanceResult]) -> str:
    flags = sorted({flag for instance in population for flag in instance.quality_flags} - HARMLESS_FLAGS)
    if not flags:
        return "no grain could be measured"
    return f"too many grains are flagged {' or '.join(flags)}"


class RiceJob(Job):
    settings_class = RiceSettings
    columns = ("ratio", "asymmetry", "broken", "yellowness", "yellow", "chalky", "chalky_share", "whole_length")
    defects = (
        Defect("broken", "broken", True),
        Defect("yellow", "yellow", True, "yellowness"),
        Defect("chalky", "chalky", True, "chalky_share"),
    )
    settings: RiceSettings

    @property
    def distribution_columns(self) -> list[str]:
        return [self.get_size_column("length"), self.get_size_column("width"), "ratio"]

    def grade_instances(self, image: ImageContent) -> Grading:
        """Measure each grain's shape and color. `aggregate_sample` thresholds them, after any tracking."""
        colors = grade_colors(image, self.settings.chalky_above_lightness, self.settings.yellow_above_b)
        instance_grades: list[Grades] = []
        quality_flags = {}
        for index, instance in enumerate(image.counted_instances):
            sizes = instance.sizes or instance.pixel_sizes
            if sizes is None or not sizes.width or index not in colors:
                instance_grades.append({})
                continue
            instance_grades.append(
                {
                    "ratio": sizes.length / sizes.width,
                    "asymmetry": compute_asymmetry(instance),
                    "chalky_share": colors[index].chalky_fraction,
                    "yellowness": colors[index].yellowness,
                }
            )
            quality_flags[index] = colors[index].quality_flags
        return Grading(instance_grades=instance_grades, quality_flags=quality_flags)

    def _classify_color(self, grain: InstanceResult) -> InstanceResult:
        grades = {}
        if grain.grades["yellowness"] is not None:
            grades["yellow"] = grain.grades["yellowness"] > self.settings.yellow_above_b
        if grain.grades["chalky_share"] is not None:
            grades["chalky"] = grain.grades["chalky_share"] >= self.settings.chalky_share
        return grain.with_grades(grades)

    def _classify_broken(self, grains: Sequence[InstanceResult]) -> list[InstanceResult]:
        """Add `whole_length` and `broken`. A grain that already has a `whole_length`, from its own sample, keeps it."""
        if all(grain.grades["whole_length"] for grain in grains):
            return list(grains)
        sizes = GrainSizes(
            lengths=collect_untruncated_values(grains, self.get_size_column("length")),
            widths=collect_untruncated_values(grains, self.get_size_column("width")),
            asymmetries=collect_untruncated_values(grains, "asymmetry"),
        )
        estimates = estimate_whole_lengths(
            sizes,
            image_names=[grain.image_name for grain in grains],
            is_metric=self.scale.unit == "mm",
            configured_length=self.settings.whole_length,
            broken_fraction=self.settings.broken_below,
        )
        classified_grains = []
        for grain, length, estimate in zip(grains, sizes.lengths.tolist(), estimates.tolist(), strict=True):
            whole_length = grain.grades["whole_length"] or estimate
            is_broken = length < self.settings.broken_below * whole_length
            classified_grains.append(grain.with_grades({"whole_length": whole_length, "broken": is_broken}))
        return classified_grains

    def _compute_rates(
        self, grains: Sequence[InstanceResult], population_size: int, whole_lengths: np.ndarray | None
    ) -> dict[str, Rate]:
        areas = collect_untruncated_values(grains, self.get_size_column("area"))
        if whole_lengths is not None:
            # In units of a whole grain's length, so that an image at a higher magnification does not weigh more.
            areas = areas / whole_lengths**2
        rates = {}
        for name, column in RATE_COLUMNS.items():
            values = np.array([grain.grades[column] for grain in grains], float)
            limit = getattr(self.settings.limits, name)
            rates[name] = compute_rate(name, values, areas, population_size, limit, area_only=name == AREA_ONLY_RATE)
        return rates

    def aggregate_sample(self, sample: SampleData) -> Verdict:
        instances = sample.instances
        population = [instance for instance in instances if EXCLUDING_FLAGS.isdisjoint(instance.quality_flags)]
        grain_indices = [index for index, instance in enumerate(instances) if _is_measured(instance)]
        grains = [self._classify_color(instances[index]) for index in grain_indices]

        reasons = dict.fromkeys(RATE_COLUMNS, _explain_unrated_grains(population))
        whole_lengths = None
        if grains:
            try:
                grains = self._classify_broken(grains)
                whole_lengths = collect_untruncated_values(grains, "whole_length")
            except WholeLengthError as error:
                reasons["broken"] = str(error) if self.settings.whole_length else f"{error} (set whole_length)"
        rates = self._compute_rates(grains, len(population), whole_lengths)

        issues = []
        notes = []
        for name, rate in rates.items():
            if instances and rate.percent is None:
                issue = Issue(IssueCode.RATE_UNAVAILABLE, {"rate": name, "reason": reasons[name]})
                notes.append(f"The lot has {format_issue(issue)}.")
                if name == "broken" or rate.limit is not None:
                    issues.append(issue)

        sample_values = {}
        for name, rate in rates.items():
            if name != AREA_ONLY_RATE:
                sample_values[f"{name}_percent"] = rate.percent
            sample_values[f"{name}_percent_by_area"] = rate.percent_by_area

        instance_grades: list[Grades] = [{} for _ in instances]
        for index, grain in zip(grain_indices, grains, strict=True):
            instance_grades[index] = grain.grades

        headline = f"{len(instances)} grains"
        broken_rate = rates["broken"]
        if broken_rate.percent is not None:
            headline += f", {broken_rate.percent:.1f}% broken ({broken_rate.percent_by_area:.1f}% by area)"
        passed, outcome = compute_outcome(list(rates.values()))
        rate_rows = {name: rate._asdict() for name, rate in rates.items()}
        median_whole_length = None if whole_lengths is None else float(np.median(whole_lengths))
        return Verdict(
            headline=headline,
            passed=passed,
            outcome=outcome,
            issues=issues,
            notes=notes,
            figures={
                "grains": len(instances),
                "measured": len(grains),
                f"whole_{self.get_size_column('length')}": median_whole_length,
                "rates": rate_rows,
            },
            sample_values=sample_values,
            tables={f"Rates among the {len(grains)} grains that lie whole in their photo": list(rate_rows.values())},
            instance_grades=instance_grades,
        )
