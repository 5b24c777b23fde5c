"""The interface of a job. The base class is the `count` job, which only counts and measures.

A job is immutable, and each method is a function of its arguments. The pipeline calls them in this order:

1. `includes_instance` and `grade_instances`, for each image or frame, on any thread.
2. `merge_grades`, for each object that was tracked through a video.
3. `make_decisions`, for each result in input order, and `flush_decisions` after the last.
4. `aggregate_sample`, for each sample and for the whole lot.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from d2agri.calibration.scale import Scale
from d2agri.errors import InputError
from d2agri.issues import Issue
from d2agri.jobs.decisions import Decision, DecisionState
from d2agri.jobs.settings import JobSettings
from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results import Grades, ImageResult, InstanceResult, Row
from d2agri.results.columns import get_object_columns, get_size_column
from d2agri.results.image_result import ImageContent

SCALE_OPTIONS_HINT = "Pass --dpi, --mm-per-px, --reference, --sheet or --calibration."


@dataclass(frozen=True, kw_only=True)
class Grading:
    """What a job derives from one image.

    Attributes:
        instance_grades: for each counted instance. Missing columns of the job are left empty.
        quality_flags: additional flags, by the index of a counted instance.
        image_values: additional columns of photos.csv.
        tables: rows that `aggregate_sample` needs, which it finds in `ImageResult.job_tables`.
        guide_lines: (K, 2) polylines to draw in the overlay.
    """

    instance_grades: Sequence[Grades]
    quality_flags: Mapping[int, frozenset[QualityFlag]] = field(default_factory=dict)
    image_values: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    guide_lines: Sequence[np.ndarray] = ()
    issues: Sequence[Issue] = ()


class SampleData(NamedTuple):
    """The input of `Job.aggregate_sample`: one sample, or the whole lot."""

    instances: Sequence[InstanceResult]
    images: Sequence[ImageResult]
    decisions: Mapping[int, Decision]  # those of the whole lot, by number


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What a job concludes about a sample or the lot.

    Attributes:
        passed: None if the job has no limits.
        outcome: `passed` in words, with the placeholder `{scope}` for "lot" or "sample".
        issues: what the verdict needs but could not be determined.
        figures: additional keys of summary.json.
        sample_values: additional columns of samples.csv.
        tables: shown in the report below the headline, by title.
        grid: rows with `photo`, `row` and `column`, which the report draws as a map of each image.
        files: the rows of each of `Job.output_files` that is to be written.
        instance_grades: grades that depend on the whole sample, for each of its instances; or empty.
    """

    headline: str
    passed: bool | None = None
    outcome: str | None = None
    issues: Sequence[Issue] = ()
    notes: Sequence[str] = ()
    figures: Mapping[str, Any] = field(default_factory=dict)
    sample_values: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    grid: Sequence[Row] = ()
    files: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    instance_grades: Sequence[Grades] = ()


class Defect(NamedTuple):
    """A group of instances that the report colors and lists: those whose `column` equals `value`."""

    name: str
    column: str
    value: bool
    severity_column: str | None = None  # higher is worse. By default, shorter is worse.


class Job:
    """Counts and measures. Subclasses add grades, decisions and a verdict.

    Args:
        settings: an instance of `settings_class`.
        class_names: the classes of the model or labels.
        scale: the calibration of the lot.
    """

    settings_class: ClassVar[type[JobSettings]] = JobSettings
    # The columns that the job adds to objects.csv.
    columns: ClassVar[tuple[str, ...]] = ()
    # The column that colors an instance in overlays, and its values if they are not the classes.
    category_column: ClassVar[str] = "class"
    categories: ClassVar[tuple[str, ...]] = ()
    # The column that holds `Decision.number`, if the job makes decisions.
    decision_column: ClassVar[str | None] = None
    # The .csv and .jsonl files that `Verdict.files` may contain.
    output_files: ClassVar[tuple[str, ...]] = ()
    # For the report: the job's defects, and the keys of `Grading.image_values` to show in its table of images.
    defects: ClassVar[tuple[Defect, ...]] = ()
    overview_columns: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any, class_names: Sequence[str], scale: Scale) -> None:
        self.settings = settings
        self.class_names = tuple(class_names)
        self.scale = scale
        ignored_classes = match_class_names(class_names, settings.ignore_classes)
        self.counted_classes = frozenset(class_names) - {scale.reference} - ignored_classes
        for column in settings.size_limits:
            if scale.unit == "px" and "_mm" in column:
                raise InputError(f"size_limits.{column} requires a scale. {SCALE_OPTIONS_HINT}")

    # Description

    @property
    def checks_class_sizes(self) -> bool:
        """Whether the job tests instances against the nominal size of their class."""
        return False

    @property
    def view_count(self) -> int:
        """The number of still images that show the same objects, and are decided together."""
        return 1

    @property
    def distribution_columns(self) -> list[str]:
        """The columns that get statistics and a histogram."""
        return [self.get_size_column("length"), self.get_size_column("width"), self.get_size_column("area")]

    def get_size_column(self, size_field: str) -> str:
        """Return the column of a size in the lot's unit, such as `length_mm` for "length"."""
        return get_size_column(size_field, self.scale.unit)

    def get_object_columns(self, has_video: bool) -> list[str]:
        """Return the columns of objects.csv."""
        return get_object_columns(self.scale.unit, self.columns, has_video, bool(self.settings.regions))

    def describe_classes(self) -> list[str]:
        """Return lines that say how the job treats the classes, for the user to check before the run."""
        return []

    def get_category(self, instance: InstanceResult) -> str:
        """Return the instance's value of `category_column`."""
        return instance.grades.get(self.category_column, instance.class_name)

    def format_caption(self, instance: InstanceResult) -> str:
        """Return the instance's caption in an overlay."""
        return " ".join(filter(None, [self.get_category(instance), format_size(instance)]))

    # Validation of the inputs

    def is_auxiliary_file(self, path: Path) -> bool:
        """Return whether a file among the inputs is data for the job, and not an image to inspect."""
        return False

    def validate_image_names(self, names: Collection[str]) -> None:
        """Raise `InputError` if the job cannot run on images with these names."""

    def validate_video(self) -> None:
        """Raise `InputError` if the job cannot run on video."""

    # Grading

    def includes_instance(self, instance: MeasuredInstance, pixels: np.ndarray) -> bool:
        """Return whether an instance in the (H, W, 3) BGR image `pixels` gets a row."""
        return instance.name in self.counted_classes

    def grade_instances(self, image: ImageContent) -> Grading:
        """Grade `image.counted_instances`."""
        return Grading(instance_grades=[{} for _ in image.counted_indices])

    def merge_grades(self, observations: Sequence[InstanceResult]) -> Grades:
        """Return the grades of a tracked object that are not the median or mode of its observations."""
        return {}

    # Decisions

    def make_decisions(
        self, state: DecisionState, result: ImageResult, standalone: bool = False
    ) -> tuple[DecisionState, list[Decision]]:
        """Decide the objects that are final once `result` is known.

        Args:
            state: from the previous call, or `DecisionState()` for the first result of a lot.
            result: an image, or the newly ended tracks of a video.
            standalone: decides the image's objects at once, without waiting for further views of them.

        Returns:
            The next state, and the new decisions.
        """
        return state, []

    def flush_decisions(self, state: DecisionState) -> list[Decision]:
        """Decide the objects that still wait for further views after the last input."""
        return []

    # Aggregation

    def is_empty(self, result: ImageResult) -> bool:
        """Return whether an input shows nothing that the job looks for, which keeps the lot from passing."""
        return not result.instances

    def count_objects(self, instances: Sequence[InstanceResult]) -> int:
        """Return the number of physical objects. Several instances may be views of one."""
        return len(instances)

    def aggregate_sample(self, sample: SampleData) -> Verdict:
        """Return the verdict on one sample or on the whole lot."""
        class_table = build_frequency_table([instance.class_name for instance in sample.instances], "class")
        class_counts = {f"{name}_count": 0 for name in sorted(self.counted_classes)}
        class_counts |= {f"{row['class']}_count": row["count"] for row in class_table}
        return Verdict(
            headline=f"{len(sample.instances)} objects",
            tables={"Classes": class_table},
            sample_values=class_counts if len(class_counts) > 1 else {},
        )


def match_class_names(names: Iterable[str], patterns: Iterable[str]) -> set[str]:
    """Return the `names` that equal one of `patterns`, ignoring case."""
    folded_patterns = {pattern.casefold() for pattern in patterns}
    return {name for name in names if name.casefold() in folded_patterns}


def build_frequency_table(values: Sequence[str], column: str) -> list[Row]:
    """Return a row for each distinct value, in sorted order, with `column`, `count` and `percent`."""
    return [
        {column: value, "count": count, "percent": 100 * count / len(values)}
        for value, count in sorted(Counter(values).items())
    ]


def format_size(instance: InstanceResult) -> str | None:
    """Return "LENGTH x WIDTH mm", or None if the size is not known in millimeters."""
    if instance.unit != "mm" or instance.size is None or not instance.size.length:
        return None
    return f"{instance.size.length:.1f} x {instance.size.width:.1f} mm"
