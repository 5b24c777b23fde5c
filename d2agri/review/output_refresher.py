"""Rewrites the tables, workbook and report of an output directory in the background when its corrections change.

Only an edit causes a write. Opening a directory computes the corrected measurements in memory.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from d2agri.errors import InputError
from d2agri.issues import IssueCode
from d2agri.jobs import Job
from d2agri.pipeline.aggregation import aggregate_lot
from d2agri.pipeline.corrected_results import CorrectedRun, ResultCorrector
from d2agri.pipeline.corrections import CORRECTIONS_DIRECTORY, CorrectionStore
from d2agri.pipeline.lot_result import LotResult
from d2agri.reporting.output_directory import MANIFEST_COMMAND, create_rendering_saver
from d2agri.reporting.outputs import OUTPUT_FILENAMES, write_outputs
from d2agri.reporting.summary import build_summary
from d2agri.results import ImageResult
from d2agri.results.image_result import Rendering
from d2agri.review.image_measurements import ImageMeasurements
from d2agri.review.stored_run import StoredRun
from d2agri.review.worker_process import WorkerProcess
from d2agri.utils.filesystem import read_json
from d2agri.utils.output_protection import lock_output_directory

DEBOUNCE_SECONDS = 0.7  # requests at shorter intervals are combined into one refresh
RETRY_SECONDS = 3  # after a failure, such as when another command has locked the directory
# In the corrections directory. It exists while the outputs lack an edit, and holds the start time of their run.
PENDING_MARKER_FILENAME = ".outputs-pending"


@dataclass(frozen=True)
class OutputSnapshot:
    """What the review page needs from the corrected results.

    Attributes:
        journal_signature: the file signature of the journal that they were computed from.
        measurements_by_name: only for the images whose results differ from the journal's.
    """

    journal_signature: list[int] | None = None
    verdict: str = ""
    measurements_by_name: dict[str, ImageMeasurements] = field(default_factory=dict)


def _read_verdict(directory: Path) -> str:
    summary_path = directory / "summary.json"
    return read_json(summary_path)["verdict"] if summary_path.exists() else ""


def _find_image_losing_rows(directory: Path, corrected_run: CorrectedRun) -> str | None:
    """Return the name of an image that the outputs include, but that is unavailable and would have to be measured."""
    failed_names = {
        name
        for name in corrected_run.remeasured_names
        if any(issue.code == IssueCode.CORRECTIONS_NOT_APPLIED for issue in corrected_run.results[name].issues)
    }
    predictions_path = directory / "predictions.json"
    if not failed_names or not predictions_path.exists():
        return None
    written_names = {image["file_name"] for image in read_json(predictions_path)["images"]}
    return min(failed_names & written_names, default=None)


def _create_snapshot(run: StoredRun, corrected_run: CorrectedRun, lot: LotResult, verdict: str) -> OutputSnapshot:
    measurements_by_name = {
        result.name: ImageMeasurements.from_result(result)
        for result in lot.images
        if result.name in corrected_run.remeasured_names and not result.failed
    }
    return OutputSnapshot(run.journal_signature, verdict, measurements_by_name)


class _CorrectedOutputWriter:
    """Applies the corrections in the worker process. Its corrector caches results until the journal changes."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._cache: tuple[StoredRun, ResultCorrector] | None = None

    def compute_snapshot(self) -> OutputSnapshot:
        """Apply the saved corrections to the journal's results, and write nothing."""
        run, corrector = self._load_run()

        def get_rendering(result: ImageResult, job: Job) -> Rendering:
            rendering = run.results[result.name].rendering
            assert rendering is not None
            return rendering

        corrections = CorrectionStore.read(self._directory)
        corrected_run = corrector.apply_corrections(corrections, get_rendering, read_only=True)
        lot = aggregate_lot(corrected_run.setup, corrected_run.job, corrected_run.results)
        if _find_image_losing_rows(self._directory, corrected_run) is None:
            verdict = build_summary(lot, self._directory.name, ())["verdict"]
        else:
            verdict = _read_verdict(self._directory)
        return _create_snapshot(run, corrected_run, lot, verdict)

    def write_outputs(self) -> OutputSnapshot:
        """Apply the saved corrections to the journal's results, and write all outputs.

        Raises:
            InputError: if the directory is locked or gone, or if the tables would lose the rows of an image.
        """
        self._load_run()  # Locking would create a directory that has been moved.
        with lock_output_directory(self._directory, MANIFEST_COMMAND) as output_directory:
            run, corrector = self._load_run()
            output_directory.save_manifest([*OUTPUT_FILENAMES, *output_directory.file_signatures])
            corrections = CorrectionStore.read(self._directory)
            save_rendering = create_rendering_saver(output_directory, run.setup)
            corrected_run = corrector.apply_corrections(corrections, save_rendering)
            unavailable_name = _find_image_losing_rows(self._directory, corrected_run)
            if unavailable_name is not None:
                output_directory.save_manifest()
                raise InputError(
                    f"they would lose the rows of {unavailable_name}, which has been moved, deleted or replaced. "
                    "Restore it, or run d2agri predict again."
                )
            lot = aggregate_lot(corrected_run.setup, corrected_run.job, corrected_run.results)
            summary = write_outputs(output_directory, lot, {})
            output_directory.save_manifest()
        return _create_snapshot(run, corrected_run, lot, summary["verdict"])

    def _load_run(self) -> tuple[StoredRun, ResultCorrector]:
        if self._cache is not None:
            run, corrector = self._cache
            if run.is_current:
                return run, corrector
        run = StoredRun.read(self._directory)
        corrector = ResultCorrector(run.setup, run.setup.build_job(), run.results, {})
        self._cache = (run, corrector)
        return run, corrector


def _serve_refresh_requests(connection: Connection, directory: Path) -> None:
    """Entry point of the worker process.

    Each request says whether to write the outputs, and is answered with an `OutputSnapshot` or an error message.
    """
    writer = _CorrectedOutputWriter(directory)
    while True:
        should_write = connection.recv()
        try:
            connection.send(writer.write_outputs() if should_write else writer.compute_snapshot())
        except (InputError, OSError) as error:
            connection.send(str(error))


class OutputRefresher:
    """Debounces refreshes on a thread, and runs them in a worker process that starts on first use.

    A refresh updates `snapshot`. It writes the outputs only if they lack an edit, which may be one that a killed
    server has saved.

    Args:
        run: as it is when the review starts.

    Attributes:
        snapshot: the result of the last successful refresh.
        revision: the number of successful refreshes.
        error: why the last refresh failed, or "". A failed refresh is retried.
    """

    def __init__(self, run: StoredRun) -> None:
        self.snapshot = OutputSnapshot(verdict=_read_verdict(run.directory))
        self.revision = 0
        self.error = ""
        self._directory = run.directory
        self._marker_path = run.directory / CORRECTIONS_DIRECTORY / PENDING_MARKER_FILENAME
        self._edit_lock = threading.Lock()
        self._edit_count = 0
        self._written_edit_count = 0
        self._worker: WorkerProcess | None = None
        self._wake_event = threading.Event()
        self._close_event = threading.Event()
        # A later run has applied all corrections itself.
        if self._marker_path.exists() and self._marker_path.read_text() == str(run.setup.start_time):
            self._edit_count = 1
            self.request_refresh()
        self._thread = threading.Thread(target=self._run_debounce_loop, daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether the outputs include all edits."""
        return self._written_edit_count == self._edit_count

    def request_refresh(self) -> None:
        """Schedule a refresh, and return immediately."""
        self._wake_event.set()

    @contextmanager
    def track_edit(self, run: StoredRun) -> Iterator[None]:
        """Mark the outputs of `run` as outdated before the block saves an edit, and schedule their refresh after it."""
        with self._edit_lock:
            if self.is_current:
                self._marker_path.write_text(str(run.setup.start_time))
            try:
                yield
            finally:
                self._edit_count += 1
                self.request_refresh()

    def close(self) -> None:
        """Write any pending edits to the outputs, and stop the thread and the worker process."""
        self._close_event.set()
        self._wake_event.set()
        self._thread.join()
        if not self.is_current:
            self._refresh()
        if self._worker is not None:
            self._worker.kill()

    def _run_debounce_loop(self) -> None:
        while not self._close_event.is_set():
            self._wake_event.wait(timeout=RETRY_SECONDS if self.error else None)
            self._wake_event.clear()
            if self._close_event.wait(timeout=DEBOUNCE_SECONDS):
                return
            # A request during the debounce interval restarts it.
            if not self._wake_event.is_set():
                self._refresh()

    def _refresh(self) -> None:
        edit_count = self._edit_count
        should_write = edit_count != self._written_edit_count
        if self._worker is None:
            self._worker = WorkerProcess(_serve_refresh_requests, self._directory)
        try:
            self._worker.connection.send(should_write)
            response = self._worker.connection.recv()
        except EOFError, OSError:
            self._worker = None
            self.error = "Writing stopped unexpectedly. The terminal may say why."
            return
        if not isinstance(response, OutputSnapshot):
            self.error = response
            return

        # The snapshot is set first, because the page fetches it when the revision changes.
        self.snapshot = response
        self.revision += 1
        self.error = ""
        with self._edit_lock:
            self._written_edit_count = edit_count
            if should_write and self.is_current:
                with suppress(OSError):  # A remaining marker only causes one more write.
                    self._marker_path.unlink()
