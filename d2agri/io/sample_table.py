"""The table given by `--samples`, which assigns images to samples and gives each sample's weight."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from d2agri.errors import InputError
from d2agri.io import weights
from d2agri.io.spreadsheets import (
    ERROR_CELL_PATTERN,
    UNEVALUATED_FORMULA,
    Table,
    format_cell,
    normalize_text,
    read_candidate_tables,
)

# The keys are headings in lower case, with their words joined by underscores.
COLUMN_BY_HEADING = {
    "sample": "sample",
    "samples": "sample",
    "sample_id": "sample",
    "sample_name": "sample",
    "photo": "photo",
    "photos": "photo",
    "region": "region",
    "weight_g": "weight_g",
    "weight_grams": "weight_g",
    "mass_g": "weight_g",
}
HEADER_SEARCH_ROW_COUNT = 50
SUMMARY_ROW_NAMES = {"total", "sum"}


@dataclass
class SampleTableEntry:
    """The merged rows of one sample.

    Attributes:
        image_regions: (image name, region name) pairs, in which either name may be empty.
        weight_g: the weight of the whole sample in grams.
        extra_columns: the first non-empty value of each other column, by heading.
    """

    image_regions: list[tuple[str, str]] = field(default_factory=list)
    weight_g: float | None = None
    extra_columns: dict[str, str | float] = field(default_factory=dict)


class _Header(NamedTuple):
    """A row that has the heading `sample`."""

    table: Table
    row_index: int

    @property
    def cells(self) -> list[Any]:
        return self.table.rows[self.row_index]

    @property
    def known_columns(self) -> set[str]:
        """The columns that have a meaning to d2agri. Any heading that is related to weight counts as `weight_g`."""
        columns = {column for column in map(_match_known_column, self.cells) if column}
        if any(map(weights.is_weight_related, self.cells)):
            columns.add("weight_g")
        return columns


def read_sample_table(path: Path) -> dict[str, SampleTableEntry]:
    """Read a workbook or delimited text file with the column `sample`, and optionally `photo`, `region` and `weight_g`.

    Title rows above the header, empty rows, repeated headers and summary rows are skipped.

    Returns:
        The entries by sample name, in order of first appearance.

    Raises:
        InputError: the table is malformed or empty, or its sheet, its weight column or a weight is ambiguous.
    """
    header = _select_header(path, read_candidate_tables(path))
    table = header.table
    table_location = f"{path}, sheet {table.sheet_name!r}" if table.sheet_name else str(path)
    columns, weight_unit = _resolve_columns(table_location, header.cells)

    cells_by_location = {}
    for row_index in range(header.row_index + 1, len(table.rows)):
        row = table.rows[row_index]
        location = f"{table_location}, row {row_index + 1}"
        cell_by_column = dict(zip(columns, row, strict=False))
        if _are_cells_empty(row) or row == header.cells or _is_summary_row(cell_by_column):
            continue
        if not _are_cells_empty(row[len(columns) :]) or (table.delimiter == "," and _is_weight_split(row, columns)):
            raise InputError(f"{location}: more cells than column headings. Quote numbers that have a decimal comma.")
        _validate_no_error_cells(cell_by_column, location)
        cells_by_location[location] = cell_by_column
    if not cells_by_location:
        raise InputError(f"{table_location}: has no rows below its headings. Add a row for each sample.")

    weight_cells = [cell_by_column.get("weight_g", "") for cell_by_column in cells_by_location.values()]
    decimal_separator = weights.infer_decimal_separator(weight_cells, table.delimiter)
    entries: dict[str, SampleTableEntry] = {}
    first_spellings: dict[str, str] = {}
    for location, cell_by_column in cells_by_location.items():
        name = format_cell(cell_by_column.get("sample", ""))
        if not name:
            raise InputError(
                f"{location}: the sample has no name. Fill in `sample` in every row, and do not merge cells."
            )
        name = first_spellings.setdefault(normalize_text(name), name)
        try:
            weight_g = weights.parse_weight(cell_by_column.get("weight_g", ""), weight_unit, decimal_separator)
            _merge_row(entries.setdefault(name, SampleTableEntry()), cell_by_column, weight_g)
        except ValueError as error:
            raise InputError(f"{location}: {error}.") from error
    return entries


def _merge_row(entry: SampleTableEntry, cell_by_column: dict[str, Any], weight_g: float | None) -> None:
    """Add one row to the `entry` of its sample, and raise `ValueError` if their weights differ."""
    if weight_g is not None:
        if entry.weight_g not in (None, weight_g):
            raise ValueError(
                f"sample {format_cell(cell_by_column['sample'])} has two weights, {entry.weight_g} and {weight_g}. "
                "Give the weight of the whole sample"
            )
        entry.weight_g = weight_g
    image_name = format_cell(cell_by_column.get("photo", ""))
    region_name = format_cell(cell_by_column.get("region", ""))
    if image_name or region_name:
        entry.image_regions.append((image_name, region_name))
    # The right operand wins, so the values of earlier rows are kept.
    entry.extra_columns = _get_extra_columns(cell_by_column) | entry.extra_columns


def _get_extra_columns(cell_by_column: dict[str, Any]) -> dict[str, str | float]:
    """Return the non-empty cells of the columns that have a heading, but no meaning to d2agri."""
    extra_columns = {}
    for column, cell in cell_by_column.items():
        if not column or column in COLUMN_BY_HEADING.values():
            continue
        value = cell if isinstance(cell, float) else format_cell(cell)
        if value != "":
            extra_columns[column] = value
    return extra_columns


def _are_cells_empty(cells: list[Any]) -> bool:
    return not any(format_cell(cell) for cell in cells)


def _is_summary_row(cell_by_column: dict[str, Any]) -> bool:
    sample_name = format_cell(cell_by_column.get("sample", ""))
    return sample_name.casefold() in SUMMARY_ROW_NAMES and not format_cell(cell_by_column.get("photo", ""))


def _is_weight_split(row: list[str], columns: list[str]) -> bool:
    """Return whether an unquoted comma in the weight has shifted the further cells of `row` by one column."""
    if "weight_g" not in columns:
        return False
    index = columns.index("weight_g")
    if len(row) < index + 2 or not (row[index].isdecimal() and row[index + 1].isdecimal()):
        return False
    return len(row) > len(columns) or not columns[index + 1]


def _validate_no_error_cells(cell_by_column: dict[str, Any], location: str) -> None:
    """Reject errors in the known columns. Those of other columns are copied as text."""
    for column, cell in cell_by_column.items():
        if column not in COLUMN_BY_HEADING.values():
            continue
        if cell == UNEVALUATED_FORMULA:
            raise InputError(
                f"{location}: {column} is a formula without a result. "
                "Open the workbook in a spreadsheet program, correct any error, and save it."
            )
        if ERROR_CELL_PATTERN.fullmatch(format_cell(cell)):
            raise InputError(f"{location}: {column} is the error {format_cell(cell)}. Correct or clear the cell.")


def _match_known_column(heading: object) -> str | None:
    """Return the column that `heading` denotes, ignoring case and punctuation: "Weight (g)" is "weight_g"."""
    return COLUMN_BY_HEADING.get("_".join(weights.split_heading(heading)))


def _find_header(table: Table) -> _Header | None:
    """Find the first of the rows that have `sample` and the most known columns."""
    headers = [
        _Header(table, row_index)
        for row_index, row in enumerate(table.rows[:HEADER_SEARCH_ROW_COUNT])
        if "sample" in map(_match_known_column, row)
    ]
    return max(headers, key=lambda header: len(header.known_columns), default=None)


def _select_header(path: Path, tables: list[Table]) -> _Header:
    """Select the delimiter of a text file, or the sheet of a workbook."""
    headers = [header for header in map(_find_header, tables) if header]
    if not headers:
        raise InputError(f"{path}: needs a column headed `sample`. The columns `photo` and `weight_g` are optional.")
    if headers[0].table.delimiter:
        return max(headers, key=lambda header: (len(header.known_columns), len(header.cells)))

    visible_headers = [header for header in headers if not header.table.is_hidden]
    if not visible_headers:
        raise InputError(f"{path}: only the hidden sheet {headers[0].table.sheet_name!r} has a column headed `sample`.")
    candidates = [header for header in visible_headers if len(header.known_columns) > 1] or visible_headers
    if all(header.table.rows == candidates[0].table.rows for header in candidates):
        return candidates[0]
    has_weights = any("weight_g" in header.known_columns for header in candidates)
    for header in candidates:
        if header.table.is_active and ("weight_g" in header.known_columns or not has_weights):
            return header
    sheet_names = " and ".join(repr(header.table.sheet_name) for header in candidates)
    raise InputError(f"{path}: the sheets {sheet_names} have different sample tables. Hide all but one of them.")


def _resolve_columns(location: str, headings: list[Any]) -> tuple[list[str], str]:
    """Return the name of each column, which is its heading unless it is a known one, and the unit of the weights."""
    columns = [_match_known_column(heading) or format_cell(heading) for heading in headings]
    for column in columns:
        if column and columns.count(column) > 1:
            raise InputError(f"{location}: duplicate column {column!r}. Rename or remove one.")
    related_columns = [column for column in columns if weights.is_weight_related(column)]
    if "weight_g" in columns or not related_columns:
        return columns, "g"

    unit_by_column = {column: unit for column in related_columns if (unit := weights.parse_weight_heading(column))}
    if len(unit_by_column) != 1:
        candidate_names = " or ".join(map(repr, unit_by_column or related_columns))
        raise InputError(
            f"{location}: cannot tell whether the column {candidate_names} is the weight of the whole sample, or in "
            "which unit. If it is that weight in grams, rename it weight_g; otherwise add an empty column weight_g."
        )
    weight_column, unit = unit_by_column.popitem()
    columns[columns.index(weight_column)] = "weight_g"
    return columns, unit
