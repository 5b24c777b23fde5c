"""Inspects each image in a directory once, identified by its content."""

import fcntl
import hashlib
import signal
import stat
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from d2agri.errors import InputError
from d2agri.io.file_listing import is_image_file, list_files
from d2agri.io.images import EmbeddedImage, ImageWithMetadata, read_image_with_metadata
from d2agri.issues import Issue, IssueCode
from d2agri.pipeline.image_processor import make_read_issue
from d2agri.pipeline.scale_outliers import is_resolution_dependent, may_be_resized, read_image_size
from d2agri.results import ImageResult
from d2agri.results.source_file import UNCOMPRESSED_SUFFIXES
from d2agri.service.background_task import BackgroundTask
from d2agri.service.file_index import FileIndex, FileRecord, build_file_record
from d2agri.service.inspection_service import InspectionService
from d2agri.utils.filesystem import format_timestamp

SCAN_INTERVAL_SECONDS = 0.25
# A file that may be partially written is logged once it has been unchanged for the first time. One that almost
# certainly is gets the second.
PARTIAL_FILE_TIMEOUT_SECONDS = 5
UNFINISHED_FILE_TIMEOUT_SECONDS = 60
# A file ends in this if its writer has set its size in advance. Most formats decode such a file without an error.
ZERO_RUN = bytes(32)
JPEG_END_MARKER = b"\xff\xd9"


class _Signature(NamedTuple):
    """The change time reveals a replacement that preserves the size and the modification time."""

    size: int
    mtime_ns: int
    ctime_ns: int


class _PendingFile(NamedTuple):
    """A watched file that is not yet logged."""

    signature: _Signature
    unchanged_since: float  # from `time.monotonic`
    timeout: float = 0  # until when it is not read again, in seconds after `unchanged_since`


def _read_signature(path: Path) -> _Signature | None:
    """None unless `path` is a regular file. Reading a named pipe would block."""
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _Signature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease while any local process can write. False if leases are unavailable for the file."""
    try:
        with path.open("rb") as file:
            # A writer that breaks the lease raises this signal, which is ignored, instead of the fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _choose_timeout(content: bytes, is_readable: bool) -> float:
    """Return for how many seconds a file with this content must be unchanged before it is logged."""
    if content.endswith(ZERO_RUN):
        written_content = content.rstrip(b"\0")
        if is_readable and written_content.endswith(JPEG_END_MARKER):  # Some cameras pad their files.
            return 0
        # An uncompressed image with a black background has other runs of zeros too, well beyond its header.
        if written_content and ZERO_RUN not in written_content[len(written_content) // 2 :]:
            return UNFINISHED_FILE_TIMEOUT_SECONDS
        return PARTIAL_FILE_TIMEOUT_SECONDS
    return 0 if is_readable else PARTIAL_FILE_TIMEOUT_SECONDS


class DirectoryWatcher(BackgroundTask):
    """Logs each image file below a directory, in order of modification time.

    A file is read when its signature is equal in two consecutive scans. The directory is polled because file system
    events cover neither the files that arrived while the service was stopped, nor writes to a network share by
    another host. The task fails with `InputError` if the directory is removed.
    """

    description = "The directory watcher"

    def __init__(self, service: InspectionService, directory: Path) -> None:
        super().__init__()
        self._service = service
        self._directory = directory
        self._index = FileIndex(service.log)
        # These two hold only the files that exist, which bounds the memory.
        self._finished_signatures: dict[str, _Signature] = {}
        self._pending_files: dict[str, _PendingFile] = {}

    def run(self) -> None:
        with closing(self):
            while not self.stop_event.is_set():
                self.process_scan()
                self.stop_event.wait(SCAN_INTERVAL_SECONDS)

    def close(self) -> None:
        """Release the index. `run` does this when it ends."""
        self._index.close()

    def process_scan(self) -> None:
        """Scan the directory once, and log the files that are complete."""
        stable_names = self._update_pending_files(self._scan_directory())
        self.report_progress()
        with self._service.view_groups.suspend_timeouts(list(self._pending_files)):
            for name in self._defer_resized_images(stable_names):
                if self.stop_event.is_set():
                    return
                if self._process_file(name):
                    self._finished_signatures[name] = self._pending_files.pop(name).signature
                self.report_progress()

    def _scan_directory(self) -> dict[str, _Signature]:
        """Return the signatures of the image files by relative path."""
        directory = self._directory
        if not directory.is_dir():
            raise InputError(f"The watched directory {directory} does not exist. Restore it, and restart the service.")
        signatures = {}
        for path in list_files(directory):
            if not is_image_file(path) or self._service.job.is_auxiliary_file(path):
                continue
            signature = _read_signature(path)
            if signature is not None:
                signatures[path.relative_to(directory).as_posix()] = signature
        return signatures

    def _update_pending_files(self, signatures: dict[str, _Signature]) -> list[str]:
        """Return the unlogged files that have not changed since the last scan, in order of modification time."""
        finished_signatures = {}
        pending_files = {}
        stable_names = []
        for name, signature in signatures.items():
            pending_file = self._pending_files.get(name)
            if pending_file is not None and pending_file.signature == signature:
                pending_files[name] = pending_file
                stable_names.append(name)
            elif self._finished_signatures.get(name) == signature or self._is_indexed(name, signature):
                finished_signatures[name] = signature
            else:
                pending_files[name] = _PendingFile(signature, time.monotonic())
        self._finished_signatures = finished_signatures
        self._pending_files = pending_files
        return sorted(stable_names, key=lambda name: signatures[name].mtime_ns)

    def _is_indexed(self, name: str, signature: _Signature) -> bool:
        record = self._index.get_latest_record(name)
        return record is not None and (record.size, record.mtime_ns, record.ctime_ns) == signature

    def _defer_resized_images(self, names: list[str]) -> list[str]:
        """Move the images that may be resized ones to the end, so that they are compared with the others."""
        if len(names) < 2 or not is_resolution_dependent(self._service.job.scale):
            return names
        sizes = {}
        for name in names:
            sizes[name] = read_image_size(self._directory / name)
            self.report_progress()
        counts = Counter(filter(None, sizes.values()))
        deferred_sizes = set()
        for size, count in counts.items():
            for other_size, other_count in counts.items():
                # Of equally frequent sizes, the smaller is more likely the resized one.
                if (count, size) < (other_count, other_size) and may_be_resized(size, other_size):
                    deferred_sizes.add(size)
        return sorted(names, key=lambda name: sizes[name] in deferred_sizes)

    def _process_file(self, name: str) -> bool:
        """Return whether the file is finished. Otherwise it may be partially written, and must be retried."""
        path = self._directory / name
        pending_file = self._pending_files[name]
        signature = pending_file.signature
        unchanged_seconds = time.monotonic() - pending_file.unchanged_since
        if unchanged_seconds < pending_file.timeout:
            return False
        if unchanged_seconds < UNFINISHED_FILE_TIMEOUT_SECONDS and _is_open_for_writing(path):
            return False

        # The same bytes are hashed and decoded.
        content = b""
        image: ImageWithMetadata | Issue | None = None
        try:
            content = path.read_bytes()
        except OSError as error:
            image = Issue(IssueCode.UNREADABLE, {"reason": f"cannot be read ({error.strerror})."})
        if _read_signature(path) != signature:
            return False
        sha256 = hashlib.sha256(content).hexdigest()

        same_file = self._find_same_file(name, signature, content, sha256)
        if same_file is not None:
            record = FileRecord(name, *signature, sha256, same_file.frame_number, same_file.is_inspected)
            self.retry_write(partial(self._index.add_record, record))
            return True

        image = image or self._decode_new_image(name, content, sha256)
        is_unreadable = isinstance(image, Issue) and image.code == IssueCode.UNREADABLE
        timeout = _choose_timeout(content, is_readable=not is_unreadable)
        if unchanged_seconds < timeout:
            self._pending_files[name] = pending_file._replace(timeout=timeout)
            return False
        self._log_file(name, signature, sha256, image)
        return True

    def _find_same_file(self, name: str, signature: _Signature, content: bytes, sha256: str) -> FileRecord | None:
        """Return the record of a logged file that was only moved, touched or given its trailer, and needs no line."""
        for record in self._index.find_records(sha256):
            if record.name == name:
                return record
            # A move preserves the modification time. A file whose name was rejected is inspected under its new one.
            is_moved = record.mtime_ns == signature.mtime_ns and not self._is_present(record)
            if is_moved and (record.is_inspected or self._is_valid_name(record.name)):
                return record

        # Some formats decode completely without their last bytes.
        previous = self._index.get_latest_record(name)
        if previous is not None and previous.is_inspected and previous.size < len(content):
            prefix_hash = hashlib.sha256(content[: previous.size]).hexdigest()
            if prefix_hash == previous.sha256:
                return previous

        # A log of format 1 identifies a file only by its name, size and modification time.
        unhashed_records = self._index.find_unhashed_records(signature.size, signature.mtime_ns)
        # Copying changes the modification time, but the size suffices to identify a compressed file under its name.
        is_compressed = Path(name).suffix.lower() not in UNCOMPRESSED_SUFFIXES
        if is_compressed and previous is not None and previous.sha256 is None and previous.size == signature.size:
            unhashed_records.append(previous)
        for record in unhashed_records:
            if record.name == name or not self._is_present(record):
                self.retry_write(partial(self._index.set_hash, record.frame_number, sha256))
                return record
        return None

    def _is_present(self, record: FileRecord) -> bool:
        signature = _read_signature(self._directory / record.name)
        return signature is not None and (signature.size, signature.mtime_ns) == (record.size, record.mtime_ns)

    def _is_valid_name(self, name: str) -> bool:
        try:
            self._service.job.validate_image_names([name])
        except InputError:
            return False
        return True

    def _decode_new_image(self, name: str, content: bytes, sha256: str) -> ImageWithMetadata | Issue:
        """Return the image, or the reason why it is not inspected."""
        for record in self._index.find_records(sha256):
            if record.is_inspected:
                return Issue(IssueCode.DUPLICATE_IMAGE, {"original": record.name})
        source = EmbeddedImage(self._directory / name, content)
        try:
            image = read_image_with_metadata(source)
        except InputError as error:
            return make_read_issue(error, source)
        return image if self._is_valid_name(name) else Issue(IssueCode.VIEW_NAME_INVALID)

    def _log_file(self, name: str, signature: _Signature, sha256: str, image: ImageWithMetadata | Issue) -> None:
        fields = {"file": [signature.size, signature.mtime_ns], "sha256": sha256}
        if isinstance(image, Issue):
            result = ImageResult(name=name, issues=(image,), failed=True)
            write = partial(self._service.log_result, result, format_timestamp(), fields)
        else:
            write = partial(self._service.inspect_image, name, self._directory / name, image, fields)
        entry, _ = self.retry_write(write)
        self.retry_write(partial(self._index.add_record, build_file_record(entry, signature.ctime_ns)))
