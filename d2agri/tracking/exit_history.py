"""The objects that have left the frame at one end of the belt, and that return in reverse order if it reverses."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from d2agri.tracking.track import Observation, Sighting, Track

# Earlier exits are only counted, which bounds the memory.
MAX_EXIT_RECORDS = 512
# The limits of a returning object's deviation. Positions are in object sizes.
MAX_LATERAL_ERROR = 0.6
MAX_LONGITUDINAL_ERROR = 1.0
MAX_SIZE_RATIO = 1.4
# The error of the odometry, as a fraction of the path length.
MAX_ODOMETRY_ERROR = 0.25
# An object that is late by this many times the longitudinal limit has been taken off the belt.
MIN_OVERDUE_ERROR = 2
# The cost of skipping one more recent record, where a deviation at its limit costs 1.
RANK_COST = 0.02


@dataclass(frozen=True, eq=False, slots=True)
class ExitRecord[T: Observation]:
    """An object outside the frame.

    Attributes:
        number: None if it was recognized by the count of evicted records only.
        sighting: its last untruncated observation, if it had any.
        suspended_track: its track, unless it has been reported.
    """

    number: int | None
    sighting: Sighting
    suspended_track: Track[T] | None


class ExitHistory[T: Observation]:
    """The objects beyond one end of the frame, the most recent exit last."""

    def __init__(self) -> None:
        self._records: deque[ExitRecord[T]] = deque()
        self._evicted_count = 0

    def __len__(self) -> int:
        return len(self._records) + self._evicted_count

    def push(self, record: ExitRecord[T]) -> list[Track[T]]:
        """Add a record, and return the suspended track of the one that it evicts, if any."""
        self._records.append(record)
        if len(self._records) <= MAX_EXIT_RECORDS:
            return []
        self._evicted_count += 1
        return _get_suspended_tracks([self._records.popleft()])

    def pop_match(self, sighting: Sighting, outward: np.ndarray) -> ExitRecord[T] | None:
        """Remove and return the record of an object that has entered at this end, or None if it is a new object.

        Args:
            outward: (2,) the unit vector from the frame towards this end.
        """
        costs = {
            record: _compute_match_cost(record.sighting, sighting, outward) + RANK_COST * rank
            for rank, record in enumerate(reversed(self._records))
        }
        best_record = min(costs, key=costs.__getitem__, default=None)
        if best_record is not None and costs[best_record] < math.inf:
            self._records.remove(best_record)
            return best_record
        if self._evicted_count:
            self._evicted_count -= 1
            return ExitRecord(None, sighting, None)
        return None

    def remove_overdue(self, sighting: Sighting, outward: np.ndarray) -> list[Track[T]]:
        """Forget the objects that would have returned well before `sighting`, and return their suspended tracks."""
        overdue_records = [
            record
            for record in self._records
            if _compute_longitudinal_error(record.sighting, sighting, outward) > MIN_OVERDUE_ERROR
        ]
        for record in overdue_records:
            self._records.remove(record)
        return _get_suspended_tracks(overdue_records)

    def clear(self) -> list[Track[T]]:
        """Forget all objects, and return their suspended tracks."""
        tracks = _get_suspended_tracks(list(self._records))
        self._records.clear()
        self._evicted_count = 0
        return tracks


def _get_suspended_tracks[T: Observation](records: list[ExitRecord[T]]) -> list[Track[T]]:
    return [record.suspended_track for record in records if record.suspended_track is not None]


def _compute_longitudinal_error(earlier: Sighting, later: Sighting, outward: np.ndarray) -> float:
    """Return by how many tolerances `later` is further out than the odometry predicts, or 0 if that is unknown."""
    if later.odometry.unmeasured_count > earlier.odometry.unmeasured_count:
        return 0.0
    predicted_center = earlier.center + later.odometry.position - earlier.odometry.position
    path_length = later.odometry.path_length - earlier.odometry.path_length
    tolerance = MAX_LONGITUDINAL_ERROR * max(earlier.size, later.size) + MAX_ODOMETRY_ERROR * path_length
    return float((later.center - predicted_center) @ outward / tolerance)


def _compute_match_cost(earlier: Sighting, later: Sighting, outward: np.ndarray) -> float:
    """Return the sum of the squared deviations relative to their limits, or infinity if one exceeds its limit."""
    offset_x, offset_y = later.center - earlier.center
    lateral_offset = offset_x * outward[1] - offset_y * outward[0]
    errors = [
        lateral_offset / (MAX_LATERAL_ERROR * max(earlier.size, later.size)),
        _compute_longitudinal_error(earlier, later, outward),
    ]
    if not earlier.is_truncated and not later.is_truncated:
        # The mask of an object at the edge may stop short of it, so a different size never rules a match out.
        errors.append(min(abs(math.log(later.size / earlier.size, MAX_SIZE_RATIO)), 1))
    if any(abs(error) > 1 for error in errors):
        return math.inf
    return sum(error**2 for error in errors)
