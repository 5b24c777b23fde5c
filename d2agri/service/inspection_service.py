"""Inspects images, numbers their decisions, and logs the results. It is independent of the images' source."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from d2agri.calibration.scale import UnavailableScale
from d2agri.errors import InputError
from d2agri.io.images import EmbeddedImage, ImageWithMetadata, read_image_with_metadata
from d2agri.issues import Issue, IssueCode
from d2agri.jobs.decisions import apply_decisions, parse_view_name
from d2agri.pipeline.aggregation import aggregate_standalone_image
from d2agri.pipeline.inspector import Inspector
from d2agri.reporting.tables import round_values
from d2agri.results import ImageResult
from d2agri.service.result_log import LogEntry, ResultLog
from d2agri.service.scale_history import ScaleHistory
from d2agri.service.setup_record import describe_setup
from d2agri.service.view_groups import DEFAULT_VIEW_TIMEOUT_SECONDS, ViewGroups, decide_views
from d2agri.utils.filesystem import format_timestamp

# An undecided group of views is in the current log file, or began just before its rotation.
VIEW_RECOVERY_FILE_COUNT = 2


class LoggedEntry(NamedTuple):
    entry: LogEntry
    line: bytes  # without the newline


class InspectionService:
    """Runs an inspector, and writes each result to a log. Several threads may call it concurrently.

    Methods that log raise `OSError` if the log cannot be written, and may then be called again.

    Args:
        inspector: the model, job and scale.
        log: also provides the frame, decision and object numbers.
        view_timeout: with several views of each object, the seconds for which a group waits for its next view.
    """

    def __init__(
        self, inspector: Inspector, log: ResultLog, view_timeout: float = DEFAULT_VIEW_TIMEOUT_SECONDS
    ) -> None:
        self.inspector = inspector
        self.job = inspector.job
        self.log = log
        self.setup = describe_setup(inspector)
        self.scale_history = ScaleHistory(log.directory, self.job.scale)
        self.view_groups = ViewGroups(view_timeout)
        if self.job.view_count > 1:
            for entry in log.read_entries(key="view_group", max_file_count=VIEW_RECOVERY_FILE_COUNT):
                if entry["setup"] == self.setup.summary:
                    self.view_groups.record_entry(entry)

    def inspect_bytes(self, content: bytes, name: str) -> bytes:
        """Inspect an encoded image, and log its result.

        Args:
            content: the image file.
            name: the value of `photo` in the result.

        Returns:
            The line of the log, without its newline.

        Raises:
            InputError: if `content` cannot be decoded, or the job rejects `name`. Nothing is logged.
        """
        self.job.validate_image_names([name])
        source = EmbeddedImage(Path("request"), content)
        try:
            image = read_image_with_metadata(source)
        except InputError as error:
            raise InputError(str(error).replace(str(source), "The body", 1)) from error
        return self.inspect_image(name, None, image, {}).line

    def inspect_image(
        self, name: str, path: Path | None, image: ImageWithMetadata, fields: Mapping[str, Any]
    ) -> LoggedEntry:
        """Inspect a decoded image, compare its scale with that of earlier ones, and then decide and log its objects.

        Args:
            name: the value of `photo`, which the job has accepted.
            path: the image's file, if it has one.
            fields: further keys of the entry.
        """
        arrival_time = format_timestamp()
        candidates = self.inspector.detect_candidates(name, path, image)
        result = self.inspector.process_candidates(candidates)
        observation = self.scale_history.observe_image(result)
        with self.log.lock:
            reason = None if observation is None else self.scale_history.find_contradiction(observation)
            if reason is not None:
                result = self.inspector.process_candidates(candidates, UnavailableScale(reason))
            if self.job.view_count > 1:
                logged_entry = self._log_view(result, arrival_time, fields)
            else:
                result = aggregate_standalone_image(result, self.job, self.get_decision_count())
                logged_entry = self.log_result(result, arrival_time, fields)
            if observation is not None:
                self.scale_history.add_observation(observation)
            return logged_entry

    def decide_expired_groups(self) -> None:
        """Decide and log the groups whose remaining views have not arrived within the timeout."""
        with self.log.lock:
            for group in self.view_groups.list_expired_groups():
                self._decide_incomplete_group(group)

    def finish(self) -> None:
        """Decide the groups that still wait for views, close the log, and save the state that is not in the log."""
        with self.log.lock:
            for group in self.view_groups.list_pending_groups():
                self._decide_incomplete_group(group)
            self.log.close()
            # With a full disk, the next start reads the counters from the log, and an older history.
            with suppress(OSError):
                self.log.save_counters()
                self.scale_history.save()

    def get_decision_count(self) -> int:
        """The caller holds the log's lock until it has written the decisions that follow this number."""
        column = self.job.decision_column
        return 0 if column is None else self.log.counters[column]

    def log_result(
        self, result: ImageResult, timestamp: str, fields: Mapping[str, Any], frame_increment: int = 1
    ) -> LoggedEntry:
        """Log a final result with further `fields`, `frame_increment` frames after the last line."""
        with self.log.lock:
            entry = self._build_entry(result, timestamp, fields, frame_increment)
            line = self.log.write_entry(entry)
            if "view_group" in entry:
                self.view_groups.record_entry(entry)
            return LoggedEntry(entry, line)

    def _build_entry(
        self, result: ImageResult, timestamp: str, fields: Mapping[str, Any], frame_increment: int = 1
    ) -> LogEntry:
        return {
            "frame": self.log.last_frame_number + frame_increment,
            "time": timestamp,
            "photo": result.name,
            **fields,
            "objects": round_values(result.rows),
            "problem": result.problem,
            "issue_codes": result.issue_codes,
            "setup": self.setup.summary,
        }

    def _log_view(self, result: ImageResult, timestamp: str, fields: Mapping[str, Any]) -> LoggedEntry:
        """Log one view. If it completes its group, its entry has the decisions. The caller holds the log's lock."""
        view_name = parse_view_name(result.name)
        group, view = view_name
        fields = {
            **fields,
            "view_group": group,
            "view": view,
            "width_px": result.width,
            "height_px": result.height,
            "decisions": None,
        }
        if self.view_groups.is_late(view_name):
            result = result.with_issues([Issue(IssueCode.VIEW_LATE, {"group": group})])
            return self.log_result(result, timestamp, fields | {"decisions": []})

        entries = self.view_groups.get_pending_entries(group)
        entry = self._build_entry(result, timestamp, fields)
        # An equal view is a repeated request, and votes once. A different one shows other objects.
        if view in entries and entries[view]["objects"] != entry["objects"]:
            self._decide_incomplete_group(group)
            entries = {}
        entries[view] = entry
        if len(entries) == self.job.view_count:
            decisions = decide_views(entries.values(), self.job, self.get_decision_count())
            (result,) = apply_decisions([result], decisions)
            fields["decisions"] = [decision.message for decision in decisions]
        return self.log_result(result, timestamp, fields)

    def _decide_incomplete_group(self, group: str) -> None:
        entries = self.view_groups.get_pending_entries(group)
        decisions = decide_views(entries.values(), self.job, self.get_decision_count())
        issue = Issue(IssueCode.VIEWS_MISSING, {"count": len(entries), "view_count": self.job.view_count})
        fields = {"view_group": group, "view": None, "decisions": [decision.message for decision in decisions]}
        self.log_result(ImageResult(name=group, issues=(issue,)), format_timestamp(), fields)
