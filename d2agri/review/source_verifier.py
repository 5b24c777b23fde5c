"""Checks that the file of an image still has the content that its result was computed from."""

from pathlib import Path

from d2agri.errors import InputError
from d2agri.results.source_file import SourceFile
from d2agri.utils.filesystem import get_file_signature

# (inode, size, modification time, status change time) of each candidate path, or None where it is inaccessible.
type FileStates = tuple[tuple[int, ...] | None, ...]


class ImageUnavailableError(InputError):
    """The file of an image has been moved, deleted or replaced since the run."""


def _get_file_state(path: Path) -> tuple[int, ...] | None:
    """Unlike a signature, this changes even if a copy preserves the size and the modification time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _get_file_states(source_file: SourceFile) -> FileStates:
    return tuple(map(_get_file_state, source_file.candidate_paths))


def has_recorded_signature(source_file: SourceFile, path: Path) -> bool:
    """Return whether the file at `path` has the size and the modification time that the run recorded."""
    return get_file_signature(path) == list(source_file.signature)


def describe_unavailable_file(source_file: SourceFile) -> str:
    """Return what has happened to a file whose content cannot be found, as a clause."""
    state = "moved or deleted" if _get_file_state(Path(source_file.path)) is None else "replaced"
    return f"its file has been {state} since the run"


class SourceVerifier:
    """Locates input files by content. A file is hashed again only after it has changed. Any thread may use it."""

    def __init__(self) -> None:
        self._cache: dict[SourceFile, tuple[FileStates, Path | None]] = {}

    def find_path(self, source_file: SourceFile) -> Path | None:
        """Return `source_file.find_path()`."""
        states = _get_file_states(source_file)
        cached_states, path = self._cache.get(source_file, (None, None))
        if states != cached_states:
            path = source_file.find_path() if any(states) else None
            self._cache[source_file] = (states, path)
        return path

    def require_path(self, source_file: SourceFile) -> Path:
        """Return the result of `find_path`, and raise `ImageUnavailableError` if there is none."""
        path = self.find_path(source_file)
        if path is None:
            raise ImageUnavailableError(f"{source_file.path}: {describe_unavailable_file(source_file)}.")
        return path

    def is_known_unavailable(self, source_file: SourceFile, may_hash: bool) -> bool:
        """Check a file at a cost that allows polling all files of a run.

        Args:
            may_hash: whether a file that has not been verified yet may be read. Such a file is never read if it has
                the recorded signature.
        """
        if source_file not in self._cache:
            states = [state for state in _get_file_states(source_file) if state is not None]
            signatures = [(size, modification_time_ns) for _, size, modification_time_ns, _ in states]
            has_recorded_size = any(size == source_file.signature[0] for size, _ in signatures)
            if source_file.signature in signatures or (has_recorded_size and not may_hash):
                return False
        return self.find_path(source_file) is None
