"""log.jsonl, which stores every result of the service, and from which numbering continues after a restart."""

import errno
import json
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from d2agri.errors import InputError
from d2agri.jobs import JOBS
from d2agri.pipeline.journal import append_bytes
from d2agri.utils.filesystem import read_json, write_text

LOG_FILENAME = "log.jsonl"
COUNTERS_FILENAME = ".d2agri-counters.json"
ROTATED_FILE_PATTERN = "log-" + "[0-9]" * 12 + ".jsonl"
ROTATION_THRESHOLD_BYTES = 50_000_000
# With less free space, the disk counts as full.
MIN_FREE_BYTES = 2**15
# The most recent lines stay in memory, for streaming clients that fall behind.
BUFFERED_LINE_COUNT = 256
# Those of all jobs, so that a job's numbering survives a period in which another job is served.
DECISION_COLUMNS = [job.decision_column for job in JOBS.values() if job.decision_column]
COUNTER_NAMES = ("frame", *DECISION_COLUMNS, "object")

type LogEntry = dict[str, Any]


class LogLine(NamedTuple):
    frame_number: int
    content: bytes  # without the newline


def _parse_frame_number(line: bytes) -> int:
    """Parse only `frame`, which is the first key of every line."""
    return int(line[len(b'{"frame":') : line.index(b",")])


@contextmanager
def _report_invalid_line(path: Path, line_number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: line {line_number} is not a log entry of d2agri serve. Move the file to another directory."
        ) from error


class ResultLog:
    """An append-only log of JSON lines. A full file is renamed after its last frame number, and never deleted.

    Args:
        directory: contains the log files and the counters. An existing log is continued.

    Attributes:
        counters: the highest logged frame number, decision number and tracked object number, by `COUNTER_NAMES`.
        lock: must be held from reading `counters` until the entry with the next numbers is written.
        last_entry: the newest entry of log.jsonl, or None if it has none.

    Raises:
        InputError: if the existing log has an invalid line.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / LOG_FILENAME
        self.lock = threading.RLock()
        self.counters = dict.fromkeys(COUNTER_NAMES, 0)
        self.last_entry: LogEntry | None = None
        self._write_condition = threading.Condition()
        self._is_closed = False
        self._failed_write_size = 0
        self._rotated_frame_numbers: list[int] = []
        self._counters_path = directory / COUNTERS_FILENAME
        self._buffered_lines: deque[LogLine] = deque(maxlen=BUFFERED_LINE_COUNT)
        self._file_size = 0

        if self._counters_path.exists():
            self.counters |= read_json(self._counters_path)
        if self.path.exists():
            self._recover_state()
        self._last_unbuffered_frame_number = self.last_frame_number

    @property
    def last_frame_number(self) -> int:
        """The frame number of the last line, or 0 for a new log."""
        return self.counters["frame"]

    def write_entry(self, entry: LogEntry) -> bytes:
        """Append an entry, and flush it to disk.

        Args:
            entry: JSON values, with `frame` as the first key, and `objects`.

        Returns:
            The line, without its newline.

        Raises:
            OSError: if the line cannot be written. The log is then unchanged.
        """
        line = json.dumps(entry, separators=(",", ":"), allow_nan=False).encode()
        with self.lock:
            if self._is_closed:
                raise OSError(errno.EBADF, "the service has stopped")
            try:
                if self._file_size >= ROTATION_THRESHOLD_BYTES:
                    self._rotate_file()
                append_bytes(self.path, line + b"\n", sync=True)
            except OSError:
                self._failed_write_size = len(line) + 1
                raise
            self._failed_write_size = 0
            self._file_size += len(line) + 1
            if len(self._buffered_lines) == BUFFERED_LINE_COUNT:
                self._last_unbuffered_frame_number = self._buffered_lines[0].frame_number
            self._buffered_lines.append(LogLine(entry["frame"], line))
            self._record_entry(entry)
        with self._write_condition:
            self._write_condition.notify_all()
        return line

    def close(self) -> None:
        """Reject further entries, such as that of a thread that outlasts the lock on the directory."""
        with self.lock:
            self._is_closed = True

    def find_storage_problem(self) -> str | None:
        """Return why the log cannot be written, or None. It does not take the lock."""
        try:
            free_bytes = shutil.disk_usage(self.directory).free
            if self._failed_write_size:
                self._probe_failed_write()
        except OSError as error:
            return f"The log cannot be written: {error.strerror}."
        if free_bytes < MIN_FREE_BYTES:
            return f"The disk of the log is full: {free_bytes} bytes are free."
        return None

    def wait_for_line(self, frame_number: int, timeout: float) -> bool:
        """Return whether a line after `frame_number` exists, or is written within `timeout` seconds."""
        with self._write_condition:
            return self._write_condition.wait_for(lambda: self.last_frame_number > frame_number, timeout)

    def get_lines_after(self, frame_number: int) -> list[LogLine] | None:
        """Return the lines after `frame_number`, or None if some are not buffered. It does not take the lock."""
        # Copy before the check, so that a concurrent write cannot evict a line unnoticed.
        buffered_lines = list(self._buffered_lines)
        if frame_number < self._last_unbuffered_frame_number:
            return None
        return [line for line in buffered_lines if line.frame_number > frame_number]

    def read_lines_after(self, frame_number: int) -> Iterator[LogLine]:
        """Yield the next lines that this object wrote after `frame_number`, from the buffer or else from one file.

        Raises:
            FileNotFoundError: if that file was deleted.
        """
        lines = self.get_lines_after(frame_number)
        if lines is not None:
            yield from lines
            return
        with self.lock:
            paths = [self._get_rotated_path(number) for number in self._rotated_frame_numbers if number > frame_number]
            file = (paths[0] if paths else self.path).open("rb")
            last_frame_number = self.last_frame_number
        with file:
            for line in file:
                line_frame_number = _parse_frame_number(line)
                if line_frame_number > frame_number:
                    yield LogLine(line_frame_number, line.removesuffix(b"\n"))
                if line_frame_number == last_frame_number:  # a later line may be incomplete
                    return

    def read_entries(self, frame_number: int = 0, key: str = "frame", max_file_count: int = 0) -> Iterator[LogEntry]:
        """Yield stored entries, oldest first. The caller holds the lock, or no thread writes yet.

        Args:
            frame_number: only later entries are yielded.
            key: only the entries that have this key are parsed and yielded.
            max_file_count: if positive, only this many of the newest files are read.

        Raises:
            InputError: if such a line is invalid.
        """
        newest_skipped_path = self._get_rotated_path(frame_number)
        paths = sorted(path for path in self.directory.glob(ROTATED_FILE_PATTERN) if path > newest_skipped_path)
        if self.path.exists():
            paths.append(self.path)
        encoded_key = f'"{key}":'.encode()
        for path in paths[-max_file_count:]:
            with path.open("rb") as file:
                for line_number, line in enumerate(file, start=1):
                    if encoded_key not in line or not line.endswith(b"\n"):
                        continue
                    with _report_invalid_line(path, line_number):
                        entry = json.loads(line)
                        is_selected = key in entry and entry["frame"] > frame_number
                    if is_selected:
                        yield entry

    def save_counters(self) -> None:
        """Write the counters to their own file, so that numbering continues even if the log files are deleted."""
        write_text(self._counters_path, json.dumps(self.counters))

    def _record_entry(self, entry: LogEntry) -> None:
        counters = {name: self.counters[name] for name in COUNTER_NAMES}
        counters["frame"] = max(counters["frame"], entry["frame"])
        for row in [*entry["objects"], *(entry.get("decisions") or ())]:
            for column in DECISION_COLUMNS:
                counters[column] = max(counters[column], row.get(column) or 0)
            # Only tracked objects have `views`. The objects of a still image are numbered from 1 in each image.
            if "views" in row:
                counters["object"] = max(counters["object"], row["object"])
        self.counters = counters
        self.last_entry = entry

    def _recover_state(self) -> None:
        """Replay the current file, and truncate a partial last line, whose result no client has received."""
        with self.path.open("r+b") as file:
            for line_number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):
                    break
                with _report_invalid_line(self.path, line_number):
                    self._record_entry(json.loads(line))
                self._file_size += len(line)
            file.truncate(self._file_size)

    def _rotate_file(self) -> None:
        self.save_counters()
        with suppress(FileNotFoundError):  # The user has moved or deleted it.
            self.path.rename(self._get_rotated_path(self.last_frame_number))
        self._rotated_frame_numbers.append(self.last_frame_number)
        self._file_size = 0

    def _get_rotated_path(self, last_frame_number: int) -> Path:
        return self.directory / f"log-{last_frame_number:012}.jsonl"

    def _probe_failed_write(self) -> None:
        """Raise `OSError` while the last write would fail again. The probe has its size and offset, in another file."""
        append_bytes(self.path, b"", sync=True)
        with tempfile.TemporaryFile(dir=self.directory) as file:
            file.seek(self._file_size)
            file.write(os.urandom(self._failed_write_size))
