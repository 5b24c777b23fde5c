"""The journal of a run: JSON Lines with its `RunSetup`, and then each `ImageResult` as it is finished.

All outputs are made from the journal, so a resumed run equals an uninterrupted one. The field names of the stored
types are the keys of this format: changing one requires a new `FORMAT_VERSION` and a step in `journal_migration`.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from d2agri.data.formats.coco import to_coco_annotations
from d2agri.errors import InputError
from d2agri.io.sample_table import SampleTableEntry
from d2agri.issues import Issue, IssueCode
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.pipeline import journal_migration
from d2agri.pipeline.relocation import decode_source_file, encode_source_file, get_base_directory, relocate_arguments
from d2agri.pipeline.run_setup import RunSetup
from d2agri.results import ImageResult, InstanceResult
from d2agri.results.image_result import EncodedDetections, ExclusionCounts, Rendering, VideoSummary
from d2agri.results.instance_result import InstanceSize, PixelSize, TrackSummary
from d2agri.utils.filesystem import validate_format_version

JOURNAL_FILENAME = ".d2agri-journal.jsonl"
FORMAT_VERSION = 2
# Corrections are stored separately, and means are derived.
_UNSTORED_FIELDS = ("content", "corrections", "means")
# What a corrupt line raises.
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


def prepare_for_journal(result: ImageResult, rendering: Rendering, setup: RunSetup) -> ImageResult:
    """Replace a still image's `content` with what the journal stores. Any thread may call this."""
    content = result.content
    assert content is not None
    annotations = to_coco_annotations(content.detections, 0, include_scores=True, use_rle=setup.has_model)
    quality_flags = [instance.flags for instance in content.instances]
    encoded_detections = EncodedDetections(content.detections.class_names, annotations, quality_flags)
    return replace(result, content=None, encoded_detections=encoded_detections, rendering=rendering)


def _to_json_value(value: Any) -> Any:
    """Convert what `json` cannot. It writes a named tuple as an array."""
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, InstanceResult | Issue | EncodedDetections):
        return vars(value)
    if isinstance(value, SampleTableEntry):
        return {"members": value.image_regions, "weight_g": value.weight_g, "notes": value.extra_columns}
    return value.item()  # a NumPy scalar


def _encode_line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":"), default=_to_json_value).encode() + b"\n"


def encode_setup(setup: RunSetup, directory: Path) -> bytes:
    """Return the first line of the journal in `directory`."""
    base_directory = str(get_base_directory(directory))
    return _encode_line({"d2agri_format": FORMAT_VERSION, "base_directory": base_directory, **vars(setup)})


def encode_result(result: ImageResult, directory: Path, is_continuation: bool = False) -> bytes:
    """Return the line of a result in the journal in `directory`.

    Args:
        is_continuation: marks a further part of a video, whose instances follow those of its earlier parts.
    """
    entry = {field.name: getattr(result, field.name) for field in fields(result) if field.name not in _UNSTORED_FIELDS}
    if result.rendering is not None:
        entry["rendering"] = (result.rendering.overlay_path, result.rendering.preview)
    if result.source_file is not None:
        entry["source_file"] = encode_source_file(result.source_file, get_base_directory(directory))
    return _encode_line(entry | {"is_continuation": is_continuation})


def _decode_setup(entry: dict[str, Any], base_directory: Path) -> RunSetup:
    original_directory = Path(entry.pop("base_directory"))
    arguments = relocate_arguments(entry["arguments"], original_directory, base_directory)
    sample_table = {
        name: SampleTableEntry([tuple(member) for member in stored["members"]], stored["weight_g"], stored["notes"])
        for name, stored in entry["sample_table"].items()
    }
    return RunSetup(**{**entry, "sample_table": sample_table, "arguments": arguments})


def _decode_instance(entry: Mapping[str, Any]) -> InstanceResult:
    # An absent optional value is None, which `and` passes through.
    converted = {
        "size": entry["size"] and InstanceSize(*entry["size"]),
        "pixel_size": entry["pixel_size"] and PixelSize(*entry["pixel_size"]),
        "center": tuple(entry["center"]),
        "box": tuple(entry["box"]),
        "color": entry["color"] and tuple(entry["color"]),
        "quality_flags": frozenset(map(QualityFlag, entry["quality_flags"])),
        "track": entry["track"] and TrackSummary(*entry["track"]),
    }
    return InstanceResult(**{**entry, **converted})


def _decode_detections(entry: Mapping[str, Any]) -> EncodedDetections:
    quality_flags = [frozenset(map(QualityFlag, flags)) for flags in entry["quality_flags"]]
    return EncodedDetections(tuple(entry["class_names"]), entry["annotations"], quality_flags)


def _decode_issue(entry: Mapping[str, Any]) -> Issue:
    return Issue(IssueCode(entry["code"]), entry["parameters"], entry["frame_count"])


def decode_result(entry: Mapping[str, Any], base_directory: Path) -> ImageResult:
    """Convert a parsed line from `encode_result`. `base_directory` is from `get_base_directory`."""
    source_file = entry["source_file"]
    rendering = entry["rendering"] and Rendering(*entry["rendering"])
    preview_url = rendering.preview.get("url") if rendering and rendering.preview else None
    converted = {
        "instances": tuple(map(_decode_instance, entry["instances"])),
        "issues": tuple(map(_decode_issue, entry["issues"])),
        "dpi": entry["dpi"] and tuple(entry["dpi"]),
        "exclusions": entry["exclusions"] and ExclusionCounts(*entry["exclusions"]),
        "video": entry["video"] and VideoSummary(*entry["video"]),
        "source_file": source_file and decode_source_file(source_file, base_directory, preview_url),
        "encoded_detections": entry["encoded_detections"] and _decode_detections(entry["encoded_detections"]),
        "rendering": rendering,
    }
    values = {**entry, **converted}
    del values["is_continuation"]
    return ImageResult(**values)


def _read_entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines in the current format. A last line without its newline was interrupted, and is skipped."""
    with path.open("rb") as file:
        entries = (json.loads(line) for line in file if line.endswith(b"\n"))
        header: dict[str, Any] = next(entries, {})
        version = header.pop("d2agri_format")
        validate_format_version(path, version, FORMAT_VERSION)
        if version == 1:
            yield from journal_migration.migrate_format_1(header, list(entries), get_base_directory(path.parent))
        else:
            yield header
            yield from entries


def _merge_entries(
    entries: Iterator[dict[str, Any]], base_directory: Path, include_revisions: bool
) -> dict[str, ImageResult]:
    results: dict[str, ImageResult] = {}
    instances_by_name: dict[str, list[InstanceResult]] = {}
    for entry in entries:
        if entry["is_revision"] and not include_revisions and entry["name"] in results:
            continue
        result = decode_result(entry, base_directory)
        if entry["is_continuation"]:
            instances_by_name[result.name] += result.instances
            # Only some parts of a video have a preview.
            if result.rendering is None or not result.rendering.preview:
                result = replace(result, rendering=results[result.name].rendering)
        else:
            instances_by_name[result.name] = list(result.instances)
        results[result.name] = result
    return {name: replace(result, instances=tuple(instances_by_name[name])) for name, result in results.items()}


def read_journal(directory: Path, include_revisions: bool = True) -> tuple[RunSetup, dict[str, ImageResult]]:
    """Read the journal in an output directory, in any released format.

    Args:
        include_revisions: False returns each image's result from before the check for scale outliers, which a
            resumed run repeats with its own inputs, if the journal has that result.

    Returns:
        The run's setup, and the latest result of each input by name, with the parts of each video joined.

    Raises:
        InputError: if the journal is corrupt, or has a newer format.
    """
    path = directory / JOURNAL_FILENAME
    base_directory = get_base_directory(directory)
    entries = _read_entries(path)
    try:
        setup = _decode_setup(next(entries), base_directory)
        return setup, _merge_entries(entries, base_directory, include_revisions)
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        raise InputError(f"{path} is corrupt, so its run cannot be resumed. Repeat it without --resume.") from error


def read_start_time(directory: Path) -> datetime | None:
    """Return when a journal's run started or, failing that, the journal's modification time. None without one."""
    path = directory / JOURNAL_FILENAME
    if not path.exists():
        return None
    try:
        return datetime.fromisoformat(next(_read_entries(path))["start_time"])
    except (InputError, *_PARSE_ERRORS):
        return datetime.fromtimestamp(path.stat().st_mtime).astimezone()


def is_journal_empty(directory: Path) -> bool:
    """Return whether a journal can be read, and has at most the results of inputs that failed without an instance."""
    entries = _read_entries(directory / JOURNAL_FILENAME)
    try:
        next(entries)
        return all(entry["failed"] and not entry["instances"] for entry in entries)
    except (InputError, FileNotFoundError, *_PARSE_ERRORS):
        return False


def append_bytes(path: Path, content: bytes, sync: bool = False) -> None:
    """Append all of `content` or, if the disk is full, none of it. With `sync`, it survives a power failure."""
    with path.open("ab", buffering=0) as file:
        original_size = file.tell()
        remaining = memoryview(content)
        try:
            while remaining:
                written_count = file.write(remaining)
                remaining = remaining[written_count:]
            if sync:
                os.fdatasync(file.fileno())
        except OSError as error:
            file.truncate(original_size)
            raise OSError(error.errno, error.strerror, str(path)) from None
