"""Numbered decisions that a job streams to a sorting line, and the state that it needs between inputs."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from d2agri.errors import InputError
from d2agri.results import Grades, ImageResult, InstanceResult, Row


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What is to happen to one physical object.

    Attributes:
        number: counts from 1 within a lot.
        instances: the views of the object.
        grades: the columns of objects.csv that the decision adds to each view.
        message: what is streamed to the line.
    """

    number: int
    instances: Sequence[InstanceResult]
    grades: Grades
    message: Row


@dataclass(frozen=True)
class DecisionState:
    """The value that `Job.make_decisions` passes from one input to the next.

    Attributes:
        decision_count: the number of the last decision.
        pending_images: the images that wait for further views of their objects, by the name of their group.
    """

    decision_count: int = 0
    pending_images: Mapping[str, tuple[ImageResult, ...]] = field(default_factory=dict)


class ViewName(NamedTuple):
    """The two parts of the name of an image that is one of several views, such as "nuts" and "2" of nuts_2.jpg."""

    group: str
    view: str


def parse_view_name(image_name: str) -> ViewName:
    """Split a name of the form NAME_1 or NAME-1, with any suffix, or raise `InputError`."""
    stem, _ = posixpath.splitext(image_name)
    match = re.fullmatch(r"(.+)[_-]([^_/-]+)", stem)
    if match is None:
        raise InputError(f"With views above 1, images must be named NAME_1, NAME_2 and so on, got {image_name!r}.")
    return ViewName(match[1], match[2])


def apply_decisions(results: Iterable[ImageResult], decisions: Iterable[Decision]) -> list[ImageResult]:
    """Return `results` with the grades of each decision added to the instances that it is about."""
    grades_by_instance = {
        (instance.image_name, instance.number): decision.grades
        for decision in decisions
        for instance in decision.instances
    }
    if not grades_by_instance:
        return list(results)
    decided_results = []
    for result in results:
        instances = tuple(
            instance.with_grades(grades_by_instance.get((instance.image_name, instance.number), {}))
            for instance in result.instances
        )
        decided_results.append(replace(result, instances=instances))
    return decided_results
