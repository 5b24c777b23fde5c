"""Renders report.html, the page of a lot."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from d2agri.reporting.columns import describe_columns, format_heading, get_display_values
from d2agri.reporting.object_groups import build_color_schemes, build_filter_groups, build_galleries
from d2agri.reporting.pages import build_histogram, embed_image, write_page
from d2agri.reporting.polygon_encoding import encode_polygons
from d2agri.reporting.report_data import ImagePreview, ReportData
from d2agri.reporting.tables import collect_columns, round_values
from d2agri.results import Row
from d2agri.results.image_result import ImageContent

# All embedded images share this budget, so that the page loads quickly for any number of inputs.
MAX_TOTAL_PREVIEW_BYTES = 18_000_000
MAX_BYTES_PER_PREVIEW = 6_000_000
BROWSER_IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp"}
# The columns of photos.csv that only images with corrections have.
CORRECTION_COLUMNS = ("checked", "corrected", "removed", "left_out")
LINKED_FILENAMES = ("results.xlsx", "samples.csv", "photos.csv", "objects.csv")


def build_page_image(content: ImageContent, overlay: np.ndarray, input_count: int) -> dict[str, Any]:
    """Encode the report's preview of an image or a video frame. Any thread may call this.

    Args:
        content: the pixels and contours.
        overlay: (H, W, 3) BGR, the image with its contours drawn.
        input_count: the inputs of the run, which share the page's size budget.

    Returns:
        JSON values, which the journal stores: the result of `embed_image` and, for an image file, the encoded
        polygons of the uncounted instances and guide lines as `others`.
    """
    max_bytes = min(MAX_TOTAL_PREVIEW_BYTES // max(input_count, 1), MAX_BYTES_PER_PREVIEW)
    if content.source is None:
        # A video's rows come from many frames, so the page cannot draw their contours on this one.
        return embed_image(overlay, max_bytes)
    shapes = [encode_polygons(instance.contour_set.contours) for instance in content.uncounted_instances]
    shapes += [encode_polygons([line]) for line in content.guide_lines]
    return embed_image(content.pixels, max_bytes) | {"others": shapes}


def _quote_path(path: str) -> str:
    return quote(path, errors="surrogateescape")


def _encode_preview(preview: ImagePreview, output_directory: Path) -> dict[str, Any]:
    """A downscaled preview links to its original, which the page displays if the file still exists."""
    encoded_preview = dict(preview.embedded_image)
    encoded_preview["overlay"] = _quote_path(preview.overlay_path)
    encoded_preview["outlines"] = {
        number: encode_polygons(polygons) for number, polygons in preview.polygons.items() if polygons
    }

    source = preview.source
    is_downscaled = preview.embedded_image["share"] < 1
    if is_downscaled and isinstance(source, Path) and source.suffix.lower() in BROWSER_IMAGE_SUFFIXES:
        with suppress(ValueError):  # There is no relative path to another drive.
            relative_path = Path(os.path.relpath(source, output_directory))
            encoded_preview["original"] = _quote_path(relative_path.as_posix())
    return encoded_preview


def _encode_previews(report: ReportData) -> dict[int, dict[str, Any]]:
    """Return the previews by their index in `report.image_rows`."""
    encoded_previews = {}
    for index, row in enumerate(report.image_rows):
        preview = report.previews.get(row["photo"])
        if preview is not None and preview.embedded_image:
            encoded_previews[index] = _encode_preview(preview, report.output_directory)
    return encoded_previews


def _find_nonempty_columns(rows: Sequence[Row], columns: Iterable[str]) -> list[str]:
    return [column for column in columns if any(row.get(column) not in (None, "") for row in rows)]


def _select_nonempty_columns(rows: Sequence[Row], columns: Iterable[str]) -> list[Row]:
    nonempty_columns = _find_nonempty_columns(rows, columns)
    return [{column: row.get(column) for column in nonempty_columns} for row in rows]


def _build_verdict_table(rows: Sequence[Row]) -> list[Row]:
    """Moves `result` to the second column, which is visible on a narrow screen too."""
    columns = collect_columns(rows)
    columns = list(dict.fromkeys([*columns[:1], "result", *columns]))
    return _select_nonempty_columns(round_values(list(rows)), columns)


def _is_sample_named_after_image(image_row: Row) -> bool:
    name = image_row["photo"]
    name_without_suffix = name.rpartition(".")[0]
    return image_row.get("sample") in (name, name_without_suffix)


def _build_overview_tables(report: ReportData) -> tuple[list[Row], list[Row]]:
    """Return the page's image table and sample table.

    If each sample is one image, the sample's columns are joined to the image's row, and the sample table is empty.
    """
    job = report.job
    mean_columns = [f"{column}_mean" for column in job.distribution_columns]
    image_columns = ["objects", "flagged", "checked", "corrected", "removed", *mean_columns, *job.overview_columns]
    sample_columns = ["weight_g", "thousand_weight_g"]
    if job.columns:
        sample_columns.append("verdict")
    sample_columns.append("problem")

    sample_rows_by_name = {row["sample"]: row for row in report.sample_rows}
    has_equal_counts = len(sample_rows_by_name) == len(report.image_rows)
    if has_equal_counts and all(map(_is_sample_named_after_image, report.image_rows)):
        joined_rows = [sample_rows_by_name.get(row.get("sample"), {}) | row for row in report.image_rows]
        return _select_nonempty_columns(joined_rows, ["photo", "passed", *image_columns, *sample_columns]), []

    image_table = _select_nonempty_columns(report.image_rows, ["photo", "sample", *image_columns, "problem"])
    sample_table = _select_nonempty_columns(
        report.sample_rows, ["sample", "passed", "photos", "objects", *mean_columns, *sample_columns]
    )
    return image_table, sample_table


def _order_object_columns(report: ReportData) -> list[str]:
    """Return the columns of the page's object table."""
    nonempty_columns = _find_nonempty_columns(report.object_rows, report.object_columns)
    status_columns = [column for column in ("flags", "corrected") if column in nonempty_columns]
    columns = list(dict.fromkeys(["photo", "object", "class", *status_columns, *nonempty_columns]))
    if "sample" in columns:
        # It is last because it usually repeats the image's name.
        columns.remove("sample")
        columns.append("sample")
    return columns


def _build_script_data(report: ReportData) -> dict[str, Any]:
    """Return the JSON values that the page's scripts read."""
    object_columns = _order_object_columns(report)
    object_descriptions = describe_columns(report.object_rows, object_columns)
    image_descriptions = describe_columns(report.image_rows, collect_columns(report.image_rows))
    images = [
        {"name": row["photo"], "objects": row.get("objects"), "values": get_display_values(row, image_descriptions)}
        for row in report.image_rows
    ]
    return {
        "columns": object_descriptions,
        "rows": [get_display_values(row, object_descriptions) for row in report.object_rows],
        "photo_columns": image_descriptions,
        "photos": images,
        "color_schemes": build_color_schemes(report),
        "groups": build_filter_groups(report),
        "galleries": build_galleries(report, object_columns),
        "grid": round_values(list(report.verdict.grid)),
    }


def write_report(path: Path, report: ReportData) -> None:
    """Write the page to `path`. It links to those of `LINKED_FILENAMES` that exist in the same directory."""
    summary = report.summary
    image_table, sample_table = _build_overview_tables(report)
    correction_counts = {
        column: sum(row.get(column) or 0 for row in report.image_rows) for column in CORRECTION_COLUMNS
    }
    size_table = [{"measure": format_heading(column), **statistics} for column, statistics in summary["sizes"].items()]
    flag_table = [{"flag": flag, "objects": count} for flag, count in summary["flags"].items()]
    histograms = [
        build_histogram(format_heading(column), values)
        for column, values in report.distributions.items()
        if len(values)
    ]
    write_page(
        path,
        "report.html",
        title=summary["name"],
        summary=summary,
        correction_counts=correction_counts,
        files=[name for name in LINKED_FILENAMES if (path.parent / name).exists()],
        verdict_tables={title: _build_verdict_table(rows) for title, rows in report.verdict.tables.items()},
        photos=image_table,
        samples=sample_table,
        tables={"Objects that lie whole in their photo": size_table, "Flags": flag_table},
        histograms=histograms,
        data=_build_script_data(report),
        previews=_encode_previews(report),
    )
