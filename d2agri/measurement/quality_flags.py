"""Per-instance warnings about the reliability of a measurement. docs/measuring.md gives the remedy for each."""

from enum import StrEnum, auto

import numpy as np


class QualityFlag(StrEnum):
    """The values appear in the `flags` column and in journals, so they never change."""

    CUT_BY_EDGE = auto()
    NO_SCALE = auto()
    BOX_ONLY = auto()
    NO_OUTLINE = auto()
    IN_PIECES = auto()
    ASSUMED_THICKNESS = auto()
    UNSURE_CLASS = auto()
    CLASS_FROM_SIZE = auto()
    OVEREXPOSED = auto()
    TOO_DARK = auto()
    LIGHT_GROUND = auto()
    COLOUR_CAST = auto()
    NO_COLOUR = auto()


# For each flag, an (N,) bool array: whether it applies to each of N instances.
type QualityFlagMasks = dict[QualityFlag, np.ndarray]
