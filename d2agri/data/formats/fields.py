"""Parsing and validation of the fields that all label formats have."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.errors import InputError

MAX_COORDINATE = 1e6
MIN_POLYGON_VERTICES = 3


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that malformed content causes into an `InputError` that names the file at `path`."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path}: the field {error} is missing.") from error
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}: malformed labels ({error}).") from error


def parse_points(values: Any) -> np.ndarray:
    """Convert a list of (x, y) pairs, or a flat list of alternating x and y, to a (K, 2) float array.

    Raises:
        ValueError: the number of values is odd, or one is not a number of magnitude below `MAX_COORDINATE`.
    """
    coordinates = np.array(values, float)
    is_in_range = np.abs(coordinates) < MAX_COORDINATE  # False for NaN
    if coordinates.size % 2 or not is_in_range.all():
        raise ValueError(f"coordinates must be pairs of numbers of magnitude below {MAX_COORDINATE:,.0f}")
    return coordinates.reshape(-1, 2)


def parse_class_name(value: Any) -> str:
    """Normalize the accents and whitespace of a class name, so that names that look identical are equal.

    Raises:
        ValueError: `value` is None or blank.
    """
    text = "" if value is None else str(value)
    words = unicodedata.normalize("NFC", text).replace("\0", "").split()
    if not words:
        raise ValueError("an object has no class name")
    return " ".join(words)


def parse_image_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Return a declared (height, width) as integers, or None if either is missing or not positive."""
    size = (round(float(height or 0)), round(float(width or 0)))
    return size if min(size) > 0 else None


def parse_score(value: Any) -> float:
    """Return a declared score, which may be 0, or 1 if there is none."""
    return 1.0 if value in (None, "") else float(value)
