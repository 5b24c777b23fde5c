"""Checks and locks that keep a command from overwriting its inputs, the user's files or another command's outputs."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from d2agri.errors import InputError
from d2agri.utils.filesystem import (
    TEMPORARY_PATH_PATTERN,
    atomic_write,
    generate_temporary_path,
    get_file_signature,
    read_json,
    to_absolute_path,
    write_text,
)
from d2agri.utils.hashing import compute_file_hash

# Lists the files that d2agri wrote into an output directory. No other file there may be replaced.
MANIFEST_FILENAME = ".d2agri-outputs.json"
# A writer touches the manifest before each write. A file that is newer by more than this was modified externally.
MAX_WRITE_DELAY_NS = 2 * 10**9

# The descriptors of the directories that this process has locked.
_locked_descriptors: set[int] = set()


def validate_not_exists(path: Path, option: str = "--out") -> None:
    """Raise `InputError` if `path` exists.

    Args:
        path: a path that is about to be written.
        option: the command-line option that sets `path`, for the error message.
    """
    if path.exists():
        raise InputError(f"{path} would be overwritten: move it, or choose another {option}.")


def validate_empty_directory(path: Path) -> None:
    """Raise `InputError` unless `path` is an empty directory or does not exist."""
    if path.is_dir() and not any(path.iterdir()):
        return
    if path.exists():
        raise InputError(f"{path} exists already and is not empty. Choose another --out.")


def validate_not_inputs(output_paths: Iterable[Path], inputs: Iterable[object]) -> None:
    """Raise `InputError` if an output path and an input resolve to the same file.

    Args:
        output_paths: the files that the command may replace or delete.
        inputs: the command's inputs. Those that are not paths, such as cameras, are ignored.
    """
    resolved_outputs = {path.resolve() for path in output_paths}
    if not resolved_outputs:
        return
    for source in inputs:
        if isinstance(source, Path) and source.resolve() in resolved_outputs:
            raise InputError(f"Writing {source} would replace this command's own input. Choose another --out.")


def _close_inherited_locks() -> None:
    """Keep forked children, such as data loader workers, from holding the locks of a parent that was killed."""
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, lock it against other writers, and delete the temporary files of a killed writer.

    The lock is held on the directory itself. It needs no lock file, and the operating system releases it when the
    process ends. A directory that this function created is removed on exit if it is still empty.

    Raises:
        InputError: if `directory` is a file, or is locked already.
    """
    import filelock

    if directory.is_file():
        raise InputError(f"{directory} is a file, but --out must be a directory.")
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    _locked_descriptors.add(descriptor)
    is_locked = False
    try:
        is_locked = filelock.lock_descriptor(descriptor, blocking=False)
        if not is_locked:
            raise InputError(f"Another d2agri command is writing into {directory}. Wait, or choose another --out.")
        _remove_temporary_paths(directory)
        yield
    finally:
        if is_locked and is_new:
            with suppress(OSError):  # The directory is not empty.
                directory.rmdir()
        _locked_descriptors.discard(descriptor)
        os.close(descriptor)


def _remove_temporary_paths(directory: Path) -> None:
    for path in directory.glob(TEMPORARY_PATH_PATTERN):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


class OutputDirectory:
    """An output directory whose manifest records the files that one command wrote.

    A file is registered if the command wrote it and it has not been modified since. Only registered files are
    replaced or deleted. Files are identified by name: their POSIX path relative to the directory. The manifest holds
    their content hashes too, so a copy of the directory is recognized although its modification times differ.

    Attributes:
        path: the directory.
        command: the name of the command that owns the directory.
        file_signatures: maps each registered name to the result of `get_file_signature`.
        unverified_names: registered files of a copied directory that have no recorded hash, and may have been edited.
        notes: messages for the user about files that were backed up.
    """

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        self.command = command
        self.file_signatures: dict[str, list[int] | None] = {}
        self.unverified_names: set[str] = set()
        self.notes: list[str] = []
        self._hashes: dict[str, str | None] = {}  # of registered files, computed when the manifest is saved
        self._manifest_path = path / MANIFEST_FILENAME
        if self._manifest_path.exists():
            self._load_manifest()

    def _load_manifest(self) -> None:
        manifest = read_json(self._manifest_path)
        if manifest["command"] != self.command:
            raise InputError(f"{self.path} holds the outputs of d2agri {manifest['command']}. Choose another --out.")
        is_copy = self._is_copy(manifest)
        for name, recorded_signature in manifest["files"].items():
            self._load_file(name, recorded_signature, manifest.get("hashes", {}).get(name), is_copy)

        # A killed writer recorded no signatures for the files that were in progress.
        latest_write_ns = self._manifest_path.stat().st_mtime_ns + MAX_WRITE_DELAY_NS
        for name in manifest.get("in_progress", ()):
            signature = self._get_signature(name)
            if signature is None or name in self.file_signatures:
                continue
            _, modified_ns = signature
            if is_copy:
                self.unverified_names.add(name)
            if is_copy or modified_ns <= latest_write_ns:
                self.file_signatures[name] = signature

    def _is_copy(self, manifest: dict[str, Any]) -> bool:
        """Return whether the manifest was written into another directory, so that modification times mean nothing."""
        if "inode" in manifest:
            return manifest["inode"] != self.path.stat().st_ino
        # A manifest from before 0.2.0 has no inode. A user does not edit each of several files.
        signatures = manifest["files"]
        return len(signatures) > 1 and all(self._get_signature(name) != signatures[name] for name in signatures)

    def _load_file(
        self, name: str, recorded_signature: list[int] | None, content_hash: str | None, is_copy: bool
    ) -> None:
        """Register a file of the manifest if it is unmodified."""
        signature = self._get_signature(name)
        if signature is None or recorded_signature is None or signature[0] != recorded_signature[0]:
            return
        if signature != recorded_signature:
            if content_hash is None and is_copy:
                self.unverified_names.add(name)
            elif content_hash is None or content_hash != compute_file_hash(self.path / name):
                return
        self.file_signatures[name] = signature
        self._hashes[name] = content_hash

    def _get_signature(self, name: str) -> list[int] | None:
        """Return None if the file does not exist, or if `name` points outside the directory."""
        path = self.path / name
        if not to_absolute_path(path).is_relative_to(to_absolute_path(self.path)):
            return None
        return get_file_signature(path)

    def validate_no_conflicts(self, names: Iterable[str], inputs: Iterable[object] = ()) -> None:
        """Raise `InputError` if one of `inputs` is registered, or one of `names` exists and is not registered."""
        if inputs:
            validate_not_inputs((self.path / name for name in self.file_signatures), inputs)
        for name in names:
            if name not in self.file_signatures:
                validate_not_exists(self.path / name)

    def save_manifest(self, in_progress: Iterable[str] = ()) -> None:
        """Write the manifest.

        Args:
            in_progress: the names that may be written before the manifest is saved again.
        """
        for name in self.file_signatures:
            if self._hashes.get(name) is None and self.is_unchanged(name):
                self._hashes[name] = compute_file_hash(self.path / name)
        manifest = {
            "command": self.command,
            "files": self.file_signatures,
            "hashes": {name: self._hashes.get(name) for name in self.file_signatures},
            "in_progress": list(in_progress),
            "inode": self.path.stat().st_ino,
        }
        write_text(self._manifest_path, json.dumps(manifest))

    def is_unchanged(self, name: str) -> bool:
        """Return whether the file has its registered signature, or neither exists nor is registered."""
        return get_file_signature(self.path / name) == self.file_signatures.get(name)

    def touch(self) -> None:
        """Update the manifest's modification time. Call this before writing a file that is in progress."""
        os.utime(self._manifest_path)

    def back_up_if_modified(self, name: str) -> Path:
        """Prepare to write `name`. An externally modified file of that name is renamed to STEM.edited.SUFFIX.

        Returns:
            The path to write to. Its parent directory exists.
        """
        path = self.path / name
        if path.exists() and not self.is_unchanged(name):
            candidates = (path.with_stem(f"{path.stem}.edited{index or ''}") for index in itertools.count())
            backup_path = next(candidate for candidate in candidates if not candidate.exists())
            path.rename(backup_path)
            self.notes.append(f"{name} was edited during the run, and is kept as {backup_path.name}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def register_file(self, name: str) -> None:
        """Record the current signature of a file that the command has written."""
        self.file_signatures[name] = get_file_signature(self.path / name)
        self._hashes.pop(name, None)

    def move_file(self, source_path: Path, name: str) -> None:
        """Move `source_path` to `name` and register it."""
        source_path.replace(self.back_up_if_modified(name))
        self.register_file(name)

    def move_out_file(self, name: str, destination_path: Path) -> None:
        """Move a registered file to `destination_path` and unregister it."""
        destination_path.parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).replace(destination_path)
        self.remove([name])

    @contextmanager
    def atomic_write(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that replaces `name`, and is registered, if the block exits without an exception."""
        with atomic_write(self.path / name, self.path) as temporary_path:
            yield temporary_path
            self.touch()
            self.back_up_if_modified(name)
        self.register_file(name)

    def write(self, name: str, content: str | bytes) -> None:
        """Write a file atomically and register it. Text is encoded as UTF-8."""
        if isinstance(content, str):
            content = content.encode(errors="backslashreplace")
        with self.atomic_write(name) as temporary_path:
            temporary_path.write_bytes(content)

    def remove(self, names: Iterable[str]) -> None:
        """Unregister `names`, and delete the unmodified files among them and any subdirectories left empty."""
        for name in list(names):
            if self.is_unchanged(name):
                (self.path / name).unlink(missing_ok=True)
            del self.file_signatures[name]
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # The subdirectory is not empty.
                    (self.path / parent).rmdir()


@contextmanager
def lock_output_directory(directory: Path, command: str) -> Iterator[OutputDirectory]:
    """Lock `directory` with `lock_directory`, and yield it as the `OutputDirectory` of `command`."""
    with lock_directory(directory):
        yield OutputDirectory(directory, command)


@contextmanager
def stage_output_directory(
    directory: Path, command: str, inputs: Iterable[object] = (), names: Iterable[str] = ()
) -> Iterator[Path]:
    """Collect a command's outputs in a staging directory, and publish them only if the command succeeds.

    The outputs replace those that `command` wrote into `directory` earlier, and no other file.

    Args:
        directory: the output directory.
        command: the name of the command.
        inputs: the command's inputs. It is an error if one of them is an earlier output.
        names: output names to check for conflicts before the work starts.

    Yields:
        The staging directory. Its files are moved into `directory` if the block exits without an exception.
    """
    with lock_output_directory(directory, command) as output_directory:
        output_directory.validate_no_conflicts(names, inputs)
        start_ns = time.time_ns()
        staging_directory = generate_temporary_path(directory)
        staging_directory.mkdir()
        try:
            yield staging_directory
            _publish_staged_files(staging_directory, output_directory, start_ns)
        finally:
            shutil.rmtree(staging_directory)


def _publish_staged_files(staging_directory: Path, output_directory: OutputDirectory, start_ns: int) -> None:
    staged_paths = {
        path.relative_to(staging_directory).as_posix(): path for path in staging_directory.rglob("*") if path.is_file()
    }
    # A conflicting file is an error only if it predates the command. A newer one is backed up.
    for name in staged_paths:
        destination = output_directory.path / name
        if destination.exists() and destination.stat().st_mtime_ns < start_ns:
            output_directory.validate_no_conflicts([name])

    output_directory.remove(output_directory.file_signatures.keys() - staged_paths.keys())
    output_directory.save_manifest(in_progress=staged_paths)
    for name, path in staged_paths.items():
        output_directory.move_file(path, name)
    output_directory.save_manifest()
