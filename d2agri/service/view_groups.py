"""The images that wait for further views of their objects. The state is a function of the log's entries."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from d2agri.errors import InputError
from d2agri.jobs import Job
from d2agri.jobs.decisions import Decision, DecisionState, ViewName, parse_view_name
from d2agri.results import ImageResult, InstanceResult
from d2agri.results.columns import BOX_COLUMNS, CENTER_COLUMNS
from d2agri.service.result_log import LogEntry

DEFAULT_VIEW_TIMEOUT_SECONDS = 10.0
# A late view is recognized for this many decided groups.
MAX_DECIDED_GROUP_COUNT = 10_000


def _restore_view(entry: LogEntry, job: Job) -> ImageResult:
    """Restore the part of an image's result that decisions depend on: its positions and grades."""
    instances = []
    for row in entry["objects"]:
        x, y = (row[column] for column in CENTER_COLUMNS)
        instance = InstanceResult(
            image_name=entry["photo"],
            number=row["object"],
            detection_index=None,
            class_name=row["class"],
            score=row["score"],
            unit=job.scale.unit,
            size=None,
            pixel_size=None,
            angle=None,
            center=(x, y),
            box=tuple(row[column] for column in BOX_COLUMNS),
            color=None,
            quality_flags=frozenset(),
            grades={column: row[column] for column in job.columns},
        )
        instances.append(instance)
    return ImageResult(
        name=entry["photo"],
        instances=tuple(instances),
        height=entry["height_px"],
        width=entry["width_px"],
        time=entry["time"],
        frame_number=entry["frame"],
    )


def decide_views(entries: Iterable[LogEntry], job: Job, decision_count: int) -> list[Decision]:
    """Decide the objects of one group from the entries of its views, with numbers after `decision_count`."""
    images = tuple(_restore_view(entry, job) for entry in entries)
    return job.flush_decisions(DecisionState(decision_count, {"": images}))


class ViewGroups:
    """Tracks the logged views of each group of images. It is thread-safe, and never waits for the log.

    Args:
        timeout: the seconds for which a group waits for its next view.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._pending_entries: dict[str, dict[str, LogEntry]] = {}
        self._deadlines: dict[str, float] = {}
        self._decided_views: dict[str, set[str]] = {}
        self._queued_counts = Counter[str]()

    def get_pending_entries(self, group: str) -> dict[str, LogEntry]:
        """Return the entries of an undecided group by view."""
        with self._lock:
            return dict(self._pending_entries.get(group, {}))

    def is_late(self, name: ViewName) -> bool:
        """Return whether the group was decided without this view. A view that it had starts a new group."""
        views = self._decided_views.get(name.group)
        return views is not None and name.view not in views

    def list_pending_groups(self) -> list[str]:
        """Return the undecided groups, oldest first."""
        with self._lock:
            return list(self._pending_entries)

    def list_expired_groups(self) -> list[str]:
        """Return the undecided groups whose timeout has elapsed, and of which no view is queued."""
        now = time.monotonic()
        with self._lock:
            groups = [group for group, deadline in self._deadlines.items() if deadline <= now]
            return [group for group in groups if group not in self._queued_counts]

    def record_entry(self, entry: LogEntry) -> None:
        """Apply a logged entry that has a `view_group`."""
        group = entry["view_group"]
        view = entry["view"]
        with self._lock:
            if view is not None:
                if self.is_late(ViewName(group, view)):
                    self._decided_views[group].add(view)
                    return
                self._decided_views.pop(group, None)
                self._pending_entries.setdefault(group, {})[view] = entry
                self._deadlines[group] = time.monotonic() + self._timeout
            if entry["decisions"] is not None:
                self._decided_views[group] = set(self._pending_entries.pop(group, ()))
                self._deadlines.pop(group, None)
                if len(self._decided_views) > MAX_DECIDED_GROUP_COUNT:
                    del self._decided_views[next(iter(self._decided_views))]

    @contextmanager
    def suspend_timeouts(self, image_names: Sequence[str]) -> Iterator[None]:
        """Keep the groups of images that have arrived, but are not yet logged, from expiring."""
        counts = Counter[str]()
        for image_name in image_names:
            with suppress(InputError):
                counts[parse_view_name(image_name).group] += 1
        with self._lock:
            self._queued_counts += counts
        try:
            yield
        finally:
            with self._lock:
                self._queued_counts -= counts
                for group in counts.keys() & self._deadlines.keys():
                    self._deadlines[group] = time.monotonic() + self._timeout
