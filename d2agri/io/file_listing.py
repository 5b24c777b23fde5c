"""Recursive listing of input files, and their classification by suffix."""

import os
from functools import cache
from pathlib import Path

from PIL import Image

from d2agri.utils.output_protection import MANIFEST_FILENAME

# Formats that Pillow only identifies, or decodes by running another program.
UNSUPPORTED_PILLOW_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
# Camera raw files cannot be decoded. They are recognized so that they get an error instead of being skipped.
RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
VIDEO_SUFFIXES = {
    ".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4",
    ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv",
}  # fmt: skip

# Metadata directories that macOS archives and Synology servers create.
SYSTEM_DIRECTORY_NAMES = {"__MACOSX", "@eaDir"}
# Entries of a d2agri output directory that are never inputs.
OUTPUT_ENTRY_NAMES = {"overlays", "earlier_results", "corrections", "trained_models", "contact_sheet.jpg"}


def is_image_file(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a supported image format. The file is not opened."""
    return path.suffix.lower() in _get_image_suffixes()


def is_raw_file(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a camera raw format."""
    return path.suffix.lower() in RAW_SUFFIXES


def is_video_file(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a video container."""
    return path.suffix.lower() in VIDEO_SUFFIXES


@cache
def _get_image_suffixes() -> set[str]:
    format_by_suffix = Image.registered_extensions()  # Loads Pillow's plugins, which fills Image.OPEN.
    readable_formats = Image.OPEN.keys() - UNSUPPORTED_PILLOW_FORMATS
    suffixes = {suffix for suffix, image_format in format_by_suffix.items() if image_format in readable_formats}
    return suffixes | HEIF_SUFFIXES | {".mpo"}


def list_files(directory: Path) -> list[Path]:
    """List the files below `directory`, excluding hidden files, system metadata and d2agri's generated images.

    Symbolic links are followed, and each directory is visited once.

    Returns:
        The files of each directory in name order, followed by those of its subdirectories.
    """
    files: list[Path] = []
    visited_directories = set()
    for parent_name, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        resolved_parent = parent.resolve()
        if resolved_parent in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(resolved_parent)

        excluded_names = SYSTEM_DIRECTORY_NAMES
        if MANIFEST_FILENAME in file_names:
            excluded_names = SYSTEM_DIRECTORY_NAMES | OUTPUT_ENTRY_NAMES
        subdirectory_names[:] = _filter_and_sort_names(subdirectory_names, excluded_names)
        files.extend(parent / name for name in _filter_and_sort_names(file_names, excluded_names))
    return files


def _filter_and_sort_names(names: list[str], excluded_names: set[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name not in excluded_names)


def get_relative_names(paths: list[Path]) -> list[str]:
    """Return each of the absolute `paths` in POSIX form, relative to their deepest common directory."""
    if not paths:
        return []
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root).as_posix() for path in paths]
