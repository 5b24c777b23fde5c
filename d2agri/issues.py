"""Reasons why the results of an image, a video or a sample are incomplete.

Code branches on `Issue.code` only. `format_issues` renders the text of the `problem` column, which nothing parses.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto


class IssueCode(StrEnum):
    """The values appear in the `issue_codes` column and in journals, so they never change."""

    # Inputs
    UNREADABLE = auto()
    VIDEO_INTERRUPTED = auto()
    CORRECTIONS_NOT_APPLIED = auto()
    DUPLICATE_IMAGE = auto()
    IMAGE_IN_OTHER_SAMPLE = auto()
    FRAMES_DROPPED = auto()
    RETURN_AMBIGUOUS = auto()
    CAMERA_STALLED = auto()
    CAMERA_RESOLUTION_DIFFERS = auto()
    CAMERA_RATE_DIFFERS = auto()
    # Detection
    NOTHING_FOUND = auto()
    REGION_OUTSIDE_IMAGE = auto()
    # Calibration
    NO_SCALE = auto()
    REFERENCE_MAY_BE_COUNTED = auto()
    REFERENCE_REJECTED = auto()
    SHEET_NOT_LOCATED = auto()
    SHEET_PARTLY_VISIBLE = auto()
    SHEET_PATCHES_CLIPPED = auto()
    # Jobs
    TRAY_OUTSIDE_IMAGE = auto()
    NO_DEPTH = auto()
    RATE_UNAVAILABLE = auto()
    TOLERANCE_NOT_CHECKED = auto()
    # The service
    VIEW_NAME_INVALID = auto()
    VIEW_LATE = auto()
    VIEWS_MISSING = auto()
    # Samples
    IMAGE_MISSING = auto()
    SAMPLE_EMPTY = auto()
    LOT_HAS_EMPTY_SAMPLES = auto()
    # Text in a journal of format 1 that matches no other code.
    OTHER = auto()


_MESSAGE_TEMPLATES = {
    IssueCode.UNREADABLE: "{reason}",
    IssueCode.VIDEO_INTERRUPTED: "cut off after {frame_count} frames",
    IssueCode.CORRECTIONS_NOT_APPLIED: "cannot be measured again with the corrections: {reason}",
    IssueCode.DUPLICATE_IMAGE: "a copy of {original}, so it is not counted",
    IssueCode.IMAGE_IN_OTHER_SAMPLE: "the same image as {other} of another sample, so the lot counts it twice",
    IssueCode.RETURN_AMBIGUOUS: "{count} objects were taken for earlier ones that returned, but may be new",
    IssueCode.FRAMES_DROPPED: "objects may be missed or counted twice, as frames were dropped for up to {seconds} s",
    IssueCode.CAMERA_STALLED: "objects may be missed, as the camera has stopped delivering frames",
    IssueCode.CAMERA_RESOLUTION_DIFFERS: "the camera delivers {actual} px instead of the requested {requested}",
    IssueCode.CAMERA_RATE_DIFFERS: "the camera delivers {actual} frames per second instead of {requested}",
    IssueCode.NOTHING_FOUND: "nothing was found, though the picture is not blank",
    IssueCode.REGION_OUTSIDE_IMAGE: "a region lies outside its {width} x {height} px",
    IssueCode.NO_SCALE: "no millimetres: {reason}",
    IssueCode.REFERENCE_MAY_BE_COUNTED: "the {reference} may be among those counted",
    IssueCode.REFERENCE_REJECTED: "an object is neither counted nor used for the scale: {reason}",
    IssueCode.SHEET_NOT_LOCATED: "the count is not limited to the sheet's field",
    IssueCode.SHEET_PARTLY_VISIBLE: "a part of the sheet's field is out of view",
    IssueCode.SHEET_PATCHES_CLIPPED: "the sheet's grey patches are too bright or too dark to correct the colours",
    IssueCode.TRAY_OUTSIDE_IMAGE: "no tray map: the tray's corners lie outside the photo",
    IssueCode.NO_DEPTH: "no positions: {reason}",
    IssueCode.RATE_UNAVAILABLE: "no {rate} rate, as {reason}",
    IssueCode.TOLERANCE_NOT_CHECKED: "{count} not checked, for a flag or as diameters_mm lacks their type",
    IssueCode.VIEW_NAME_INVALID: "not inspected, as its name does not have the form NAME_1, NAME_2 and so on",
    IssueCode.VIEW_LATE: "it has no vote, as the objects of {group} were decided before it arrived",
    IssueCode.VIEWS_MISSING: "decided from {count} of {view_count} views",
    IssueCode.IMAGE_MISSING: "not among the photos that were done",
    IssueCode.SAMPLE_EMPTY: "no photo belongs to it",
    IssueCode.LOT_HAS_EMPTY_SAMPLES: "{count} of {sample_count} samples have no photo",
    IssueCode.OTHER: "{text}",
}


@dataclass(frozen=True)
class Issue:
    """One reason why results are incomplete.

    Attributes:
        code: the stable identifier.
        parameters: the values that the code's message names.
        frame_count: for an issue of a video's frames, the number of frames that had it.
    """

    code: IssueCode
    parameters: Mapping[str, str | int] = field(default_factory=dict)
    frame_count: int | None = None

    def __hash__(self) -> int:
        return hash((self.code, frozenset(self.parameters.items()), self.frame_count))


def format_issue(issue: Issue) -> str:
    """Render an issue as an English clause."""
    message = _MESSAGE_TEMPLATES[issue.code].format_map(issue.parameters)
    if issue.frame_count is None:
        return message
    return f"{message} in {issue.frame_count} frames"


def format_issues(issues: Iterable[Issue]) -> str | None:
    """Render the `problem` column: the messages separated by semicolons, or None without issues."""
    return "; ".join(format_issue(issue) for issue in issues) or None


def format_issue_codes(issues: Iterable[Issue]) -> str | None:
    """Render the `issue_codes` column: the distinct codes separated by spaces, or None without issues."""
    return " ".join(dict.fromkeys(issue.code for issue in issues)) or None
