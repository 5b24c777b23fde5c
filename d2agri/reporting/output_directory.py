"""The output directory of `predict` and `measure`, which holds the finished results at every moment of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from d2agri.errors import InputError
from d2agri.io.file_listing import is_video_file
from d2agri.io.images import ImageSource, encode_image
from d2agri.jobs import Job
from d2agri.pipeline.corrected_results import SaveRendering
from d2agri.pipeline.journal import (
    JOURNAL_FILENAME,
    append_bytes,
    encode_result,
    encode_setup,
    is_journal_empty,
    read_journal,
)
from d2agri.pipeline.lot_result import LotResult
from d2agri.pipeline.relocation import EARLIER_RESULTS_DIRECTORY
from d2agri.pipeline.run_setup import RunSetup
from d2agri.reporting.earlier_results import archive_run
from d2agri.reporting.lot_page import build_page_image
from d2agri.reporting.outputs import OUTPUT_FILENAMES, write_outputs
from d2agri.reporting.overlays import draw_result
from d2agri.reporting.tables import encode_csv_rows, to_csv
from d2agri.results import ImageResult, Row
from d2agri.results.image_result import Rendering
from d2agri.utils.filesystem import generate_temporary_path, read_json, to_json
from d2agri.utils.output_protection import OutputDirectory
from d2agri.utils.progress import Progress

MANIFEST_COMMAND = "predict or measure"
MAX_LISTED_FAILURES = 3
# The columns of photos.csv while a run is in progress.
INTERIM_IMAGE_COLUMNS = (
    "photo",
    "objects",
    "cut_by_edge",
    "width_px",
    "height_px",
    "mm_per_px",
    "problem",
    "issue_codes",
)
INTERIM_SUMMARY = {
    "verdict": "Incomplete: the run is under way, or was cut off. objects.csv and photos.csv hold what is done",
    "passed": False,
    "complete": False,
}


def has_final_outputs(directory: Path) -> bool:
    """Return whether the run in `directory` has written all outputs, which a killed one has not."""
    try:
        return read_json(directory / "summary.json") != INTERIM_SUMMARY
    except InputError, FileNotFoundError:
        return False


def get_overlay_name(name: str, is_video: bool = False) -> str:
    """Return the path of an input's overlay, relative to the output directory."""
    suffix = ".mp4" if is_video else ".jpg"
    return f"overlays/{name.removesuffix(suffix)}{suffix}"


def render_image(result: ImageResult, job: Job, input_count: int) -> Rendering:
    """Draw and encode the overlay and the report's preview of a still image. Any thread or process may call this.

    Args:
        result: with its `content`.
        input_count: the inputs of the run, which share the report's size budget.
    """
    assert result.content is not None
    overlay = draw_result(result, job)
    preview = build_page_image(result.content, overlay, input_count)
    return Rendering(get_overlay_name(result.name), preview, encode_image(overlay))


def create_rendering_saver(directory: OutputDirectory, setup: RunSetup) -> SaveRendering:
    """Return a function that renders a result, and writes its overlay into `directory`."""

    def save_rendering(result: ImageResult, job: Job) -> Rendering:
        rendering = render_image(result, job, len(setup.subdirectories))
        assert rendering.overlay_jpeg is not None
        directory.write(rendering.overlay_path, rendering.overlay_jpeg)
        return rendering._replace(overlay_jpeg=None)

    return save_rendering


def _get_interim_rows(results: Sequence[ImageResult]) -> dict[str, list[Row]]:
    return {
        "objects.csv": [row for result in results for row in result.rows],
        "photos.csv": [result.row for result in results if result.is_finished],
    }


class ResultWriter:
    """Appends results to the journal and to interim tables. Nothing in the directory changes before `open`.

    Args:
        progress: receives the location of the previous run's results.
        reused_results: the results that a resumed run keeps.
        discards_results: whether the previous run may have rows that are not among `reused_results`.

    Attributes:
        output_names: every file that the run may write, relative to the directory.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        setup: RunSetup,
        job: Job,
        progress: Progress,
        reused_results: Sequence[ImageResult] = (),
        discards_results: bool = True,
    ) -> None:
        self.directory = directory
        self.setup = setup
        self._progress = progress
        self._discards_results = discards_results
        overlay_names = [get_overlay_name(name, name in setup.video_names) for name in setup.subdirectories]
        self.output_names = [JOURNAL_FILENAME, *OUTPUT_FILENAMES, *job.output_files, *overlay_names]
        self._reproducible_names = {
            get_overlay_name(name, is_video=True) for name in setup.video_names if is_video_file(Path(name))
        }
        self._columns_by_table: dict[str, Sequence[str]] = {
            "objects.csv": job.get_object_columns(bool(setup.video_names)),
            "photos.csv": INTERIM_IMAGE_COLUMNS,
        }
        self._is_open = False
        # The results that `open` writes: the reused ones, and failures that no successful result has followed yet.
        self._pending_results: list[ImageResult] = []
        self._previous_overlay_names = {}  # by their name in this run
        for result in reused_results:
            if result.rendering is not None:
                overlay_name = get_overlay_name(result.name, result.video is not None)
                self._previous_overlay_names[overlay_name] = result.rendering.overlay_path
                result = replace(result, rendering=result.rendering._replace(overlay_path=overlay_name))
            self._pending_results.append(result)

        # A manifest from before 0.2.0 lists backups, which were temporary.
        for name in list(directory.file_signatures):
            if name.startswith(f"{EARLIER_RESULTS_DIRECTORY}/"):
                del directory.file_signatures[name]

    def open(self) -> None:
        """Archive the previous run if necessary, and replace its outputs with the start of this run's. Idempotent.

        Replacing the journal is the commit point: until then, the directory can be resumed as the previous run.
        """
        if self._is_open:
            return
        directory = self.directory
        directory.save_manifest(self.output_names)
        reused_names = set(self._previous_overlay_names.values())
        stale_overlay_names = [name for name in directory.file_signatures if "/" in name and name not in reused_names]
        if self._needs_archive(stale_overlay_names):
            run_directory = archive_run(directory, stale_overlay_names)
            self._progress.log_message(f"The previous results are kept in {run_directory}")

        directory.write("summary.json", to_json(INTERIM_SUMMARY, indent=1))
        retained_names = {"summary.json", JOURNAL_FILENAME, *self._columns_by_table, *reused_names}
        directory.remove(directory.file_signatures.keys() - retained_names)
        # Renamed overlays are out of the way while the journal changes, so that none is ever under another's name.
        temporary_paths = {}
        for name, previous_name in self._previous_overlay_names.items():
            if name != previous_name and previous_name in directory.file_signatures:
                temporary_paths[name] = generate_temporary_path(directory.path)
                directory.move_out_file(previous_name, temporary_paths[name])

        encoded_results = [encode_result(result, directory.path) for result in self._pending_results]
        directory.write(JOURNAL_FILENAME, encode_setup(self.setup, directory.path) + b"".join(encoded_results))
        for name, temporary_path in temporary_paths.items():
            directory.move_file(temporary_path, name)
        self._rewrite_tables(self._pending_results)
        self._pending_results = []
        self._is_open = True

    def validate_has_results(self) -> None:
        """Raise `InputError` if this run has produced nothing, and would displace results that are worth keeping."""
        if self._is_open or any(result.has_data for result in self._pending_results):
            return
        if not self._has_previous_results() and not any(map(self._is_recording, self.directory.file_signatures)):
            return
        failures = [f"{result.name}: {result.problem}".removesuffix(".") for result in self._pending_results]
        if len(failures) > MAX_LISTED_FAILURES:
            failures[MAX_LISTED_FAILURES:] = [f"and {len(failures) - MAX_LISTED_FAILURES} more"]
        raise InputError(
            f"No input could be read ({'; '.join(failures)}). The results in {self.directory.path} are unchanged."
        )

    def add_result(self, result: ImageResult, is_continuation: bool = False) -> None:
        """Store a result and its overlay. One with data is durable when this returns.

        Args:
            is_continuation: see `encode_result`.
        """
        if not self._is_open and not result.has_data:
            self._pending_results.append(result)
            return
        self.open()
        self.write_overlay(result)
        self._append_to_file(JOURNAL_FILENAME, encode_result(result, self.directory.path, is_continuation), sync=True)
        if not all(map(self.directory.is_unchanged, self._columns_by_table)):
            self._rewrite_tables(list(self.read_results().values()))
        elif not result.is_revision:
            for name, rows in _get_interim_rows([result]).items():
                self._append_to_file(name, encode_csv_rows(rows, self._columns_by_table[name]))

    def write_overlay(self, result: ImageResult) -> None:
        """Write the overlay that a still image's result carries, if any."""
        if result.rendering is not None and result.rendering.overlay_jpeg is not None:
            self.directory.write(result.rendering.overlay_path, result.rendering.overlay_jpeg)

    def read_results(self) -> dict[str, ImageResult]:
        """Return the results in the journal, by name."""
        self.open()
        _, results = read_journal(self.directory.path)
        return results

    def write_final_outputs(self, lot: LotResult, sources: Mapping[str, ImageSource]) -> dict[str, Any]:
        """Write all outputs, and return the summary."""
        summary = write_outputs(self.directory, lot, sources)
        self.directory.save_manifest()
        return summary

    def _has_previous_results(self) -> bool:
        return bool(self.directory.file_signatures) and not is_journal_empty(self.directory.path)

    def _is_recording(self, name: str) -> bool:
        """Return whether `name` is an overlay video that this run cannot produce again."""
        return name.endswith(".mp4") and name not in self._reproducible_names

    def _needs_archive(self, stale_overlay_names: Sequence[str]) -> bool:
        # A recording has no entry in the journal until its first object is counted.
        if any(map(self._is_recording, stale_overlay_names)):
            return True
        return (self._discards_results or bool(self.directory.unverified_names)) and self._has_previous_results()

    def _rewrite_tables(self, results: Sequence[ImageResult]) -> None:
        for name, rows in _get_interim_rows(results).items():
            columns = self._columns_by_table[name]
            header = to_csv([], columns)
            self.directory.write(name, header + encode_csv_rows(rows, columns))

    def _append_to_file(self, name: str, content: bytes, sync: bool = False) -> None:
        self.directory.touch()
        append_bytes(self.directory.path / name, content, sync)
        self.directory.register_file(name)
