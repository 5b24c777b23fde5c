"""Reading of workbooks and delimited text files as rows of cells."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from d2agri.errors import InputError
from d2agri.io.workbook_xml import CellIndex, read_workbook_state
from d2agri.utils.filesystem import read_text

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
DELIMITERS = (",", ";", "\t", "|")
MAX_TABLE_BYTES = 50_000_000

# The text of a cell whose formula has no result.
UNEVALUATED_FORMULA = "#UNEVALUATED!"
# Excel's errors in any language, such as "#REF!", "#NAME?" and "#BEZUG!", and LibreOffice's, such as "Err:502".
ERROR_CELL_PATTERN = re.compile(r"#[^\s#]+[!?]|#N/[AD]|#NV|#GETTING_DATA|Err:\d{3}")


class Table(NamedTuple):
    """One sheet of a workbook, or a text file that is split at one delimiter.

    Attributes:
        rows: the cells. Those of a text file are strings; a workbook's may also be numbers, booleans and dates. An
            error cell is a string that matches `ERROR_CELL_PATTERN`.
        delimiter: None for a sheet.
        sheet_name: None for a text file.
        is_hidden: whether the sheet is hidden.
        is_active: whether the workbook is known to open on this sheet.
    """

    rows: list[list[Any]]
    delimiter: str | None = None
    sheet_name: str | None = None
    is_hidden: bool = False
    is_active: bool = False


def read_candidate_tables(path: Path) -> list[Table]:
    """Read every table that the file at `path` may represent. The caller selects one by its header.

    Returns:
        One table per sheet for a workbook, and one per entry of `DELIMITERS` for a text file.

    Raises:
        InputError: the file is too large or malformed.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: exceeds the size limit of {MAX_TABLE_BYTES // 10**6} MB for a table.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path)
    return _read_delimited_text(path)


def _read_workbook(path: Path) -> list[Table]:
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

    tables = []
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            state = read_workbook_state(path)
            for metadata in workbook.sheets_metadata:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                # Leading empty rows are kept, so that row numbers in error messages match the sheet.
                stored_rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                rows = [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in stored_rows]
                _mark_unevaluated_cells(rows, state.unevaluated_cells.get(metadata.name, []))
                table = Table(
                    rows,
                    sheet_name=metadata.name,
                    is_hidden=metadata.visible != SheetVisibleEnum.Visible,
                    is_active=metadata.name == state.active_sheet_name,
                )
                tables.append(table)
    except (CalamineError, BadZipFile, ParseError, KeyError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as a workbook ({error}).") from error
    return tables


def _mark_unevaluated_cells(rows: list[list[Any]], cell_indices: list[CellIndex]) -> None:
    """Write `UNEVALUATED_FORMULA` into the empty cells at `cell_indices`, extending `rows` as needed."""
    for row_index, column_index in cell_indices:
        rows.extend([] for _ in range(row_index + 1 - len(rows)))
        row = rows[row_index]
        row.extend([""] * (column_index + 1 - len(row)))
        row[column_index] = row[column_index] or UNEVALUATED_FORMULA


def _read_delimited_text(path: Path) -> list[Table]:
    text = read_text(path)
    tables = []
    try:
        for delimiter in DELIMITERS:
            lines = io.StringIO(text, newline=None)
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
            tables.append(Table(rows, delimiter))
    except csv.Error as error:
        raise InputError(f"{path}: cannot be read as CSV ({error}).") from error
    return tables


def format_cell(cell: object) -> str:
    """Return the stripped text of `cell`. An integral float has no decimals, since workbooks store "7" as 7.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).strip()


def normalize_text(text: str) -> str:
    """Return a form that is equal for texts that look identical.

    Accents are composed, each run of whitespace becomes one space, and invisible format characters are removed.
    """
    visible_text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFC", visible_text).split())
