"""The memory usage of a process, on Linux."""

import mmap
from pathlib import Path


def read_resident_mb(pid: int | str = "self") -> float:
    """Return the resident set size of a process, in megabytes of 10^6 bytes."""
    resident_page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return resident_page_count * mmap.PAGESIZE / 1e6
