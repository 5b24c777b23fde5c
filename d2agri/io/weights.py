"""Parsing of a table's weight column: the unit in its heading, and numbers in any locale."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from d2agri.io.spreadsheets import format_cell, normalize_text

GRAMS_BY_UNIT = {
    **dict.fromkeys(
        ["g", "gm", "gms", "gr", "gram", "grams", "gramm", "gramme", "grammes", "gramos", "gramas", "grammi", "克"], "1"
    ),
    **dict.fromkeys(["kg", "kgs", "kilogram", "kilograms", "кг", "千克", "公斤"], "1000"),
    **dict.fromkeys(["mg", "milligram", "milligrams", "мг", "毫克"], "0.001"),
    **dict.fromkeys(["oz", "ounce", "ounces"], "28.349523125"),
    **dict.fromkeys(["lb", "lbs", "pound", "pounds"], "453.59237"),
}
WEIGHT_WORDS = {
    "weight", "weights", "wt", "wgt", "mass",
    "gewicht", "masse", "poids", "peso", "massa", "masa", "масса", "重量", "质量", "重さ",
}  # fmt: skip
# Words that leave the meaning of a heading unchanged. Any other, such as "dry", "tare" or "1000", may change it.
NEUTRAL_WORDS = {"sample", "total", "net", "of", "the", "in", "en"}
# Matches within a word too, as in "sampleweight" and "Probengewicht".
WEIGHT_STEM_PATTERN = re.compile("weight|gewicht|重")

MISSING_VALUE_MARKERS = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "nan", "null", "none"}
QUANTITY_PATTERN = re.compile(
    r"\+?(?P<mantissa>[\d.,' ]*\d[.,]?)(?P<exponent>e[-+]?\d{1,3})? ?(?P<unit>[^\W\d]*)",
)
# Numbers whose thousands separator is unambiguous.
GROUPED_NUMBER_PATTERNS = (
    # A space or an apostrophe: "1 234", "1'234.5".
    re.compile(r"\d{1,3}(?:(?P<separator>[ '])\d{3})+(?:[.,]\d+)?"),
    # A point or a comma, followed by the other one as the decimal separator: "1.234,5", "1,234.5".
    re.compile(r"\d{1,3}(?:(?P<separator>[.,])\d{3})+(?!(?P=separator))[.,]\d+"),
)
PLAIN_NUMBER_PATTERN = re.compile(r"\d*(?P<separator>[.,]?)\d*")
# "1,234" and "1.234" may have a decimal or a thousands separator.
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class _Quantity(NamedTuple):
    value: Decimal  # with `separator` read as the decimal separator
    unit: str  # empty if the cell names none
    separator: str  # ".", "," or ""
    is_ambiguous: bool  # whether `separator` may group thousands instead


def split_heading(heading: object) -> list[str]:
    """Return the words of `heading` in lower case: "NetWeight (g)" has "net", "weight" and "g"."""
    text = unicodedata.normalize("NFKC", normalize_text(format_cell(heading)))
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text)
    return re.findall(r"[^\W_]+", text.casefold())


def parse_weight_heading(heading: object) -> str | None:
    """Return the key of `GRAMS_BY_UNIT` if `heading` denotes the weight of the whole sample in that unit."""
    words = [word for word in split_heading(heading) if word not in NEUTRAL_WORDS]
    other_words = [word for word in words if word not in WEIGHT_WORDS]
    if len(other_words) != 1 or other_words[0] not in GRAMS_BY_UNIT:
        return None
    (unit,) = other_words
    # An abbreviation alone, such as "G" or "Mg", has other meanings.
    if words == [unit] and len(unit) <= 3:
        return None
    return unit


def is_weight_related(heading: object) -> bool:
    """Return whether `heading` names any weight, or ends with a unit of weight that is not part of a ratio."""
    words = split_heading(heading)
    if not WEIGHT_WORDS.isdisjoint(words) or WEIGHT_STEM_PATTERN.search(" ".join(words)):
        return True
    has_final_unit = bool(words) and words[-1] in GRAMS_BY_UNIT
    is_ratio = "per" in words or (len(words) > 2 and "/" in str(heading))
    is_symbol = str(heading).strip() in ("G", "Mg")  # genotype, magnesium
    return has_final_unit and not is_ratio and not is_symbol


def _normalize_cell(cell: object) -> str:
    text = unicodedata.normalize("NFKC", normalize_text(format_cell(cell)))
    return text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").casefold()


def _remove_thousands_separators(text: str) -> str:
    for pattern in GROUPED_NUMBER_PATTERNS:
        match = pattern.fullmatch(text)
        if match:
            return text.replace(match["separator"], "")
    return text


def _parse_quantity(cell: object) -> _Quantity | None:
    """Parse a number with an optional unit. Return None for anything else."""
    match = QUANTITY_PATTERN.fullmatch(_normalize_cell(cell))
    if not match or (match["unit"] and match["unit"] not in GRAMS_BY_UNIT):
        return None
    mantissa = _remove_thousands_separators(match["mantissa"])
    number = PLAIN_NUMBER_PATTERN.fullmatch(mantissa)
    if not number:
        return None
    value = Decimal(mantissa.replace(",", ".") + (match["exponent"] or ""))
    # A workbook's numeric cell has no separator of its own.
    if not isinstance(cell, str):
        return _Quantity(value, "", "", is_ambiguous=False)
    is_ambiguous = bool(AMBIGUOUS_NUMBER_PATTERN.fullmatch(mantissa)) and not match["exponent"]
    return _Quantity(value, match["unit"], number["separator"], is_ambiguous)


def infer_decimal_separator(cells: Iterable[object], delimiter: str | None) -> str | None:
    """Infer how the ambiguous numbers of a column, such as "1.250", are to be read.

    Args:
        cells: the column, without its heading.
        delimiter: that of the text file, or None for a workbook.

    Returns:
        "." or ",", or None if the column has no evidence for either, or evidence for both.
    """
    quantities = [quantity for quantity in map(_parse_quantity, cells) if quantity]
    separators = {quantity.separator for quantity in quantities if not quantity.is_ambiguous} - {""}
    if separators:
        return separators.pop() if len(separators) == 1 else None
    if delimiter != ",":
        return None

    # Commas delimit files of the locales with a decimal point. An integer refutes that if its ratio to the
    # thousands reading is smaller than its ratio to the decimal one, as for "980" beside "1.250".
    integers = [quantity.value for quantity in quantities if not quantity.separator]
    ambiguous_values = [quantity.value for quantity in quantities if quantity.is_ambiguous]
    if integers and ambiguous_values and max(integers) > math.sqrt(1000) * float(min(ambiguous_values)):
        return None
    return "."


def parse_weight(cell: object, column_unit: str, decimal_separator: str | None) -> float | None:
    """Parse a cell of the weight column.

    Args:
        cell: a number, or a text that may name its own unit.
        column_unit: from `parse_weight_heading`.
        decimal_separator: from `infer_decimal_separator`. An ambiguous number with any other one is rejected.

    Returns:
        The positive weight in grams, or None if the cell marks a missing value.

    Raises:
        ValueError: the weight is invalid or ambiguous.
    """
    if _normalize_cell(cell) in MISSING_VALUE_MARKERS:
        return None
    text = format_cell(cell)
    quantity = _parse_quantity(cell)
    if quantity is None:
        raise ValueError(f"the weight {text!r} is not a plain number, such as 1234.5")
    if quantity.is_ambiguous and quantity.separator != decimal_separator:
        raise ValueError(
            f"the weight {text} may have a separator of decimals or thousands. "
            f"Write it as {quantity.value * 1000:.0f} or as {quantity.value}0"
        )
    weight_g = float(quantity.value * Decimal(GRAMS_BY_UNIT[quantity.unit or column_unit]))
    if not 0 < weight_g < math.inf:
        raise ValueError(f"the weight must be finite and above 0, got {text}")
    return weight_g
