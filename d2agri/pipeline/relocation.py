"""The paths in a journal, which stay valid when its directory is moved or copied, with or without the inputs."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from d2agri.results.source_file import SourceFile
from d2agri.utils.filesystem import to_absolute_path

EARLIER_RESULTS_DIRECTORY = "earlier_results"
# The search for the inputs of a moved journal of format 1 is limited to these many inputs and parent directories.
MAX_PROBED_FILES = 20
MAX_PROBED_PARENTS = 2


def get_base_directory(directory: Path) -> Path:
    """Return the directory that a journal's paths are relative to. An earlier run keeps that of its origin."""
    directory = to_absolute_path(directory)
    if directory.parent.name == EARLIER_RESULTS_DIRECTORY:
        return directory.parent.parent
    return directory


def encode_source_file(source_file: SourceFile, base_directory: Path) -> dict[str, Any]:
    """Return the JSON values of a `SourceFile`."""
    return {
        "path": os.path.relpath(source_file.path, base_directory),
        "absolute_path": source_file.fallback_path or source_file.path,
        "signature": source_file.signature,
        "sha256": source_file.sha256,
    }


def decode_source_file(entry: Mapping[str, Any], base_directory: Path, preview_url: str | None = None) -> SourceFile:
    """Invert `encode_source_file`. The relative path takes precedence, unless only the absolute path exists.

    Args:
        preview_url: of the result's preview, which identifies a file that has no hash.
    """
    absolute_path = entry["absolute_path"]
    source_file = SourceFile(absolute_path, tuple(entry["signature"]), entry["sha256"])
    if source_file.sha256 is None:
        source_file = source_file._replace(preview_url=preview_url)
    path = str(to_absolute_path(base_directory / entry["path"]))
    if path == absolute_path or (Path(absolute_path).exists() and not Path(path).exists()):
        return source_file
    return source_file._replace(path=path, fallback_path=absolute_path)


def relocate_arguments(arguments: Mapping[str, Any], original_directory: Path, base_directory: Path) -> dict[str, Any]:
    """Update the absolute paths in `RunSetup.arguments` that have moved along with the output directory."""

    def relocate_value(value: Any) -> Any:
        if isinstance(value, list):
            return [relocate_value(element) for element in value]
        if not isinstance(value, str) or not Path(value).is_absolute():
            return value
        path = to_absolute_path(base_directory / os.path.relpath(value, original_directory))
        return str(path) if path.exists() else value

    return {key: relocate_value(value) for key, value in arguments.items()}


def infer_original_directory(source_files: Sequence[SourceFile], base_directory: Path) -> Path:
    """Infer where a journal of format 1 was written, which it does not record.

    If none of its inputs exists, this looks for one below the parents of `base_directory`, by each suffix of its path.

    Returns:
        `base_directory`, unless an input is found to have moved along with it.
    """
    if any(Path(source_file.path).exists() for source_file in source_files):
        return base_directory
    for source_file in source_files[:MAX_PROBED_FILES]:
        path = Path(source_file.path)
        for original_root, root in product(reversed(path.parents), base_directory.parents[:MAX_PROBED_PARENTS]):
            if source_file.matches_file(root / path.relative_to(original_root)):
                return original_root / base_directory.relative_to(root)
    return base_directory
