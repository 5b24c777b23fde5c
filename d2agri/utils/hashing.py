"""Content hashes of files."""

import hashlib
from pathlib import Path


def compute_file_hash(path: Path) -> str | None:
    """Return the SHA-256 of a file in hexadecimal, or None if `path` is not a readable regular file."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
