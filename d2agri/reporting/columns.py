"""Display formats of table columns: a readable heading, and one decimal count for the whole column."""

import math
import re
from collections.abc import Sequence
from typing import Any

from d2agri.reporting.tables import collect_columns
from d2agri.results import Row

UNIT_SYMBOLS = {"mm": "mm", "mm2": "mm²", "px": "px", "px2": "px²", "deg": "°", "g": "g", "percent": "%"}
# The prefix of a heading, by the suffix of the column name.
STATISTIC_PREFIXES = {"mean": "mean", "sd": "SD of"}
# Headings that cannot be derived from the column name.
HEADING_OVERRIDES = {
    "lab_l": "L*",
    "lab_a": "a*",
    "lab_b": "b*",
    "mm_per_px": "mm per pixel",
    "percent": "%",
    "percent_by_area": "% by area",
    "low_95": "95% interval from",
    "high_95": "to",
    "low_95_by_area": "95% interval from",
    "high_95_by_area": "to",
    "n": "Objects",
    "sd": "SD",
    "p10": "10th percentile",
    "p90": "90th percentile",
}
# Matches the columns of percentages, pixels, angles and colors, whose second decimal is not significant.
ONE_DECIMAL_PATTERN = re.compile(r"%|percent|_95|^limit$|^AP|^(precision|recall|f1)$|(?<!_per)_px|_deg|^lab_")
MAX_DECIMAL_COUNT = 6
# In characters. A longer cell may wrap.
MAX_UNWRAPPED_LENGTH = 20
# The CSS class of a cell, by its column and value.
OUTCOME_CSS_CLASSES: dict[tuple[str, Any], str] = {
    ("result", "pass"): "good",
    ("result", "fail"): "bad",
    ("passed", True): "good",
    ("passed", False): "bad",
}


def get_unit_symbol(column: str) -> str:
    """Return the unit in a column name, such as "mm²" for `area_mm2`, or "" if it has none."""
    for word in column.split("_")[1:]:
        if word in UNIT_SYMBOLS:
            return UNIT_SYMBOLS[word]
    return ""


def format_heading(column: str) -> str:
    """Return the heading of a column, such as "Mean length (mm)" for `length_mm_mean`.

    A name that contains a space is already readable, and is only capitalized.
    """
    if column in HEADING_OVERRIDES:
        return HEADING_OVERRIDES[column]

    base_column, _, suffix = column.rpartition("_")
    if " " in column:
        heading = column
    elif base_column and suffix in STATISTIC_PREFIXES:
        base_heading = format_heading(base_column)
        if base_column not in HEADING_OVERRIDES:
            base_heading = base_heading[0].lower() + base_heading[1:]
        heading = f"{STATISTIC_PREFIXES[suffix]} {base_heading}"
    else:
        first_word, *other_words = column.split("_")
        other_words = [word for word in other_words if word not in UNIT_SYMBOLS]
        heading = " ".join([first_word, *other_words])
        unit_symbol = get_unit_symbol(column)
        if unit_symbol:
            heading += f" ({unit_symbol})"
    return heading[:1].upper() + heading[1:]


def _choose_decimal_count(column: str, numbers: Sequence[float]) -> int:
    if not any(isinstance(number, float) for number in numbers):
        return 0
    max_magnitude = max(map(abs, numbers))
    if ONE_DECIMAL_PATTERN.search(column) or max_magnitude >= 1000:
        return 1
    if 0 < max_magnitude < 1 and column != "score":
        # The largest value gets three significant digits.
        return min(2 - math.floor(math.log10(max_magnitude)), MAX_DECIMAL_COUNT)
    return 2


def describe_columns(rows: Sequence[Row], columns: Sequence[str]) -> list[Row]:
    """Choose the display format of each column.

    Args:
        rows: the table, whose values determine the decimal counts.
        columns: the names of the columns to describe.

    Returns:
        For each column, its `name`, `heading`, `unit`, `is_number` and `decimals`.
    """
    descriptions = []
    for column in columns:
        values = [row.get(column) for row in rows]
        numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
        descriptions.append(
            {
                "name": column,
                "heading": format_heading(column),
                "unit": get_unit_symbol(column),
                "is_number": bool(numbers),
                "decimals": _choose_decimal_count(column, numbers),
            }
        )
    return descriptions


def get_display_values(row: Row, column_descriptions: Sequence[Row]) -> list[Any]:
    """Return a row's values for a page's script, rounded to the decimals that the page displays.

    Args:
        row: the values by column name.
        column_descriptions: the result of `describe_columns`, which also determines the order.
    """
    values = []
    for description in column_descriptions:
        value = row.get(description["name"])
        if isinstance(value, float):
            value = round(value, description["decimals"])
        values.append(value)
    return values


def _format_cell(value: Any, column_description: Row) -> Row:
    if value is None:
        text = ""
    elif isinstance(value, bool):
        text = "yes" if value else "no"
    elif isinstance(value, int | float):
        text = f"{value:z.{column_description['decimals']}f}"
    else:
        text = str(value)

    css_classes = []
    if not column_description["is_number"]:
        css_classes.append("text")
        css_classes.append(OUTCOME_CSS_CLASSES.get((column_description["name"], value), ""))
    if len(text) > MAX_UNWRAPPED_LENGTH:
        css_classes.append("long")
    return {"text": text, "style": " ".join(css_classes)}


def format_table(rows: Sequence[Row]) -> dict[str, Any]:
    """Format a table for a template.

    Returns:
        `columns`, the result of `describe_columns`, and `rows`, each a list of cells. A cell has its `text`, and its
        CSS classes as `style`.
    """
    descriptions = describe_columns(rows, collect_columns(rows))
    formatted_rows = []
    for row in rows:
        formatted_rows.append([_format_cell(row.get(description["name"]), description) for description in descriptions])
    return {"columns": descriptions, "rows": formatted_rows}
