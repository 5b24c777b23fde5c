"""The text of verdicts and notes, the rows of samples.csv, and summary.json."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from typing import Any

from d2agri.issues import format_issue_codes, format_issues
from d2agri.jobs.base import Verdict
from d2agri.pipeline.lot_result import Completeness, InputDefect, LotResult, SampleResult
from d2agri.reporting.tables import round_values
from d2agri.results import Row

MAX_NAMES_PER_NOTE = 5
# In the order in which a verdict lists them.
DEFECT_DESCRIPTIONS = {
    InputDefect.MISSING: "are missing",
    InputDefect.PENDING: "are not done yet",
    InputDefect.UNREADABLE: "could not be read",
    InputDefect.EMPTY: "gave no objects",
    InputDefect.UNSCALED: "got no millimetres",
    InputDefect.HAS_ISSUE: "had a problem",
    InputDefect.UNLABELED: "had no labels",
}


def format_verdict(verdict: Verdict, completeness: Completeness, scope: str) -> str:
    """Render a verdict on a "lot" or "sample" (`scope`). It starts with the counts of defective inputs."""
    defect_text = " and ".join(
        f"{completeness.defect_counts[defect]} of {completeness.input_count} inputs {description}"
        for defect, description in DEFECT_DESCRIPTIONS.items()
        if defect in completeness.defect_counts
    )
    text = "; ".join(filter(None, [defect_text, verdict.headline, format_issues(verdict.issues)]))
    if verdict.outcome is None:
        return text
    return f"{text}: {verdict.outcome.format(scope=scope)}"


def build_sample_row(result: SampleResult) -> Row:
    """Return a row of samples.csv. The further columns of the sample table follow those of the results."""
    has_images = result.image_count > 0
    row: Row = {
        "sample": result.sample.name,
        "photos": result.image_count,
        "objects": result.instance_count if has_images else None,
        **result.statistics,
        "weight_g": result.weight_g,
        "thousand_weight_g": result.thousand_weight_g,
    }
    if has_images:
        row.update(result.verdict.sample_values)
    row["flagged"] = result.flagged_count
    row["verdict"] = format_verdict(result.verdict, result.completeness, "sample") if has_images else None
    row["passed"] = result.verdict.passed

    image_problems = [f"{name}: {format_issues(issues)}" for name, issues in result.image_issues.items()]
    image_issues = [issue for issues in result.image_issues.values() for issue in issues]
    row["problem"] = "; ".join(filter(None, [*image_problems, format_issues(result.issues)])) or None
    row["issue_codes"] = format_issue_codes([*image_issues, *result.issues])

    if result.sample.table_entry is None:
        return row
    extra_columns = result.sample.table_entry.extra_columns
    return row | {f"{name} (given)" if name in row else name: value for name, value in extra_columns.items()}


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:MAX_NAMES_PER_NOTE])
    if len(names) > MAX_NAMES_PER_NOTE:
        text += f" and {len(names) - MAX_NAMES_PER_NOTE} more"
    return text


def _collect_notes(lot: LotResult) -> list[str]:
    notes = [*lot.setup.notes, *lot.verdict.notes]
    notes += [f"{image.name}: {image.problem}" for image in lot.images if image.issues]
    notes += [
        f"{image.name}: reached the model's limit on objects, which was raised for it. Check its overlay."
        for image in lot.images
        if image.reached_limit
    ]

    dpi_tags = sorted({image.dpi_tag for image in lot.images if image.dpi_tag})
    if lot.job.scale.unit == "px" and dpi_tags:
        notes.append(
            f"Sizes are in pixels. Photos are tagged {_format_names(dpi_tags)} dpi: if they are scans, give --dpi file."
        )

    exclusions = [image.exclusions for image in lot.images if image.exclusions]
    outside_region_count = sum(counts.outside_regions for counts in exclusions)
    if outside_region_count:
        notes.append(f"{outside_region_count} objects are not counted, for where they lie.")
    outside_size_count = sum(counts.outside_size_limits for counts in exclusions)
    if outside_size_count:
        notes.append(f"{outside_size_count} objects are not counted, for their size.")

    if lot.setup.scale["source"] in ("sheet", "calibration") and lot.job.settings.thickness:
        names = [image.name for image in lot.images if image.mm_per_px and not image.camera_height_mm]
        if names:
            notes.append(
                f"The camera's distance is not known, so thick objects read too large in {_format_names(names)}."
            )

    unlisted_names = [result.sample.name for result in lot.samples if result.sample.table_entry is None]
    if lot.setup.sample_table and unlisted_names:
        notes.append(f"Not in the table of samples: {_format_names(unlisted_names)}.")
    return notes


def build_summary(lot: LotResult, name: str, directory_notes: Sequence[str]) -> dict[str, Any]:
    """Return the content of summary.json.

    Args:
        name: the lot's name.
        directory_notes: about files of the output directory that were edited during the run.
    """
    instances = [instance for image in lot.images for instance in image.instances]
    flag_counts = Counter(str(flag) for instance in instances for flag in instance.quality_flags)
    verdict_text = format_verdict(lot.verdict, lot.completeness, "lot")
    values = {
        "verdict": verdict_text if lot.is_complete else f"Incomplete: {verdict_text}",
        "passed": lot.verdict.passed if lot.is_complete else False,
        "complete": lot.is_complete,
        "photos": len(lot.images),
        "samples": len(lot.samples),
        "objects": len(instances),
        "cut_by_edge": sum(instance.is_truncated for instance in instances),
        "flags": dict(sorted(flag_counts.items())),
        "classes": dict(Counter(instance.class_name for instance in instances)),
        **lot.verdict.figures,
        "sizes": lot.statistics,
        "failed": [image.name for image in lot.images if image.failed],
        "notes": [*_collect_notes(lot), *directory_notes],
        "scale_by_photo": {
            image.name: {"mm_per_px": image.mm_per_px, "input_scale": image.input_scale} for image in lot.images
        },
    }
    return {
        **round_values(values),
        "name": name,
        "date": datetime.now().astimezone().isoformat("T", "seconds"),
        "version": version("d2agri"),
        **lot.setup.origin,
        "scale": lot.setup.scale,
        "settings": lot.setup.settings,
    }
