"""The pecan job: grades nuts by length and width, and sends each to a bin or recirculates it."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import permutations
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field, PositiveFloat

from d2agri.calibration.scale import Scale
from d2agri.errors import InputError
from d2agri.jobs.base import (
    SCALE_OPTIONS_HINT,
    Grading,
    Job,
    SampleData,
    Verdict,
    build_frequency_table,
    format_size,
    match_class_names,
)
from d2agri.jobs.decisions import Decision, DecisionState, parse_view_name
from d2agri.jobs.settings import JobSettings
from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results import Grades, ImageResult, InstanceResult
from d2agri.results.image_result import ImageContent
from d2agri.structures.boxes import compute_bounding_box, find_intersections
from d2agri.tracking.association import associate_points

RECIRCULATE = "recirculate"
GRADED = "graded"  # a class whose bin depends on the nut's size
DECISIONS_FILE = "decisions.jsonl"
# How far a nut may move between two views, as a fraction of the image's size.
MAX_VIEW_SHIFT = 0.5
# The observations of a tracked nut that must agree on a bin.
MIN_TRACK_VOTES = 2
# A nut that lies on another leaves a concavity in its mask. If the upper nut covers this fraction of the lower one's
# area inside that one's convex hull, the concavity is an occlusion and not a dent.
MIN_OCCLUDED_FRACTION = 0.03
# The flags that make a size unreliable, with their text in the `reason` column. The first match applies.
RECIRCULATION_REASONS = {
    QualityFlag.CUT_BY_EDGE: "cut by the edge",
    QualityFlag.BOX_ONLY: "no outline",
    QualityFlag.NO_OUTLINE: "no outline",
    QualityFlag.NO_SCALE: "not measured",
    QualityFlag.IN_PIECES: "in pieces",
}


def _validate_descending(limits: list[float]) -> list[float]:
    if limits != sorted(limits, reverse=True):
        raise ValueError(f"the limits must be in descending order, got {limits}")
    return limits


class PecanSettings(JobSettings):
    class_name_keys = (*JobSettings.class_name_keys, "graded_classes", "scrap_classes", "uncracked_classes")

    graded_classes: list[str]
    scrap_classes: list[str]
    uncracked_classes: list[str]
    length_mm: Annotated[list[PositiveFloat], AfterValidator(_validate_descending)]
    width_mm: Annotated[list[PositiveFloat], AfterValidator(_validate_descending)]
    strict: bool
    stacked_by: Literal["outlines", "boxes"]
    views: Annotated[int, Field(ge=1)]


class NutGrade(NamedTuple):
    """A bin or `RECIRCULATE`, and the reason for the latter. The field names are columns of objects.csv."""

    grade: str
    reason: str | None = None


def vote_on_grade(views: Sequence[InstanceResult], min_votes: int) -> NutGrade:
    """Choose the bin that has `min_votes` votes and an absolute majority. Recirculated views abstain."""
    votes = Counter(view.grades["grade"] for view in views if view.grades["grade"] != RECIRCULATE)
    if votes:
        grade, vote_count = votes.most_common(1)[0]
        if vote_count >= min_votes and 2 * vote_count > votes.total():
            return NutGrade(grade)
    if len(votes) > 1:
        return NutGrade(RECIRCULATE, "views disagree")
    reasons = Counter(view.grades["reason"] for view in views if view.grades["reason"])
    if reasons:
        return NutGrade(RECIRCULATE, reasons.most_common(1)[0][0])
    return NutGrade(RECIRCULATE, "too few views")


def _are_masks_stacked(first: MeasuredInstance, second: MeasuredInstance) -> bool:
    """Decide for two nuts whose boxes intersect. Without both masks, they count as stacked."""
    if QualityFlag.BOX_ONLY in first.flags | second.flags or not first.mask.area or not second.mask.area:
        return True
    if first.mask.compute_intersection_area(second.mask):
        return True
    return any(
        upper.compute_intersection_area(lower.compute_convex_hull()) > MIN_OCCLUDED_FRACTION * lower.area
        for upper, lower in permutations((first.mask, second.mask))
    )


def _get_view_order(image: ImageResult) -> tuple[int, str]:
    """A sort key that puts view 2 before view 10."""
    view = parse_view_name(image.name).view
    return len(view), view


def _match_views(images: Sequence[ImageResult]) -> list[list[InstanceResult]]:
    """Associate the instances of consecutive images by their relative position, and return the views of each nut."""
    views_by_nut: list[list[InstanceResult]] = []
    last_positions = np.zeros((0, 2))
    for image in images:
        centers = np.reshape([instance.center for instance in image.instances], (-1, 2))
        positions = centers / (image.width, image.height)
        max_distances = np.full(len(views_by_nut), MAX_VIEW_SHIFT)
        nut_indices, matched_indices = associate_points(last_positions, positions, max_distances)
        for nut_index, instance_index in zip(nut_indices, matched_indices, strict=True):
            views_by_nut[nut_index].append(image.instances[instance_index])
        last_positions[nut_indices] = positions[matched_indices]

        unmatched_indices = np.setdiff1d(np.arange(len(image.instances)), matched_indices)
        views_by_nut += [[image.instances[index]] for index in unmatched_indices]
        last_positions = np.concatenate([last_positions, positions[unmatched_indices]])
    return views_by_nut


def _decide_nut(number: int, views: Sequence[InstanceResult], min_votes: int, first_image: ImageResult) -> Decision:
    """The message locates the nut in its first view or, for a track, at its last observation."""
    first_view = views[0]
    track = first_view.track
    x, y = first_view.center if track is None else (track.last_x, track.last_y)
    grade, reason = vote_on_grade(views, min_votes)
    is_recirculated = grade == RECIRCULATE
    message = {
        "nut": number,
        "decision": RECIRCULATE if is_recirculated else "bin",
        "bin": None if is_recirculated else grade,
        "reason": reason,
        "photo": first_view.image_name,
        "object": first_view.number,
        "time": first_image.time if track is None else track.last_time,
        "frame": first_image.frame_number if track is None else track.last_frame,
        "x_px": round(float(x), 1),
        "y_px": round(float(y), 1),
    }
    grades = {"nut": number, "decision": RECIRCULATE if is_recirculated else f"bin {grade}"}
    return Decision(number=number, instances=views, grades=grades, message=message)


class PecanJob(Job):
    settings_class = PecanSettings
    columns = ("grade", "reason", "nut", "decision")
    category_column = "grade"
    categories = ("1", "2", "3", "4", "uncracked", "scrap", RECIRCULATE)
    decision_column = "nut"
    output_files = (DECISIONS_FILE,)
    settings: PecanSettings

    def __init__(self, settings: Any, class_names: Sequence[str], scale: Scale) -> None:
        super().__init__(settings, class_names, scale)
        if scale.unit != "mm":
            raise InputError(f"The pecan job requires a scale in millimeters. {SCALE_OPTIONS_HINT}")
        if len(settings.length_mm) != len(settings.width_mm):
            raise InputError(
                "length_mm and width_mm must have the same number of limits, "
                f"got {len(settings.length_mm)} and {len(settings.width_mm)}."
            )
        # A model's only class is graded, whatever its name.
        default_bin = GRADED if len(self.counted_classes) == 1 else RECIRCULATE
        self.bin_by_class = dict.fromkeys(sorted(self.counted_classes), default_bin)
        for bin_name, names in (
            (GRADED, settings.graded_classes),
            ("uncracked", settings.uncracked_classes),
            ("scrap", settings.scrap_classes),
        ):
            self.bin_by_class |= dict.fromkeys(match_class_names(self.counted_classes, names), bin_name)

    @property
    def view_count(self) -> int:
        return self.settings.views

    def describe_classes(self) -> list[str]:
        descriptions = {
            GRADED: "graded by size",
            "uncracked": "sent to the bin uncracked",
            "scrap": "sent to the bin scrap",
            RECIRCULATE: "recirculated, because it is not in graded_classes, scrap_classes or uncracked_classes",
        }
        return [f"Class {name}: {descriptions[bin_name]}." for name, bin_name in self.bin_by_class.items()]

    def format_caption(self, instance: InstanceResult) -> str:
        if instance.grades["reason"]:
            return instance.grades["reason"]
        grade = instance.grades["grade"]
        label = f"grade {grade}" if grade.isdigit() else grade
        return ", ".join(filter(None, [label, format_size(instance)]))

    def validate_image_names(self, names: Collection[str]) -> None:
        if self.settings.views > 1:
            for name in names:
                parse_view_name(name)

    def grade_instances(self, image: ImageContent) -> Grading:
        instances = image.counted_instances
        stacked_indices = self._find_stacked_indices(instances)
        grades = [self._grade_nut(instance, index in stacked_indices) for index, instance in enumerate(instances)]
        return Grading(instance_grades=[grade._asdict() for grade in grades])

    def _find_stacked_indices(self, instances: Sequence[MeasuredInstance]) -> set[int]:
        # The box of a contour is tighter than the predicted box.
        tight_boxes = [
            compute_bounding_box(instance.contour_set.points) if instance.pixel_sizes else instance.box
            for instance in instances
        ]
        boxes = np.reshape(tight_boxes, (-1, 4))
        first_indices, second_indices, _ = find_intersections(boxes, boxes)
        stacked_indices = set()
        for first, second in zip(first_indices.tolist(), second_indices.tolist(), strict=True):
            if first >= second:
                continue
            if self.settings.stacked_by == "boxes" or _are_masks_stacked(instances[first], instances[second]):
                stacked_indices |= {first, second}
        return stacked_indices

    def _grade_nut(self, instance: MeasuredInstance, is_stacked: bool) -> NutGrade:
        if is_stacked:
            return NutGrade(RECIRCULATE, "stacked")
        if QualityFlag.UNSURE_CLASS in instance.flags:
            return NutGrade(RECIRCULATE, "unsure class")
        bin_name = self.bin_by_class[instance.name]
        if bin_name == RECIRCULATE:
            return NutGrade(RECIRCULATE, "unknown class")
        if bin_name != GRADED:
            return NutGrade(bin_name)
        for flag, reason in RECIRCULATION_REASONS.items():
            if flag in instance.flags:
                return NutGrade(RECIRCULATE, reason)

        assert instance.sizes is not None, "An instance without sizes has the flag NO_OUTLINE or NO_SCALE."
        # Sizes are rounded as in objects.csv, so that one that is printed as equal to a limit is graded as equal.
        length_grade = 1 + sum(round(instance.sizes.length, 3) <= limit for limit in self.settings.length_mm)
        width_grade = 1 + sum(round(instance.sizes.width, 3) <= limit for limit in self.settings.width_mm)
        if self.settings.strict and length_grade != width_grade:
            return NutGrade(RECIRCULATE, "length and width disagree")
        return NutGrade(str(max(length_grade, width_grade)))

    def merge_grades(self, observations: Sequence[InstanceResult]) -> Grades:
        return vote_on_grade(observations, MIN_TRACK_VOTES)._asdict()

    def make_decisions(
        self, state: DecisionState, result: ImageResult, standalone: bool = False
    ) -> tuple[DecisionState, list[Decision]]:
        pending_images = dict(state.pending_images)
        decisions = []
        if standalone or self.settings.views == 1 or not result.is_image:
            for number, instance in enumerate(result.instances, state.decision_count + 1):
                decisions.append(_decide_nut(number, [instance], 1, result))
        else:
            group = parse_view_name(result.name).group
            pending_images[group] = (*pending_images.get(group, ()), result)
            if len(pending_images[group]) == self.settings.views:
                decisions = self._decide_view_group(pending_images.pop(group), state.decision_count)
        return DecisionState(state.decision_count + len(decisions), pending_images), decisions

    def flush_decisions(self, state: DecisionState) -> list[Decision]:
        decisions: list[Decision] = []
        for images in state.pending_images.values():
            decisions += self._decide_view_group(images, state.decision_count + len(decisions))
        return decisions

    def _decide_view_group(self, images: Sequence[ImageResult], decision_count: int) -> list[Decision]:
        # Nuts are matched from each view to the next, so the order of arrival must not matter.
        images = sorted(images, key=_get_view_order)
        images_by_name = {image.name: image for image in images}
        min_votes = self.settings.views // 2 + 1
        return [
            _decide_nut(number, views, min_votes, images_by_name[views[0].image_name])
            for number, views in enumerate(_match_views(images), decision_count + 1)
        ]

    def count_objects(self, instances: Sequence[InstanceResult]) -> int:
        return len({instance.grades["nut"] for instance in instances})

    def aggregate_sample(self, sample: SampleData) -> Verdict:
        numbers = sorted({instance.grades["nut"] for instance in sample.instances})
        messages = [sample.decisions[number].message for number in numbers]
        bin_table = build_frequency_table([message["bin"] or RECIRCULATE for message in messages], "bin")
        reasons = [message["reason"] for message in messages if not message["bin"]]
        return Verdict(
            headline=f"{len(messages)} nuts: {len(messages) - len(reasons)} to bins, {len(reasons)} round again",
            figures={
                "nuts": len(messages),
                "bins": {row["bin"]: row["count"] for row in bin_table},
                "bins_by_class": self.bin_by_class,
            },
            sample_values={f"bin_{row['bin']}": row["count"] for row in bin_table},
            tables={"Bins": bin_table, "Why nuts go round again": build_frequency_table(reasons, "reason")},
            files={DECISIONS_FILE: messages},
        )
