"""The groups of objects that the report colors, filters by, and displays as galleries of crops.

A group refers to its objects by their indices in `ReportData.object_rows`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from d2agri.reporting.columns import format_heading
from d2agri.reporting.report_data import ReportData
from d2agri.results import Row

# The size of the galleries of the longest and of the shortest objects.
EXTREME_OBJECT_COUNT = 60
NO_DEFECT_LABEL = "none found"
NO_FLAG_LABEL = "no flag"
NO_VALUE_LABEL = "none"


class _Gallery(NamedTuple):
    title: str
    row_indices: list[int]
    caption_column: str
    order_description: str


def _group_by_defect(report: ReportData) -> dict[str, list[int]]:
    return {
        defect.name: [index for index, row in enumerate(report.object_rows) if row.get(defect.column) == defect.value]
        for defect in report.job.defects
    }


def _get_class_columns(report: ReportData) -> list[str]:
    """Return the job's category column and "class", which may be the same column."""
    return list(dict.fromkeys([report.job.category_column, "class"]))


def _build_color_scheme(title: str, row_labels: Sequence[str], leading_labels: Sequence[str]) -> Row:
    """The legend lists `leading_labels`, followed by the other `row_labels` in sorted order."""
    legend_labels = list(dict.fromkeys([*leading_labels, *sorted(set(row_labels))]))
    index_by_label = {label: index for index, label in enumerate(legend_labels)}
    return {"title": title, "names": legend_labels, "legend_indices": [index_by_label[label] for label in row_labels]}


def _build_defect_color_scheme(report: ReportData) -> Row:
    indices_by_defect = _group_by_defect(report)
    row_labels = [NO_DEFECT_LABEL] * len(report.object_rows)
    # An object with several defects gets the color of the rarest, which would be the hardest to find.
    for name in sorted(indices_by_defect, key=lambda name: len(indices_by_defect[name]), reverse=True):
        for index in indices_by_defect[name]:
            row_labels[index] = name
    return _build_color_scheme("Defect", row_labels, [NO_DEFECT_LABEL, *indices_by_defect])


def build_color_schemes(report: ReportData) -> list[Row]:
    """List the ways to color the contours, starting with the most informative for the job.

    Returns:
        For each scheme, its `title`, the `names` of its legend, and each object's index into them as `legend_indices`.
    """
    schemes = []
    if report.job.defects:
        schemes.append(_build_defect_color_scheme(report))

    leading_labels_by_column = {"corrected": (NO_VALUE_LABEL,), report.job.category_column: report.job.categories}
    for column in [*_get_class_columns(report), "region", "corrected"]:
        if column not in report.object_columns:
            continue
        row_labels = [str(row.get(column) or NO_VALUE_LABEL) for row in report.object_rows]
        leading_labels = leading_labels_by_column.get(column, ())
        schemes.append(_build_color_scheme(format_heading(column), row_labels, leading_labels))

    flag_labels = [row["flags"] or NO_FLAG_LABEL for row in report.object_rows]
    schemes.append(_build_color_scheme("Flags", flag_labels, [NO_FLAG_LABEL]))
    return schemes


def build_filter_groups(report: ReportData) -> list[Row]:
    """List the non-empty groups by which the object table can be filtered.

    Returns:
        For each group, its `title`, and the indices of its objects as `rows`.
    """
    rows = report.object_rows
    indices_by_name = _group_by_defect(report)
    indices_by_name["flagged"] = [index for index, row in enumerate(rows) if row.get("flags")]
    indices_by_name["corrected"] = [index for index, row in enumerate(rows) if row.get("corrected")]
    groups = [{"title": name.capitalize(), "rows": indices} for name, indices in indices_by_name.items() if indices]

    for column in _get_class_columns(report):
        indices_by_value = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_value[str(row[column])].append(index)
        if len(indices_by_value) > 1:
            for value in sorted(indices_by_value):
                groups.append({"title": f"{format_heading(column)} {value}", "rows": indices_by_value[value]})
    return groups


def _find_croppable_indices(report: ReportData) -> list[int]:
    """Return the indices of the objects that have a polygon in a preview. Those of a video have none."""
    indices = []
    for index, row in enumerate(report.object_rows):
        preview = report.previews.get(row["photo"])
        if preview is not None and preview.polygons.get(row["object"]):
            indices.append(index)
    return indices


def _sort_indices(indices: Iterable[int], rows: Sequence[Row], column: str) -> list[int]:
    """Sort row indices by ascending value of `column`, and drop those whose cell is empty."""
    valid_indices = [index for index in indices if rows[index][column] is not None]
    return sorted(valid_indices, key=lambda index: rows[index][column])


def _build_defect_galleries(report: ReportData, croppable_indices: set[int]) -> list[_Gallery]:
    """Each gallery starts with the least severe objects, because those are the ones that put a rate in dispute."""
    length_column = report.job.get_size_column("length")
    indices_by_defect = _group_by_defect(report)
    galleries = []
    for defect in report.job.defects:
        column = defect.severity_column or length_column
        indices = [index for index in indices_by_defect[defect.name] if index in croppable_indices]
        indices = _sort_indices(indices, report.object_rows, column)
        if column == length_column:
            indices.reverse()
            order_description = "longest first"
        else:
            order_description = f"lowest {format_heading(column).lower()} first"
        galleries.append(_Gallery(defect.name.capitalize(), indices, column, order_description))
    return galleries


def build_galleries(report: ReportData, columns: Sequence[str]) -> list[Row]:
    """List the non-empty galleries of crops: each defect, the flagged objects, the longest and the shortest.

    Args:
        report: the lot's tables.
        columns: the columns of the page's object table.

    Returns:
        For each gallery, its `title`, the indices of its objects as `rows`, the index in `columns` of its captions as
        `column`, and a description of its `order`.
    """
    rows = report.object_rows
    croppable_indices = _find_croppable_indices(report)
    galleries = _build_defect_galleries(report, set(croppable_indices))

    flagged_indices = [index for index in croppable_indices if rows[index]["flags"]]
    flagged_indices = _sort_indices(flagged_indices, rows, "cut_by_edge")
    galleries.append(_Gallery("Flagged", flagged_indices, "flags", "those cut by the edge last"))

    length_column = report.job.get_size_column("length")
    untruncated_indices = [index for index in croppable_indices if not rows[index]["cut_by_edge"]]
    ascending_indices = _sort_indices(untruncated_indices, rows, length_column)
    descending_indices = ascending_indices[::-1]
    galleries.append(_Gallery("Longest", descending_indices[:EXTREME_OBJECT_COUNT], length_column, "longest first"))
    galleries.append(_Gallery("Shortest", ascending_indices[:EXTREME_OBJECT_COUNT], length_column, "shortest first"))

    return [
        {
            "title": gallery.title,
            "rows": gallery.row_indices,
            "column": columns.index(gallery.caption_column),
            "order": gallery.order_description,
        }
        for gallery in galleries
        if gallery.row_indices
    ]
