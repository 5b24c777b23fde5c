"""The earlier runs of an output directory, each in a subdirectory of `earlier_results` until the user deletes it."""

import re
import shutil
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from d2agri.pipeline.corrected_result_store import CORRECTED_RESULTS_DIRECTORY
from d2agri.pipeline.corrections import CORRECTIONS_DIRECTORY
from d2agri.pipeline.journal import JOURNAL_FILENAME, read_start_time
from d2agri.pipeline.relocation import EARLIER_RESULTS_DIRECTORY
from d2agri.utils.filesystem import atomic_write, generate_temporary_path
from d2agri.utils.hashing import compute_file_hash
from d2agri.utils.output_protection import MANIFEST_FILENAME, OutputDirectory

RUN_DIRECTORY_PATTERN = re.compile(r"(?P<number>\d+)_\d{4}-\d\d-\d\d_\d{6}")


def _list_files(directory: Path, subdirectory_name: str) -> list[str]:
    paths = (directory / subdirectory_name).rglob("[!.]*")
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def _find_last_run(directory: Path) -> tuple[int, Path | None]:
    """Return the number and directory of the latest earlier run, or (0, None)."""
    runs = []
    for path in (directory / EARLIER_RESULTS_DIRECTORY).glob("*/"):
        match = RUN_DIRECTORY_PATTERN.fullmatch(path.name)
        if match:
            runs.append((int(match["number"]), path))
    return max(runs, default=(0, None))


def _is_same_run(directory: Path, run_directory: Path) -> bool:
    """Return whether `run_directory` has the journal and the corrections of `directory`."""
    for name in (JOURNAL_FILENAME, *_list_files(directory, CORRECTIONS_DIRECTORY)):
        content_hash = compute_file_hash(directory / name)
        if content_hash is None or content_hash != compute_file_hash(run_directory / name):
            return False
    return True


def _copy_run(directory: OutputDirectory, run_directory: Path) -> None:
    """Create `run_directory` atomically, with copies of all of the run's files except its overlays."""
    names = [MANIFEST_FILENAME, *(name for name in directory.file_signatures if "/" not in name)]
    names += _list_files(directory.path, CORRECTIONS_DIRECTORY)
    names += _list_files(directory.path, CORRECTED_RESULTS_DIRECTORY)
    staging_directory = generate_temporary_path(directory.path)
    try:
        for name in names:
            with atomic_write(staging_directory / name) as temporary_path:
                shutil.copyfile(directory.path / name, temporary_path)
        run_directory.parent.mkdir(exist_ok=True)
        staging_directory.rename(run_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def archive_run(directory: OutputDirectory, overlay_names: Iterable[str]) -> Path:
    """Keep the current run of `directory` as an earlier run, which is an output directory itself.

    The tables, journal and corrections are copied, so `directory` remains a valid run until its journal is replaced.
    If the process is killed before that, the next call continues with the same subdirectory.

    Args:
        overlay_names: the overlays and recordings to move there.

    Returns:
        The subdirectory.
    """
    last_number, run_directory = _find_last_run(directory.path)
    if run_directory is None or not _is_same_run(directory.path, run_directory):
        start_time = read_start_time(directory.path) or datetime.now().astimezone()
        run_name = f"{last_number + 1:03}_{start_time:%Y-%m-%d_%H%M%S}"
        run_directory = directory.path / EARLIER_RESULTS_DIRECTORY / run_name
        _copy_run(directory, run_directory)

    for name in filter(directory.is_unchanged, overlay_names):
        directory.move_out_file(name, run_directory / name)
    return run_directory
