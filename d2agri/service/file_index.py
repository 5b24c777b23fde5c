"""The files of a watched directory that are logged. It is kept on disk, so it outlasts the log files."""

import os
import sqlite3
from typing import NamedTuple

from d2agri.errors import InputError
from d2agri.issues import IssueCode
from d2agri.service.result_log import LogEntry, ResultLog

INDEX_FILENAME = ".d2agri-watched-files.sqlite"
# A transaction that a power failure undoes is restored from the log, so commits need not wait for the disk.
# With exclusive locking, the write-ahead log needs no shared memory, which network file systems lack.
SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS files (
    name BLOB, size INTEGER, mtime_ns INTEGER, ctime_ns INTEGER, sha256 TEXT, frame_number INTEGER, is_inspected INTEGER
);
CREATE INDEX IF NOT EXISTS files_by_name ON files (name);
CREATE INDEX IF NOT EXISTS files_by_frame ON files (frame_number);
CREATE INDEX IF NOT EXISTS files_by_hash ON files (sha256, mtime_ns);
"""


class FileRecord(NamedTuple):
    """One version of a file, under one name.

    Attributes:
        name: its path relative to the watched directory.
        ctime_ns: None if the record was restored from the log.
        sha256: of its content. None in a log of format 1.
        frame_number: of the line that has its result.
        is_inspected: False if the file was unreadable, or its name was rejected.
    """

    name: str
    size: int
    mtime_ns: int
    ctime_ns: int | None
    sha256: str | None
    frame_number: int
    is_inspected: bool


def build_file_record(entry: LogEntry, ctime_ns: int | None = None) -> FileRecord:
    """Return the record of a log entry that has `file`."""
    size, mtime_ns = entry["file"]
    is_inspected = entry.get("issue_codes") not in (IssueCode.UNREADABLE, IssueCode.VIEW_NAME_INVALID)
    return FileRecord(entry["photo"], size, mtime_ns, ctime_ns, entry.get("sha256"), entry["frame"], is_inspected)


class FileIndex:
    """Finds records by name or by content. One thread may use it at a time.

    Args:
        log: its directory stores the index. Entries that the index lacks are added from its files.

    Raises:
        InputError: if the index cannot be opened.
    """

    def __init__(self, log: ResultLog) -> None:
        path = log.directory / INDEX_FILENAME
        try:
            self._connection = sqlite3.connect(path, check_same_thread=False)
            self._connection.executescript(SCHEMA)
            (last_frame_number,) = self._connection.execute("SELECT max(frame_number) FROM files").fetchone()
            with self._connection, log.lock:
                for entry in log.read_entries(last_frame_number or 0, key="file"):
                    self._insert_record(build_file_record(entry))
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} cannot be opened ({error}). If deleted, it is rebuilt from the log.") from error

    def close(self) -> None:
        self._connection.close()

    def add_record(self, record: FileRecord) -> None:
        with self._connection:
            self._insert_record(record)

    def get_latest_record(self, name: str) -> FileRecord | None:
        """Return the last version of the file with this name."""
        records = self._select_records("name = ? ORDER BY rowid DESC LIMIT 1", os.fsencode(name))
        return records[0] if records else None

    def find_records(self, sha256: str) -> list[FileRecord]:
        """Return the records with this content, oldest first."""
        return self._select_records("sha256 = ? ORDER BY rowid", sha256)

    def find_unhashed_records(self, size: int, mtime_ns: int) -> list[FileRecord]:
        """Return the records of format 1 with this signature."""
        return self._select_records("sha256 IS NULL AND mtime_ns = ? AND size = ?", mtime_ns, size)

    def set_hash(self, frame_number: int, sha256: str) -> None:
        """Complete the record of format 1 that has `frame_number`."""
        with self._connection:
            statement = "UPDATE files SET sha256 = ? WHERE frame_number = ? AND sha256 IS NULL"
            self._connection.execute(statement, (sha256, frame_number))

    def _insert_record(self, record: FileRecord) -> None:
        # A name may contain bytes that are not UTF-8.
        self._connection.execute("INSERT INTO files VALUES (?,?,?,?,?,?,?)", (os.fsencode(record.name), *record[1:]))

    def _select_records(self, condition: str, *parameters: object) -> list[FileRecord]:
        rows = self._connection.execute(f"SELECT * FROM files WHERE {condition}", parameters)
        return [FileRecord(os.fsdecode(name), *values) for name, *values in rows]
