"""Writes results.xlsx: the tables of a lot, and the method that produced them."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.format import Format
from xlsxwriter.worksheet import Worksheet

from d2agri.reporting.report_data import ReportData
from d2agri.reporting.tables import collect_columns, round_values
from d2agri.results import Row

# Excel's limits on the rows below a sheet's header, and on the characters in a cell.
MAX_ROWS_PER_SHEET = 1_048_575
MAX_CELL_LENGTH = 32_767
TRUNCATED_CELL_LENGTH = 32_000

# A column's width and alignment are chosen from this many rows.
LAYOUT_SAMPLE_ROW_COUNT = 100
# Widths in characters.
MIN_CONTENT_WIDTH = 4
COLUMN_PADDING = 6
MAX_COLUMN_WIDTH = 76

DEFAULT_FLOAT_FORMAT = "0.00"
FLOAT_FORMATS_BY_COLUMN = {"value": "General", "mm_per_px": "0.00000", "weight_g": "0.000"}
BOOLEAN_FORMAT = '"TRUE";"TRUE";"FALSE"'

# The keys of summary.json that the sheet "method" lists.
METHOD_KEYS = (
    "name",
    "date",
    "verdict",
    "passed",
    "complete",
    "version",
    "model",
    "min_score",
    "scale",
    "settings",
    "notes",
)


class _CellFormats(NamedTuple):
    """The formats of one column's cells, by the type of the value."""

    decimal: Format
    boolean: Format
    general: Format


def _flatten_summary_value(name: str, value: Any) -> Iterator[Row]:
    """Yield the rows of the sheet "method" for one value of the summary. Empty values have none."""
    if isinstance(value, dict):
        for key, nested_value in value.items():
            yield from _flatten_summary_value(f"{name}: {key}", nested_value)
    elif isinstance(value, list):
        if name == "notes":
            for note in value:
                yield {"item": "note", "value": note}
        elif value:
            yield {"item": name, "value": str(value)}
    elif value is not None:
        yield {"item": name, "value": value}


def _add_column(
    workbook: xlsxwriter.Workbook, sheet: Worksheet, column_index: int, column: str, rows: Sequence[Row]
) -> _CellFormats:
    """Set a column's width, write its header, and return the formats of its cells."""
    values = [row[column] for row in rows[:LAYOUT_SAMPLE_ROW_COUNT] if row.get(column) is not None]
    texts = [value for value in values if isinstance(value, str)]
    is_numeric = bool(values) and not texts
    alignment = {"align": "right", "indent": 2} if is_numeric else {"align": "left", "indent": 1}

    content_width = max(MIN_CONTENT_WIDTH, len(column), *map(len, texts))
    sheet.set_column(column_index, column_index, min(content_width + COLUMN_PADDING, MAX_COLUMN_WIDTH))
    sheet.write_string(0, column_index, column, workbook.add_format(alignment | {"bold": True, "bottom": 1}))

    float_format = FLOAT_FORMATS_BY_COLUMN.get(column, DEFAULT_FLOAT_FORMAT)
    return _CellFormats(
        decimal=workbook.add_format(alignment | {"num_format": float_format}),
        boolean=workbook.add_format(alignment | {"num_format": BOOLEAN_FORMAT}),
        general=workbook.add_format(alignment | {"num_format": "General"}),
    )


def _write_cell(sheet: Worksheet, row_index: int, column_index: int, value: Any, formats: _CellFormats) -> None:
    if isinstance(value, float):
        sheet.write_number(row_index, column_index, round_values(value), formats.decimal)
    elif isinstance(value, bool):
        sheet.write_boolean(row_index, column_index, value, formats.boolean)
    elif isinstance(value, str) and value:
        text = value.encode(errors="backslashreplace").decode()
        if len(text) > MAX_CELL_LENGTH:
            text = text[:TRUNCATED_CELL_LENGTH] + " [cut]"
        # Unlike `write`, this never interprets the text as a formula or a URL.
        sheet.write_string(row_index, column_index, text, formats.general)
    elif value is not None:
        sheet.write(row_index, column_index, value, formats.general)


def _add_sheet(workbook: xlsxwriter.Workbook, name: str, rows: Sequence[Row], columns: Sequence[str]) -> None:
    sheet = workbook.add_worksheet(name)
    column_formats = [_add_column(workbook, sheet, index, column, rows) for index, column in enumerate(columns)]
    for row_index, row in enumerate(rows, start=1):
        for column_index, column in enumerate(columns):
            _write_cell(sheet, row_index, column_index, row.get(column), column_formats[column_index])
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(rows), len(columns) - 1)


def _add_table(workbook: xlsxwriter.Workbook, name: str, rows: Sequence[Row], columns: Sequence[str]) -> None:
    """Add the sheet `name`. Rows beyond the limit of a sheet continue on "NAME 2", "NAME 3" and so on."""
    batches = batched(rows, MAX_ROWS_PER_SHEET, strict=False)
    _add_sheet(workbook, name, next(batches, ()), columns)
    for sheet_number, batch in enumerate(batches, start=2):
        _add_sheet(workbook, f"{name} {sheet_number}", batch, columns)


def write_workbook(path: Path, report: ReportData) -> None:
    """Write the sheets "samples", "photos", "objects" and "method" to `path`.

    Raises:
        OSError: if the file cannot be written.
    """
    method_rows = [row for key in METHOD_KEYS for row in _flatten_summary_value(key, report.summary.get(key))]
    try:
        with (
            # It shares the directory and name prefix of `path`, so that one cleanup removes both after a kill.
            tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as temporary_directory,
            xlsxwriter.Workbook(
                path, {"constant_memory": True, "use_zip64": True, "tmpdir": temporary_directory}
            ) as workbook,
        ):
            _add_table(workbook, "samples", report.sample_rows, collect_columns(report.sample_rows, ["sample"]))
            _add_table(workbook, "photos", report.image_rows, collect_columns(report.image_rows, ["photo"]))
            _add_table(workbook, "objects", report.object_rows, report.object_columns)
            _add_table(workbook, "method", method_rows, ["item", "value"])
    except FileCreateError as error:
        # XlsxWriter wraps the OSError.
        raise error.args[0] from None
