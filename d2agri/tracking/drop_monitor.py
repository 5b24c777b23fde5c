"""Decides whether the frames that a camera dropped could have changed the count.

A view is a frame that the network ran on, and a gap is the time between two views with dropped frames in between.
"""

from d2agri.issues import Issue, IssueCode
from d2agri.tracking.track import MAX_UNCONFIRMED_MISSED_FRAMES

# Within a longer gap, the belt may have changed its speed, or a stationary part may have been replaced.
MAX_GAP_SECONDS = 1.0
# An object must get this many views at the gap's length.
MIN_VIEWS_PER_OBJECT = 3
# A speed that is measured over a longer time may come from matching different objects.
MAX_SPEED_MEASUREMENT_SECONDS = 0.25
# A belt that has stopped may start again within a gap, so its peak speed counts, with this half-life.
PEAK_SPEED_HALF_LIFE_SECONDS = 20
# Gaps wait for a speed measurement until there are this many.
MAX_PENDING_GAPS = 3


class DropMonitor:
    """Collects the gaps in which an object may have passed unseen, or may have been matched to another."""

    def __init__(self) -> None:
        self._peak_speed: float | None = None
        self._pending_gap_seconds = 0.0
        self._pending_gap_count = 0
        self._last_gap_seconds = 0.0
        self._views_since_gap = 0
        self._unsafe_gap_seconds = 0.0

    def record_view(
        self, seconds: float, has_drops: bool, displacement: float | None, has_unconfirmed_track_ended: bool
    ) -> None:
        """Account for one view.

        Args:
            seconds: the time since the previous view.
            has_drops: whether frames were dropped since the previous view.
            displacement: of the belt since then, as a fraction of the frame's size. None if no object shows it.
            has_unconfirmed_track_ended: such a track may be an object whose other views were dropped.
        """
        self._views_since_gap += 1
        if has_drops:
            self._views_since_gap = 0
            self._last_gap_seconds = seconds
            self._pending_gap_seconds = max(self._pending_gap_seconds, seconds)
            self._pending_gap_count += seconds > MAX_SPEED_MEASUREMENT_SECONDS and displacement is not None
        if has_unconfirmed_track_ended and self._views_since_gap <= MAX_UNCONFIRMED_MISSED_FRAMES:
            self._unsafe_gap_seconds = max(self._unsafe_gap_seconds, self._last_gap_seconds)

        if self._peak_speed is not None:
            self._peak_speed *= 0.5 ** (seconds / PEAK_SPEED_HALF_LIFE_SECONDS)
        speed = self._peak_speed
        if displacement is not None and seconds > 0:
            if seconds <= MAX_SPEED_MEASUREMENT_SECONDS:
                self._peak_speed = max(self._peak_speed or 0, displacement / seconds)
            if self._peak_speed is not None:
                speed = max(speed or 0, displacement / seconds)

        if self._pending_gap_seconds > MAX_GAP_SECONDS or self._pending_gap_count >= MAX_PENDING_GAPS:
            self._resolve_pending_gaps(is_safe=False)
        elif speed is not None:
            self._resolve_pending_gaps(is_safe=speed * self._pending_gap_seconds * MIN_VIEWS_PER_OBJECT <= 1)

    def end_stream(self) -> None:
        """Treat the gaps with objects that still wait for a speed measurement as unsafe."""
        self._resolve_pending_gaps(is_safe=self._pending_gap_count == 0)

    def pop_issues(self) -> list[Issue]:
        """Return an issue if there has been an unsafe gap since the last call."""
        seconds = self._unsafe_gap_seconds
        self._unsafe_gap_seconds = 0.0
        return [Issue(IssueCode.FRAMES_DROPPED, {"seconds": f"{seconds:.2f}"})] if seconds else []

    def _resolve_pending_gaps(self, is_safe: bool) -> None:
        if not is_safe:
            self._unsafe_gap_seconds = max(self._unsafe_gap_seconds, self._pending_gap_seconds)
        self._pending_gap_seconds = 0.0
        self._pending_gap_count = 0
