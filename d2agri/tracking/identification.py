"""Numbering of objects, so that one that a reversing belt brings back into the frame counts once."""

import itertools

import numpy as np

from d2agri.tracking.belt import Belt
from d2agri.tracking.exit_history import ExitHistory, ExitRecord
from d2agri.tracking.track import Observation, Track

# An object that leaves the frame this many object sizes from where it appeared has been carried across.
MIN_CROSSING_DISTANCE = 2


class ObjectRegistry[T: Observation]:
    """Gives tracks their numbers, and decides when an ended track is reported.

    Args:
        belt: the belt that carries the tracks.
        first_number: the number of the first object.

    Attributes:
        object_count: the numbered objects so far.
        ambiguous_return_count: the objects that were taken for earlier ones after a reversal in an empty frame. A
            refilled tray that returns from the side where it left looks the same.
    """

    def __init__(self, belt: Belt, first_number: int) -> None:
        self.object_count = 0
        self.ambiguous_return_count = 0
        self._last_exit_end: int | None = None
        # The end at which the last object left, if the frame has been empty since that exit.
        self._unobserved_end: int | None = None
        self._belt = belt
        self._numbers = itertools.count(first_number)
        # By the end of the belt: 1 in the direction of its axis, and -1 against it.
        self._exit_histories = {1: ExitHistory[T](), -1: ExitHistory[T]()}
        self._finished_tracks: list[Track[T]] = []

    def identify_track(self, track: Track[T], is_final: bool) -> None:
        """Give a confirmed track a new number, or that of the object that has returned.

        Args:
            is_final: decide at once, even if later observations would make the comparison more reliable.
        """
        if track.is_identified or not track.is_confirmed:
            return
        record = None
        end = self._find_entry_end(track)
        if end is not None and self._exit_histories[end]:
            if not is_final and not self._is_ready_for_comparison(track):
                return
            if self._belt.is_confirmed:
                outward = end * self._belt.get_axis()
                record = self._exit_histories[end].pop_match(track.sighting, outward)
                self._finished_tracks += self._exit_histories[end].remove_overdue(track.sighting, outward)

        track.is_identified = True
        if record is None:
            track.number = next(self._numbers)
            self.object_count += 1
            return
        track.number = record.number
        self.ambiguous_return_count += end == self._unobserved_end
        if record.suspended_track is None:
            track.is_decided = True
        else:
            track.merge_earlier_track(record.suspended_track)

    def end_track(self, track: Track[T]) -> None:
        """Take a valid track that has ended, and remember it if it is at an end of the belt."""
        end = self._find_exit_end(track)
        if end is not None:
            distance = end * (track.center - track.first_center) @ self._belt.get_axis()
            self._belt.is_confirmed |= distance > MIN_CROSSING_DISTANCE * track.size
        self.identify_track(track, is_final=True)
        self._last_exit_end = end
        self._unobserved_end = None

        is_suspended = end is not None and not track.is_decided and self._is_expected_back(track, end)
        if not is_suspended and not track.is_decided:
            self._finished_tracks.append(track)
        if end is not None:
            record = ExitRecord(track.number, track.sighting, track if is_suspended else None)
            self._finished_tracks += self._exit_histories[end].push(record)

    def record_empty_frame(self) -> None:
        """Note that no track is active, so that the belt's motion cannot be observed."""
        self._unobserved_end = self._last_exit_end

    def discard_track(self, track: Track[T]) -> None:
        """Take a track that has ended as a false positive."""
        if track.is_identified:
            self.object_count -= 1

    def finish_suspended_tracks(self) -> None:
        """Stop waiting for objects to return."""
        for history in self._exit_histories.values():
            self._finished_tracks += history.clear()

    def pop_finished_tracks(self) -> list[Track[T]]:
        """Return the tracks to report since the last call."""
        tracks = self._finished_tracks
        self._finished_tracks = []
        return tracks

    def _find_entry_end(self, track: Track[T]) -> int | None:
        if track.entry_direction is not None:
            return -1 if track.entry_direction @ self._belt.get_axis() > 0 else 1
        end, distance = self._belt.find_nearest_end(track.first_center)
        return end if distance < track.size / 2 + self._belt.recent_speed else None

    def _find_exit_end(self, track: Track[T]) -> int | None:
        end, distance = self._belt.find_nearest_end(track.center)
        # A belt that starts abruptly takes an object out of the frame before its motion can be measured.
        margin = self._belt.recent_speed if self._belt.is_at_rest(track.size) else 0
        return end if distance < track.size / 2 + margin else None

    def _is_ready_for_comparison(self, track: Track[T]) -> bool:
        """An object's position and size are reliable once it has entered completely."""
        is_inside = np.hypot(*(track.center - track.first_center)) > track.size
        return self._belt.is_confirmed and track.entry_direction is not None and is_inside

    def _is_expected_back(self, track: Track[T], exit_end: int) -> bool:
        """Whether the belt has taken the object back out, so that it is reported when it has returned and passed."""
        if track.entry_direction is None:
            return track.sighting.is_truncated
        has_retreated = self._find_entry_end(track) == exit_end
        return has_retreated and (self._belt.is_confirmed or track.sighting.is_truncated)
