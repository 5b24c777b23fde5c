"""The aggregated results of a run. The outputs are rendered from these values, and compute nothing further."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from d2agri.issues import Issue
from d2agri.jobs.base import Job, Verdict
from d2agri.jobs.decisions import Decision
from d2agri.pipeline.run_setup import RunSetup
from d2agri.pipeline.samples import Sample
from d2agri.results import ImageResult


class InputDefect(Enum):
    """Why an input keeps its sample and the lot from passing. Each input has at most one."""

    MISSING = auto()  # the sample lists it, but the run has no result for it
    PENDING = auto()  # the run was stopped before it
    UNREADABLE = auto()
    EMPTY = auto()
    UNSCALED = auto()
    HAS_ISSUE = auto()
    UNLABELED = auto()


class Completeness(NamedTuple):
    input_count: int
    defect_counts: Mapping[InputDefect, int]  # without zeros


@dataclass(frozen=True, kw_only=True)
class SampleResult:
    """One row of samples.csv.

    Attributes:
        image_count: the sample's inputs that have a result.
        statistics: the means and standard deviations, by their column.
        thousand_weight_g: None unless the sample has a weight, and a count without a known defect.
        image_issues: by image name, for the images that have issues or are missing.
        issues: those of the sample itself.
    """

    sample: Sample
    image_count: int
    instance_count: int
    flagged_count: int
    statistics: Mapping[str, float | None]
    weight_g: float | None
    thousand_weight_g: float | None
    verdict: Verdict
    completeness: Completeness
    image_issues: Mapping[str, Sequence[Issue]]
    issues: Sequence[Issue]


@dataclass(frozen=True, eq=False, kw_only=True)
class LotResult:
    """The results of a whole run.

    Attributes:
        images: in input order, with their samples, decisions, sample-dependent grades and means.
        is_complete: whether every input was processed to its end.
        distributions: by column of `Job.distribution_columns`, the (N,) values of the untruncated instances.
        statistics: by the same columns, the count, mean, standard deviation and quantiles of those values.
    """

    setup: RunSetup
    job: Job
    images: Sequence[ImageResult]
    samples: Sequence[SampleResult]
    decisions: Sequence[Decision]
    verdict: Verdict
    completeness: Completeness
    is_complete: bool
    distributions: Mapping[str, np.ndarray]
    statistics: Mapping[str, Mapping[str, float | None]]
