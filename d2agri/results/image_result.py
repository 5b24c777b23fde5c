"""The result of one input: an image, a frame or a whole video."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from d2agri.data.formats.coco import read_shape
from d2agri.io.images import ImageSource
from d2agri.issues import Issue, IssueCode, format_issue_codes, format_issues
from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results.columns import Row
from d2agri.results.instance_result import InstanceResult
from d2agri.results.source_file import SourceFile
from d2agri.structures import Detections, Mask


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageContent:
    """The pixels and contours that grading and drawing need. They are never stored.

    Attributes:
        source: None for a video frame or an array.
        pixels: (H, W, 3) BGR.
        instances: the measurements of all `detections`, in their order.
        counted_indices: the indices of the instances that get a row.
        guide_lines: (K, 2) polylines to draw, such as regions.
    """

    name: str
    source: ImageSource | None
    pixels: np.ndarray
    detections: Detections
    instances: Sequence[MeasuredInstance]
    counted_indices: Sequence[int]
    guide_lines: tuple[np.ndarray, ...] = ()

    @property
    def counted_instances(self) -> list[MeasuredInstance]:
        return [self.instances[index] for index in self.counted_indices]

    @property
    def uncounted_instances(self) -> list[MeasuredInstance]:
        """References, and instances that the job excludes."""
        counted_indices = set(self.counted_indices)
        return [instance for index, instance in enumerate(self.instances) if index not in counted_indices]


@dataclass(frozen=True)
class EncodedDetections:
    """All detections of an image as the journal stores them, including those without a row.

    Attributes:
        annotations: one COCO annotation for each detection.
        quality_flags: the flags of each detection.
    """

    class_names: Sequence[str]
    annotations: Sequence[Mapping[str, Any]]
    quality_flags: Sequence[frozenset[QualityFlag]]

    def with_classes(self, class_names: Sequence[str]) -> Self:
        """Return a copy whose category ids index `class_names`, which must contain the classes that it uses."""
        annotations = [
            {**annotation, "category_id": class_names.index(self.class_names[annotation["category_id"] - 1]) + 1}
            for annotation in self.annotations
        ]
        return replace(self, class_names=class_names, annotations=annotations)

    def decode(self, height: int, width: int) -> Detections:
        """Return the detections, for an image of this size."""
        boxes = []
        class_indices = []
        scores = []
        masks: list[Mask | None] = []
        for annotation in self.annotations:
            x, y, box_width, box_height = annotation["bbox"]
            boxes.append((x, y, x + box_width, y + box_height))
            class_indices.append(annotation["category_id"] - 1)
            shape = read_shape(dict(annotation), "")
            scores.append(shape.score)
            if shape.polygons:
                masks.append(Mask.from_polygons(shape.polygons, height, width))
            else:
                masks.append(next(iter(shape.masks), None))
        return Detections.from_arrays(boxes, class_indices, self.class_names, height, width, scores, masks)


class ExclusionCounts(NamedTuple):
    """How many instances the job's regions and size limits excluded."""

    outside_regions: int
    outside_size_limits: int


class VideoSummary(NamedTuple):
    """The totals of a video so far. A video is journaled in parts, each with its newly decided instances only."""

    frame_count: int
    instance_count: int
    truncated_count: int
    unconfirmed_track_count: int
    is_finished: bool
    dropped_frame_count: int | None = None  # None for a file


class CorrectionSummary(NamedTuple):
    """The manual corrections that were applied to an image."""

    is_checked: bool
    removed_count: int  # of the model's detections
    detection_ids: Sequence[int]  # the id in the corrections of each detection
    excluded_ids: Sequence[int]  # of the objects in excluded regions, which are not among the detections


class Rendering(NamedTuple):
    """The images that were drawn while the input's pixels were in memory."""

    overlay_path: str  # relative to the output directory
    preview: Mapping[str, Any]  # JSON values for report.html
    overlay_jpeg: bytes | None = None  # until it is written to `overlay_path`


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageResult:
    """The result of one image, frame or video. Each stage of the pipeline returns an extended copy.

    Attributes:
        instances: the counted objects.
        issues: why the results are incomplete.
        failed: whether the input could not be read. A video keeps the instances from before the failure.
        height, width: in pixels. 0 if no image was decoded.
        mm_per_px: at the image's center. None if the sizes are not in millimeters.
        input_scale: the factor by which the image was resized for the network.
        reached_limit: whether the model's limit on detections had to be raised.
        dpi: the file's (horizontal, vertical) resolution tag.
        exclusions: None if the job has neither regions nor size limits.
        job_values: the job's columns of photos.csv.
        job_tables: the job's further rows for this image, by table name.
        is_revision: whether the image was measured again, because of corrections or because the other images
            contradict its scale.
        time: the modification time of `source_file`, in ISO 8601.
        frame_number: the image's position among the run's inputs, from 1.
        means: the means of the job's distributions and of the color, by column.
        content: present until the result is prepared for the journal, where `encoded_detections` replaces it.
    """

    # From measuring and grading
    name: str
    instances: tuple[InstanceResult, ...] = ()
    issues: tuple[Issue, ...] = ()
    failed: bool = False
    height: int = 0
    width: int = 0
    mm_per_px: float | None = None
    camera_height_mm: float | None = None
    input_scale: float | None = None
    reached_limit: bool = False
    dpi: tuple[float, ...] | None = None
    exclusions: ExclusionCounts | None = None
    job_values: Mapping[str, Any] = field(default_factory=dict)
    job_tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    content: ImageContent | None = field(default=None, repr=False)
    video: VideoSummary | None = None
    corrections: CorrectionSummary | None = None
    is_revision: bool = False

    # For the journal
    source_file: SourceFile | None = None
    time: str | None = None
    encoded_detections: EncodedDetections | None = field(default=None, repr=False)
    rendering: Rendering | None = field(default=None, repr=False)

    # From aggregation
    frame_number: int | None = None
    sample: str | None = None
    means: Mapping[str, float | None] | None = None

    @property
    def is_image(self) -> bool:
        """Whether it is a still image that was read, and is not a duplicate."""
        return self.video is None and not self.failed and not self.is_duplicate

    @property
    def is_duplicate(self) -> bool:
        """Whether it stands for a copy of another input of its sample, and so has no instances."""
        return any(issue.code is IssueCode.DUPLICATE_IMAGE for issue in self.issues)

    @property
    def has_data(self) -> bool:
        """False for a duplicate, and for an input that failed before it gave an instance."""
        return bool(self.instances) or not (self.failed or self.is_duplicate)

    @property
    def is_finished(self) -> bool:
        """False for a video that was stopped before its end."""
        return self.video is None or self.video.is_finished

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of objects.csv, with None for an empty cell."""
        rows = [instance.to_row() for instance in self.instances]
        if self.corrections is not None:
            for row, instance in zip(rows, self.instances, strict=True):
                row["corrected"] = instance.correction
        return rows

    @property
    def problem(self) -> str | None:
        """The issues in English, or None if the results are complete."""
        return format_issues(self.issues)

    @property
    def issue_codes(self) -> str | None:
        """The codes of the issues, separated by spaces, or None if the results are complete."""
        return format_issue_codes(self.issues)

    @property
    def detections(self) -> Detections:
        """All objects in the image, including references and others that have no row."""
        if self.content is not None:
            return self.content.detections
        if self.encoded_detections is None:
            raise ValueError(f"{self.name} has no detections, because it is a video or could not be read.")
        return self.encoded_detections.decode(self.height, self.width)

    @property
    def dpi_tag(self) -> str | None:
        """The resolution tag as text, such as "300" or "600 x 1200"."""
        if not self.dpi:
            return None
        return " x ".join(dict.fromkeys(f"{dpi:.0f}" for dpi in self.dpi))

    def with_name(self, name: str) -> Self:
        """Return a copy for the same content under another name."""
        instances = tuple(replace(instance, image_name=name) for instance in self.instances)
        job_tables = {table: [{**row, "photo": name} for row in rows] for table, rows in self.job_tables.items()}
        return replace(self, name=name, instances=instances, job_tables=job_tables)

    def with_issues(self, issues: Sequence[Issue]) -> Self:
        """Return a copy with `issues` appended."""
        return replace(self, issues=(*self.issues, *issues))

    @property
    def row(self) -> Row:
        """Its row of photos.csv."""
        if self.video is not None:
            row = self._get_video_columns(self.video)
        elif not self.is_image:
            row = {"photo": self.name, "problem": self.problem, "issue_codes": self.issue_codes}
        else:
            row = self._get_image_columns()
        if self.time is not None:
            row["time"] = self.time
        if self.corrections is not None:
            row["checked"] = self.corrections.is_checked
            row["corrected"] = sum(instance.correction is not None for instance in self.instances)
            row["removed"] = self.corrections.removed_count
            row["left_out"] = len(self.corrections.excluded_ids)
        # The released column order: a revision has `sample` before `frame`, and any other result after it.
        if self.is_revision and self.sample is not None:
            row["sample"] = self.sample
        if self.frame_number is not None:
            row["frame"] = self.frame_number
        if self.sample is not None:
            row["sample"] = self.sample
        if self.means is not None:
            row["flagged"] = sum(bool(instance.quality_flags) for instance in self.instances)
            row |= {f"{column}_mean": mean for column, mean in self.means.items()}
        return row

    def _get_image_columns(self) -> Row:
        row: Row = {
            "photo": self.name,
            "objects": len(self.instances),
            "cut_by_edge": sum(instance.is_truncated for instance in self.instances),
            "width_px": self.width,
            "height_px": self.height,
            "mm_per_px": self.mm_per_px,
            "input_scale": self.input_scale,
            "reached_limit": self.reached_limit,
            "problem": self.problem,
            "issue_codes": self.issue_codes,
            "dpi_tag": self.dpi_tag,
        }
        if self.exclusions is not None:
            row |= self.exclusions._asdict()
        if self.camera_height_mm is not None:
            row["camera_height_mm"] = self.camera_height_mm
        row.update(self.job_values)
        return row

    def _get_video_columns(self, video: VideoSummary) -> Row:
        row: Row = {
            "photo": self.name,
            "objects": video.instance_count,
            "cut_by_edge": video.truncated_count,
            "reached_limit": self.reached_limit,
            "frames": video.frame_count,
        }
        if video.dropped_frame_count is not None:
            row["dropped_frames"] = video.dropped_frame_count
        frame_columns = {
            "width_px": self.width,
            "height_px": self.height,
            "mm_per_px": self.mm_per_px,
            "input_scale": self.input_scale,
            "camera_height_mm": self.camera_height_mm,
        }
        row |= {column: value for column, value in frame_columns.items() if value}
        row["flickers"] = video.unconfirmed_track_count
        row["problem"] = self.problem
        row["issue_codes"] = self.issue_codes
        return row
