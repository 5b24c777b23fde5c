"""Migration of journal entries from earlier formats, as plain JSON values.

Format 1 stored rows of the output tables, and English sentences in place of issues. This module spells out that
format's keys and sentences, so that it does not depend on the current column lists or messages.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from d2agri.pipeline.relocation import infer_original_directory
from d2agri.results.source_file import SourceFile

type Entry = dict[str, Any]

_ISSUE_PATTERNS = {
    "video_interrupted": r"cut off after (?P<frame_count>\d+) frames",
    "nothing_found": r"nothing was found, though the picture is not blank",
    "region_outside_image": r"a region lies outside its (?P<width>\d+) x (?P<height>\d+) px",
    "no_scale": r"no millimetres: (?P<reason>.*)",
    "reference_may_be_counted": r"the (?P<reference>.*) may be among those counted",
    "reference_rejected": r"an object is neither counted nor used for the scale: (?P<reason>.*)",
    "sheet_not_located": r"the count is not limited to the sheet's field",
    "sheet_partly_visible": r"a part of the sheet's field is out of view",
    "sheet_patches_clipped": r"the sheet's grey patches are too bright or too dark to correct the colours",
    "tray_outside_image": r"no tray map: the tray's corners lie outside the photo",
    "no_depth": r"no positions: (?P<reason>.*)",
}
_INTEGER_PARAMETERS = ("frame_count", "width", "height")

_SIZE_COLUMNS = ("length_{}", "width_{}", "area_{}2", "perimeter_{}", "major_axis_{}", "minor_axis_{}")
_TRACK_COLUMNS = ("first_frame", "last_frame", "views", "decided_time", "decided_x_px", "decided_y_px")
# The columns that each job added to objects.csv, and to photos.csv.
_JOB_OBJECT_COLUMNS = {
    "pecan": ("grade", "reason", "nut", "decision"),
    "rice": ("ratio", "asymmetry", "broken", "yellowness", "yellow", "chalky", "chalky_share", "whole_length"),
    "seedling": ("stage", "row", "column"),
    "tomato": ("pick_order", "x_mm", "y_mm", "z_mm", "diameter_mm"),
    "filter_bag": ("type", "roundness", "within_tolerance"),
}
_JOB_IMAGE_COLUMNS = ("cells", "empty_cells", "emergence_percent", "uniformity_percent", "unripe")


def _make_issue(code: str, parameters: Mapping[str, Any], frame_count: int | None = None) -> Entry:
    return {"code": code, "parameters": parameters, "frame_count": frame_count}


def _parse_issue(sentence: str, is_video: bool) -> Entry:
    frame_count = None
    suffix_match = re.fullmatch(r"(.*) in (\d+) frames", sentence) if is_video else None
    if suffix_match:
        sentence = suffix_match[1]
        frame_count = int(suffix_match[2])
    for code, pattern in _ISSUE_PATTERNS.items():
        match = re.fullmatch(pattern, sentence, re.DOTALL)
        if match:
            parameters = {
                name: int(text) if name in _INTEGER_PARAMETERS else text for name, text in match.groupdict().items()
            }
            return _make_issue(code, parameters, frame_count)
    return _make_issue("other", {"text": sentence}, frame_count)


def _parse_issues(problem: str | None, failed: bool, is_video: bool) -> list[Entry]:
    """The text of an unreadable image is one error message. That of an unreadable video starts with one."""
    if not problem:
        return []
    if failed and not is_video:
        return [_make_issue("unreadable", {"reason": problem})]
    sentences = problem.split("; ")
    issues = [_make_issue("unreadable", {"reason": sentences.pop(0)})] if failed else []
    return issues + [_parse_issue(sentence, is_video) for sentence in sentences]


def _get_vector(row: Entry, columns: Sequence[str]) -> list[Any] | None:
    if row.get(columns[0]) is None:
        return None
    return [row[column] for column in columns]


def _migrate_instance(row: Entry, detection_index: int | None, job_name: str) -> Entry:
    unit = "mm" if "length_mm" in row else "px"
    return {
        "image_name": row["photo"],
        "number": row["object"],
        "detection_index": detection_index,
        "class_name": row["class"],
        "score": row["score"],
        "unit": unit,
        "size": _get_vector(row, [column.format(unit) for column in _SIZE_COLUMNS]),
        "pixel_size": _get_vector(row, ("length_px", "width_px", "area_px2")),
        "angle": row["angle_deg"],
        "center": _get_vector(row, ("x_px", "y_px")),
        "box": _get_vector(row, ("x1_px", "y1_px", "x2_px", "y2_px")),
        "color": _get_vector(row, ("lab_l", "lab_a", "lab_b")),
        "quality_flags": row["flags"].split(),
        "grades": {column: row.get(column) for column in _JOB_OBJECT_COLUMNS.get(job_name, ())},
        "region": row.get("region"),
        "sample": row.get("sample"),
        "track": _get_vector(row, _TRACK_COLUMNS),
    }


def _describe_source_file(record: Entry) -> SourceFile:
    preview = record["for_page"] or {}
    return SourceFile(record["source"], tuple(record["stamp"]), preview_url=preview.get("url"))


def _migrate_source_file(record: Entry, original_directory: Path) -> Entry | None:
    if not record["source"]:
        return None
    return {
        "path": os.path.relpath(record["source"], original_directory),
        "absolute_path": record["source"],
        "signature": record["stamp"],
        "sha256": None,
    }


def _migrate_record(record: Entry, header: Entry, original_directory: Path) -> Entry:
    row = record["row"]
    is_video = "frames" in row
    video = None
    if is_video:
        video = [row["frames"], row["objects"], row["cut_by_edge"], row["flickers"], record["finished"]]

    detection_indices = [None] * len(record["rows"]) if is_video else record["indices"]
    instances = [
        _migrate_instance(object_row, detection_index, header["settings"]["job"])
        for object_row, detection_index in zip(record["rows"], detection_indices, strict=True)
    ]
    encoded_detections = None
    if record["annotations"] is not None:
        encoded_detections = {
            "class_names": header["class_names"],
            "annotations": record["annotations"],
            "quality_flags": record["flags"],
        }
    return {
        "name": row["photo"],
        "instances": instances,
        "issues": _parse_issues(row["problem"], record["failed"], is_video),
        "failed": record["failed"],
        "height": row.get("height_px", 0),
        "width": row.get("width_px", 0),
        "mm_per_px": row.get("mm_per_px"),
        "camera_height_mm": row.get("camera_height_mm"),
        "input_scale": row.get("input_scale"),
        "reached_limit": row.get("reached_limit", False),
        "dpi": [float(dpi) for dpi in row["dpi_tag"].split(" x ")] if row.get("dpi_tag") else None,
        "exclusions": _get_vector(row, ("outside_regions", "outside_size_limits")),
        "job_values": {column: row[column] for column in _JOB_IMAGE_COLUMNS if column in row},
        "job_tables": {"cells": record["cells"]} if record["cells"] else {},
        "video": video,
        "source_file": _migrate_source_file(record, original_directory),
        "time": row.get("time"),
        "encoded_detections": encoded_detections,
        "rendering": [record["overlay"], record["for_page"]] if record["overlay"] else None,
        "frame_number": row.get("frame"),
        "sample": row.get("sample"),
        "is_continuation": record["continues"],
        "is_revision": record["revised"],
    }


def _migrate_header(header: Entry) -> Entry:
    return {
        "class_names": header["class_names"],
        "scale": header["scale"],
        "settings": header["settings"],
        "origin": header["origin"],
        "notes": header["notes"],
        "subdirectories": header["folders"],
        "video_names": header["videos"],
        "sample_table": {
            name: {"members": entry["places"], "weight_g": entry["weight_g"], "notes": entry["notes"]}
            for name, entry in header["samples"].items()
        },
        "unlabeled_count": header["absent"].get("had no labels", 0),
        "arguments": header.get("arguments", {}),
    }


def migrate_format_1(header: Entry, records: Sequence[Entry], base_directory: Path) -> Iterator[Entry]:
    """Yield the header and then each record of a journal of format 1 in `base_directory`, as entries of format 2."""
    source_files = [_describe_source_file(record) for record in records if record["source"]]
    original_directory = infer_original_directory(source_files, base_directory)
    yield _migrate_header(header) | {"base_directory": str(original_directory)}
    for record in records:
        yield _migrate_record(record, header, original_directory)
