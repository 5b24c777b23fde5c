"""Aggregation of image results into the verdicts on their samples and on the lot."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath

import numpy as np

from d2agri.issues import Issue, IssueCode
from d2agri.jobs.base import Job, SampleData, Verdict
from d2agri.jobs.decisions import Decision, DecisionState, apply_decisions
from d2agri.pipeline.duplicates import flag_copies_across_samples
from d2agri.pipeline.lot_result import Completeness, InputDefect, LotResult, SampleResult
from d2agri.pipeline.run_setup import RunSetup
from d2agri.pipeline.samples import Sample
from d2agri.results import ImageResult, InstanceResult
from d2agri.results.columns import COLOR_COLUMNS
from d2agri.results.instance_result import collect_untruncated_values

QUANTILES = {"min": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1}
# An image with only these issues still has a reliable count.
COUNT_PRESERVING_CODES = frozenset({IssueCode.NO_SCALE, IssueCode.DUPLICATE_IMAGE})
# A recording reports these in each of its parts, so they hold for an interrupted one too.
CAMERA_CODES = frozenset(
    {
        IssueCode.FRAMES_DROPPED,
        IssueCode.CAMERA_STALLED,
        IssueCode.CAMERA_RESOLUTION_DIFFERS,
        IssueCode.CAMERA_RATE_DIFFERS,
    }
)


def _compute_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _compute_std(values: np.ndarray) -> float | None:
    return float(values.std(ddof=1)) if len(values) > 1 else None


def compute_statistics(values: np.ndarray) -> dict[str, float | None]:
    """Describe (N,) values by the keys `n`, `mean`, `sd` and those of `QUANTILES`. Undefined ones are None."""
    statistics = {"n": len(values), "mean": _compute_mean(values), "sd": _compute_std(values)}
    if not len(values):
        return statistics | dict.fromkeys(QUANTILES)
    return statistics | dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values())).tolist(), strict=True))


def _find_input_defect(result: ImageResult, job: Job) -> InputDefect | None:
    if result.failed:
        return InputDefect.UNREADABLE
    if job.is_empty(result):
        return InputDefect.EMPTY
    if job.scale.unit == "mm" and not result.mm_per_px:
        return InputDefect.UNSCALED
    if result.issues:
        return InputDefect.HAS_ISSUE
    return None


def _check_completeness(
    results: Sequence[ImageResult], absent_counts: Mapping[InputDefect, int], job: Job
) -> Completeness:
    """`absent_counts` are the numbers of inputs that have no result."""
    defect_counts = Counter({defect: count for defect, count in absent_counts.items() if count})
    for result in results:
        defect = _find_input_defect(result, job)
        if defect is not None:
            defect_counts[defect] += 1
    return Completeness(len(results) + sum(absent_counts.values()), dict(defect_counts))


def _withhold_pass_if_incomplete(verdict: Verdict, completeness: Completeness) -> Verdict:
    if verdict.passed and completeness.defect_counts:
        return replace(verdict, passed=False, outcome="the {scope} cannot pass until all are measured")
    return verdict


def _apply_sample_grades(instances: Sequence[InstanceResult], verdict: Verdict) -> Sequence[InstanceResult]:
    if not verdict.instance_grades:
        return instances
    return [instance.with_grades(grades) for instance, grades in zip(instances, verdict.instance_grades, strict=True)]


def _compute_sample_statistics(instances: Sequence[InstanceResult], job: Job) -> dict[str, float | None]:
    statistics = {}
    for column in job.distribution_columns:
        values = collect_untruncated_values(instances, column)
        statistics[f"{column}_mean"] = _compute_mean(values)
        statistics[f"{column}_sd"] = _compute_std(values)
    for column in COLOR_COLUMNS:
        statistics[f"{column}_mean"] = _compute_mean(collect_untruncated_values(instances, column))
    return statistics


def _exclude_duplicates(data: SampleData) -> SampleData:
    return data._replace(images=[image for image in data.images if not image.is_duplicate])


def _aggregate_sample(sample: Sample, data: SampleData, job: Job) -> SampleResult:
    """`data` includes the sample's duplicates, which are reported but not counted."""
    image_issues = {image.name: image.issues for image in data.images if image.issues}
    present_names = {image.name for image in data.images}
    data = _exclude_duplicates(data)
    missing_names = [name for name in sample.image_names if name not in present_names]
    completeness = _check_completeness(data.images, {InputDefect.MISSING: len(missing_names)}, job)

    image_issues |= dict.fromkeys(missing_names, (Issue(IssueCode.IMAGE_MISSING),))
    issue_codes = {issue.code for issues in image_issues.values() for issue in issues}

    weight_g = sample.table_entry.weight_g if sample.table_entry else None
    thousand_weight_g = None
    if weight_g and data.instances and issue_codes <= COUNT_PRESERVING_CODES:
        thousand_weight_g = 1000 * weight_g / job.count_objects(data.instances)

    return SampleResult(
        sample=sample,
        image_count=len(data.images),
        instance_count=len(data.instances),
        flagged_count=sum(bool(instance.quality_flags) for instance in data.instances),
        statistics=_compute_sample_statistics(data.instances, job),
        weight_g=weight_g,
        thousand_weight_g=thousand_weight_g,
        verdict=_withhold_pass_if_incomplete(job.aggregate_sample(data), completeness),
        completeness=completeness,
        image_issues=image_issues,
        issues=() if sample.members else (Issue(IssueCode.SAMPLE_EMPTY),),
    )


def _aggregate_samples(
    samples: Iterable[Sample], lot: SampleData, job: Job
) -> tuple[dict[str, SampleResult], SampleData]:
    """Return the result of each sample by name, and `lot` with the grades that those samples gave its instances."""
    images_by_name = {image.name: image for image in lot.images}
    indices_by_sample = defaultdict(list)
    for index, instance in enumerate(lot.instances):
        indices_by_sample[instance.sample].append(index)

    results = {}
    graded_instances = list(lot.instances)
    for sample in samples:
        indices = indices_by_sample[sample.name]
        instances = [lot.instances[index] for index in indices]
        images = [images_by_name[name] for name in sample.image_names if name in images_by_name]
        result = _aggregate_sample(sample, SampleData(instances, images, lot.decisions), job)
        results[sample.name] = result
        for index, instance in zip(indices, _apply_sample_grades(instances, result.verdict), strict=True):
            graded_instances[index] = instance
    return results, lot._replace(instances=graded_instances)


def _include_sample_verdicts(verdict: Verdict, samples: Sequence[SampleResult]) -> Verdict:
    """The lot passes only if each of the user's samples has images and passes."""
    empty_count = sum(result.image_count == 0 and result.sample.table_entry is not None for result in samples)
    failed_count = sum(result.image_count > 0 and result.verdict.passed is False for result in samples)
    if empty_count:
        issue = Issue(IssueCode.LOT_HAS_EMPTY_SAMPLES, {"count": empty_count, "sample_count": len(samples)})
        verdict = replace(verdict, issues=(*verdict.issues, issue))
    if failed_count and len(samples) > 1:
        verdict = replace(verdict, headline=f"{verdict.headline}; {failed_count} of {len(samples)} samples do not pass")
    if verdict.passed and (empty_count or failed_count):
        verdict = replace(verdict, passed=False, outcome="the {scope} cannot pass until all its samples do")
    return verdict


def _decide_lot(results: Iterable[ImageResult], job: Job) -> list[Decision]:
    state = DecisionState()
    decisions = []
    for result in results:
        state, new_decisions = job.make_decisions(state, result)
        decisions += new_decisions
    return decisions + job.flush_decisions(state)


def _add_means(result: ImageResult, job: Job) -> ImageResult:
    if not result.is_image and result.video is None:
        return result
    means = {
        column: _compute_mean(collect_untruncated_values(result.instances, column))
        for column in (*job.distribution_columns, *COLOR_COLUMNS)
    }
    return replace(result, means=means)


def mark_interrupted(result: ImageResult) -> ImageResult:
    """Replace the issues of a video that was stopped before its end, except its camera's. Others are unchanged."""
    if result.video is None or result.video.is_finished:
        return result
    interruption = Issue(IssueCode.VIDEO_INTERRUPTED, {"frame_count": result.video.frame_count})
    camera_issues = [issue for issue in result.issues if issue.code in CAMERA_CODES]
    return replace(result, issues=(interruption, *camera_issues))


def aggregate_lot(setup: RunSetup, job: Job, results_by_name: Mapping[str, ImageResult]) -> LotResult:
    """Make the decisions and verdicts of a run from its results, whatever order they were computed in.

    Some grades, such as whether a rice grain is broken, are relative to a sample. An instance gets them from the first
    of these that can give them: the sample that the user defined, the whole lot, its own image.

    Args:
        results_by_name: from the journal, with any corrections applied. Inputs of `setup` may be missing.
    """
    plan = setup.plan_samples()
    images: list[ImageResult] = []
    for name in setup.subdirectories:
        if name in results_by_name:
            result = plan.assign_samples(mark_interrupted(results_by_name[name]))
            images.append(replace(result, frame_number=len(images) + 1) if result.is_image else result)
    images = flag_copies_across_samples(images, setup)
    decisions = _decide_lot(images, job)
    images = apply_decisions(images, decisions)

    instances = [instance for image in images for instance in image.instances]
    lot = SampleData(instances, images, {decision.number: decision for decision in decisions})
    explicit_results, lot = _aggregate_samples([sample for sample in plan.samples if not sample.is_implicit], lot, job)
    counted_lot = _exclude_duplicates(lot)
    verdict = job.aggregate_sample(counted_lot)
    lot = lot._replace(instances=_apply_sample_grades(lot.instances, verdict))
    implicit_results, lot = _aggregate_samples([sample for sample in plan.samples if sample.is_implicit], lot, job)
    sample_results = explicit_results | implicit_results

    pending_count = len(setup.subdirectories) - len(images)
    absent_counts = {InputDefect.UNLABELED: setup.unlabeled_count, InputDefect.PENDING: pending_count}
    completeness = _check_completeness(counted_lot.images, absent_counts, job)
    verdict = _include_sample_verdicts(verdict, list(explicit_results.values()))
    verdict = _withhold_pass_if_incomplete(verdict, completeness)

    graded_instances = iter(lot.instances)
    images = [replace(image, instances=tuple(islice(graded_instances, len(image.instances)))) for image in images]
    distributions = {column: collect_untruncated_values(lot.instances, column) for column in job.distribution_columns}
    return LotResult(
        setup=setup,
        job=job,
        images=[_add_means(image, job) for image in images],
        samples=[sample_results[sample.name] for sample in plan.samples],
        decisions=decisions,
        verdict=verdict,
        completeness=completeness,
        is_complete=pending_count == 0 and all(image.is_finished for image in images),
        distributions=distributions,
        statistics={column: compute_statistics(values) for column, values in distributions.items()},
    )


def aggregate_standalone_image(result: ImageResult, job: Job, decision_count: int = 0) -> ImageResult:
    """Treat one image as a lot of its own: add its samples, decisions and grades, and the issues of its verdict.

    Args:
        decision_count: the number of the last decision before this image.
    """
    stem = PurePosixPath(result.name).stem
    instances = tuple(
        replace(instance, sample="/".join(filter(None, [stem, instance.region]))) for instance in result.instances
    )
    result = replace(result, instances=instances)
    _, decisions = job.make_decisions(DecisionState(decision_count), result, standalone=True)
    (result,) = apply_decisions([result], decisions)
    decisions_by_number = {decision.number: decision for decision in decisions}
    verdict = job.aggregate_sample(SampleData(result.instances, [result], decisions_by_number))
    result = replace(result, instances=tuple(_apply_sample_grades(result.instances, verdict)))
    return result.with_issues(verdict.issues)
