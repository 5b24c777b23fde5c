"""What calamine does not expose of xlsx and ods workbooks: the active sheet, and unevaluated formulas."""

import posixpath
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

CELL_REFERENCE_PATTERN = re.compile(r"(?P<column>[A-Z]+)(?P<row>\d+)")
ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
ODS_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
ODS_CONFIG = "{urn:oasis:names:tc:opendocument:xmlns:config:1.0}"
ODS_CALC_EXTENSION = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"

# The zero-based (row, column) of a cell.
type CellIndex = tuple[int, int]


class WorkbookState(NamedTuple):
    """What a workbook stores besides its values.

    Attributes:
        active_sheet_name: the sheet on which the workbook opens, if it is known.
        unevaluated_cells: by sheet name, the cells that have a formula but no result. Libraries that write workbooks
            do not evaluate formulas.
    """

    active_sheet_name: str | None
    unevaluated_cells: dict[str, list[CellIndex]]


def read_workbook_state(path: Path) -> WorkbookState:
    """Read the state of the workbook at `path`. That of the binary formats, xls and xlsb, is unknown and so empty.

    Raises:
        BadZipFile, KeyError, ValueError, ElementTree.ParseError: the workbook is malformed.
    """
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb"):
        return WorkbookState(None, {})
    with ZipFile(path) as archive:
        return _read_ods_state(archive) if suffix == ".ods" else _read_xlsx_state(archive)


def _read_xlsx_state(archive: ZipFile) -> WorkbookState:
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target_by_id = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    view = workbook.find("{*}bookViews/{*}workbookView")
    active_index = None if view is None else int(view.get("activeTab", 0))

    active_sheet_name = None
    unevaluated_cells = {}
    for sheet_index, sheet in enumerate(workbook.iterfind("{*}sheets/{*}sheet")):
        sheet_name = sheet.attrib["name"]
        if sheet_index == active_index:
            active_sheet_name = sheet_name
        # The namespace of the id differs between the transitional and the strict format.
        (relationship_id,) = [value for key, value in sheet.items() if key.endswith("}id")]
        member_name = posixpath.join("/xl", target_by_id[relationship_id]).lstrip("/")
        unevaluated_cells[sheet_name] = _find_unevaluated_xlsx_cells(archive, member_name)
    return WorkbookState(active_sheet_name, unevaluated_cells)


def _find_unevaluated_xlsx_cells(archive: ZipFile, member_name: str) -> list[CellIndex]:
    cell_indices = []
    row_index = -1
    with archive.open(member_name) as file:
        for _, row in ElementTree.iterparse(file):
            if not row.tag.endswith("}row"):
                continue
            # A row or a cell without a reference follows the previous one.
            row_index = int(row.get("r", row_index + 2)) - 1
            column_index = -1
            for cell in row.iterfind("{*}c"):
                reference = CELL_REFERENCE_PATTERN.fullmatch(cell.get("r", ""))
                column_index = _parse_column_index(reference["column"]) if reference else column_index + 1
                result = cell.findtext("{*}v")
                has_result = bool(result) or (result == "" and cell.get("t") == "str")
                if cell.find("{*}f") is not None and not has_result:
                    cell_indices.append((row_index, column_index))
            row.clear()
    return cell_indices


def _parse_column_index(letters: str) -> int:
    """Convert "A" to 0, and "AA" to 26."""
    column_number = 0
    for letter in letters:
        column_number = 26 * column_number + ord(letter) - ord("A") + 1
    return column_number - 1


def _read_ods_state(archive: ZipFile) -> WorkbookState:
    active_sheet_name = None
    if "settings.xml" in archive.namelist():
        settings = ElementTree.fromstring(archive.read("settings.xml"))
        active_sheet_name = settings.findtext(f".//*[@{ODS_CONFIG}name='ActiveTable']")
    content = ElementTree.fromstring(archive.read("content.xml"))
    unevaluated_cells = {
        table.get(f"{ODS_TABLE}name", ""): _find_unevaluated_ods_cells(table)
        for table in content.iter(f"{ODS_TABLE}table")
    }
    return WorkbookState(active_sheet_name, unevaluated_cells)


def _find_unevaluated_ods_cells(table: ElementTree.Element) -> list[CellIndex]:
    """Error cells are included, as LibreOffice stores an empty string as their value."""
    cell_indices = []
    row_index = 0
    for row in table.iter(f"{ODS_TABLE}table-row"):
        column_index = 0
        for cell in row:
            # A result that is an empty string has no value type, but an empty paragraph.
            has_result = f"{ODS_OFFICE}value-type" in cell.attrib or len(cell) > 0
            is_error = cell.get(f"{ODS_CALC_EXTENSION}value-type") == "error"
            if is_error or (f"{ODS_TABLE}formula" in cell.attrib and not has_result):
                cell_indices.append((row_index, column_index))
            column_index += int(cell.get(f"{ODS_TABLE}number-columns-repeated", 1))
        row_index += int(row.get(f"{ODS_TABLE}number-rows-repeated", 1))
    return cell_indices
