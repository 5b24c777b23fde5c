"""Rounds result rows, and serializes them as CSV."""

import codecs
import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from d2agri.results import Row

# Spreadsheet programs evaluate a cell that starts with one of these as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def round_values(value: Any) -> Any:
    """Round the floats in a value, recursively through dicts and lists, and convert NumPy scalars to Python's.

    A float gets three decimals or, if its magnitude is below 1, six significant digits.
    """
    if isinstance(value, float):
        if abs(value) >= 1:
            return round(float(value), 3)
        return float(f"{value:.6g}")
    if isinstance(value, dict):
        return {key: round_values(element) for key, element in value.items()}
    if isinstance(value, list):
        return [round_values(element) for element in value]
    if isinstance(value, np.generic):
        return value.item()
    return value


def collect_columns(rows: Sequence[Row], leading_columns: Sequence[str] = ()) -> list[str]:
    """Return `leading_columns`, followed by the other columns of `rows` in order of first occurrence."""
    row_columns = [column for row in rows for column in row]
    return list(dict.fromkeys([*leading_columns, *row_columns]))


def _to_csv_value(value: Any) -> Any:
    value = round_values(value)
    if isinstance(value, float):  # most cells
        return value
    if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES):
        return "'" + value
    if isinstance(value, bool):
        return "true" if value else "false"
    return value


def encode_csv_rows(rows: Iterable[Row], columns: Sequence[str]) -> bytes:
    """Encode the `columns` of `rows` as UTF-8 CSV without a header. Floats are rounded, and formulas are escaped."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        writer.writerow([_to_csv_value(row.get(column)) for column in columns])
    return buffer.getvalue().encode(errors="backslashreplace")


def to_csv(rows: Sequence[Row], leading_columns: Sequence[str] = ()) -> bytes:
    """Encode a CSV file with a header.

    Args:
        rows: each may lack some columns.
        leading_columns: these come first, and are written even if no row has them.
    """
    columns = collect_columns(rows, leading_columns)
    header = {column: column for column in columns}
    # Without the byte order mark, Excel decodes non-ASCII text incorrectly.
    return codecs.BOM_UTF8 + encode_csv_rows([header, *rows], columns)
