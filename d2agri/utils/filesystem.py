"""Size-limited file reading and atomic file writing."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

from d2agri.errors import InputError

CONFIG_DIRECTORY = Path(str(resources.files("d2agri.configs")))
BUNDLED_MODEL_DIRECTORY = Path(__file__).parents[1] / "shipped"
MAX_TEXT_BYTES = 2**30
CORRUPT_WEIGHTS_MESSAGE = "its weights are damaged, or were modified after it was written. Copy the file again."

_TEMPORARY_PREFIX = ".partial-"
_TEMPORARY_ID_LENGTH = 8
# Matches the names that `generate_temporary_path` returns.
TEMPORARY_PATH_PATTERN = _TEMPORARY_PREFIX + "[0-9a-f]" * _TEMPORARY_ID_LENGTH + "*"


def to_absolute_path(path: Path) -> Path:
    """Return an absolute path without `..`. Symbolic links are not resolved, so files keep their user-visible names."""
    return Path(os.path.normpath(path.absolute()))


def read_bytes(path: Path) -> bytes:
    """Read a file of at most `MAX_TEXT_BYTES` bytes, and raise `InputError` for a larger one."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB. Split it into several files.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """Read a UTF-8 file with an optional byte order mark, and raise `InputError` for another encoding."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Open it in an editor and save it with that encoding.") from error


def read_json(path: Path) -> Any:
    """Parse a JSON file, and raise `InputError` if it is invalid."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: invalid or truncated JSON at line {error.lineno} ({error.msg}).") from error
    except RecursionError as error:
        raise InputError(f"{path}: its JSON is nested too deeply to be parsed.") from error


def validate_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `InputError` if the format `version` of the file at `path` is newer than `max_version`."""
    if version > max_version:
        raise InputError(
            f"{path} has format {version}, but this d2agri reads formats up to {max_version}. Upgrade d2agri."
        )


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialize `value` as strict JSON (no NaN or infinity), without escaping non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent)


def format_timestamp(seconds: float | None = None) -> str:
    """Format a time as ISO 8601 local time with a UTC offset.

    Args:
        seconds: seconds since the Unix epoch. Defaults to the current time.
    """
    if seconds is None:
        seconds = time.time()
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


def generate_temporary_path(directory: Path, suffix: str = "") -> Path:
    """Return a unique hidden path in `directory`. Nothing is created."""
    random_id = uuid.uuid4().hex[:_TEMPORARY_ID_LENGTH]
    return directory / f"{_TEMPORARY_PREFIX}{random_id}{suffix}"


@contextmanager
def atomic_write(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Write a file so that it appears complete or not at all.

    Args:
        path: the destination. Its parent directories are created.
        temporary_directory: a directory on the same file system. Defaults to the parent of `path`.

    Yields:
        A temporary path to write to. It replaces `path` if the block exits without an exception.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = generate_temporary_path(temporary_directory or path.parent, path.suffix)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8. Surrogates, as in undecodable file names, are written as escapes."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def get_file_signature(path: Path) -> list[int] | None:
    """Return [size in bytes, modification time in nanoseconds], or None if `path` does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    return [status.st_size, status.st_mtime_ns]
