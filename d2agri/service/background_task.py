"""The threads of the service that run beside its requests, and report to its health check."""

import sqlite3
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

from d2agri.service.inspection_service import InspectionService
from d2agri.service.result_log import ResultLog

# A task that has not reported progress for this long is stalled.
STALL_TIMEOUT_SECONDS = 60
STORAGE_RETRY_INTERVAL_SECONDS = 1
POLL_INTERVAL_SECONDS = 0.05


class BackgroundTask:
    """A loop on a daemon thread, so that a blocked system call cannot keep the process from exiting.

    Attributes:
        description: the subject of the task's messages.
        stop_event: ends `run`.
        error: the exception that ended the thread.
    """

    description: ClassVar[str]

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.error: Exception | None = None
        self._finished_event = threading.Event()
        self._progress_time = time.monotonic()
        self._storage_error: Exception | None = None

    def run(self) -> None:
        """Work until `stop_event` is set, and call `report_progress` regularly."""
        raise NotImplementedError

    def start(self, on_error: Callable[[], None] = lambda: None) -> None:
        """Call `run` on a new thread, and `on_error` if it raises an exception."""

        def run_and_record_error() -> None:
            try:
                self.run()
            except Exception as error:
                self.error = error
                on_error()
            finally:
                self._finished_event.set()

        self.report_progress()
        threading.Thread(target=run_and_record_error, name=type(self).__name__, daemon=True).start()

    def stop(self, timeout: float) -> bool:
        """Set `stop_event`, and return whether the thread ends within `timeout` seconds."""
        self.stop_event.set()
        return self._finished_event.wait(timeout)

    def report_progress(self) -> None:
        self._progress_time = time.monotonic()

    def find_problem(self) -> str | None:
        """Return why the task does not work, or None. It never blocks."""
        if self.error is not None:
            return f"{self.description} has failed: {self.error}"
        if self._storage_error is not None:
            return f"{self.description} cannot write to the output directory: {self._storage_error}."
        idle_seconds = time.monotonic() - self._progress_time
        if idle_seconds > STALL_TIMEOUT_SECONDS:
            return f"{self.description} has been stalled for {idle_seconds:.0f} s."
        return None

    def get_health_fields(self) -> dict[str, Any]:
        """Return the task's keys of /v1/health."""
        return {}

    def retry_write[T](self, write: Callable[[], T]) -> T:
        """Call `write` until the disk accepts it.

        Raises:
            OSError: if it has failed, and `stop_event` is set.
        """
        while True:
            try:
                output = write()
            except (OSError, sqlite3.OperationalError) as error:
                self._storage_error = error
                if self.stop_event.wait(STORAGE_RETRY_INTERVAL_SECONDS):
                    raise OSError(f"{self.description} cannot write to the output directory: {error}") from error
            else:
                self._storage_error = None
                self.report_progress()
                return output


class ViewTimeoutMonitor(BackgroundTask):
    """Decides the groups whose views do not arrive."""

    description = "The monitor of the view timeout"

    def __init__(self, service: InspectionService) -> None:
        super().__init__()
        self._service = service

    def run(self) -> None:
        while not self.stop_event.wait(POLL_INTERVAL_SECONDS):
            self.retry_write(self._service.decide_expired_groups)


class LineForwarder(BackgroundTask):
    """Passes each new line of the log to a callback, which may block for any time without delaying the log.

    Attributes:
        frame_number: of the last line that the callback has accepted.
    """

    description = "The output of --stream"

    def __init__(self, log: ResultLog, on_line: Callable[[bytes], None]) -> None:
        super().__init__()
        self.frame_number = log.last_frame_number
        self._log = log
        self._on_line = on_line

    def run(self) -> None:
        while True:
            is_stopping = self.stop_event.is_set()
            if self._log.wait_for_line(self.frame_number, POLL_INTERVAL_SECONDS):
                for line in self._log.read_lines_after(self.frame_number):
                    self._on_line(line.content)
                    self.frame_number = line.frame_number
            elif is_stopping:
                return

    def find_problem(self) -> str | None:
        """A reader that falls behind loses nothing, so only a failure is a problem."""
        return None if self.error is None else super().find_problem()

    def get_health_fields(self) -> dict[str, Any]:
        return {"streamed_frame": self.frame_number}
