"""Merging of the observations of one tracked object into one result."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results import InstanceResult
from d2agri.results.instance_result import InstanceSize, PixelSize


def _merge_values(values: Iterable[Any]) -> Any:
    """Return the median of floats or the mode of other values, ignoring None."""
    known_values = [value for value in values if value is not None]
    if not known_values:
        return None
    if isinstance(known_values[0], float):
        return float(np.median(known_values))
    return Counter(known_values).most_common(1)[0][0]


def _merge_vectors(vectors: Iterable[Sequence[float] | None]) -> tuple[float, ...] | None:
    """Return the element-wise median, ignoring None."""
    known_vectors = [vector for vector in vectors if vector is not None]
    if not known_vectors:
        return None
    return tuple(np.median(known_vectors, axis=0).tolist())


def merge_observations(observations: Sequence[InstanceResult]) -> InstanceResult:
    """Merge the results of one object in several frames.

    Observations that the edge cuts, or that have no scale, are used only if there are no others. Measurements are
    merged by their median and categories by their mode. A flag stays if at least half of the observations have it.
    The center, box and angle describe a single frame, so they are those of the middle observation.
    """
    for flag in (QualityFlag.CUT_BY_EDGE, QualityFlag.NO_SCALE):
        unflagged_observations = [instance for instance in observations if flag not in instance.quality_flags]
        observations = unflagged_observations or observations

    middle_observation = observations[len(observations) // 2]
    size = _merge_vectors(instance.size for instance in observations)
    pixel_size = _merge_vectors(instance.pixel_size for instance in observations)
    flag_counts = Counter(flag for instance in observations for flag in instance.quality_flags)
    return replace(
        middle_observation,
        detection_index=None,
        class_name=_merge_values(instance.class_name for instance in observations),
        score=_merge_values(instance.score for instance in observations),
        size=None if size is None else InstanceSize(*size),
        pixel_size=None if pixel_size is None else PixelSize(*pixel_size),
        color=_merge_vectors(instance.color for instance in observations),
        quality_flags=frozenset(flag for flag, count in flag_counts.items() if 2 * count >= len(observations)),
        region=_merge_values(instance.region for instance in observations),
        grades={
            column: _merge_values(instance.grades[column] for instance in observations)
            for column in middle_observation.grades
        },
    )
