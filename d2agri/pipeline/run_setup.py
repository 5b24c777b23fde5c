"""The description of a run, which is the first line of its journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from d2agri.calibration.factory import deserialize_scale
from d2agri.io.sample_table import SampleTableEntry
from d2agri.jobs import Job, deserialize_job
from d2agri.pipeline.samples import SamplePlan


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """What a run was asked to do. The field names are keys in the journal.

    Attributes:
        scale: from `Scale.to_dict`.
        settings: the job's complete settings.
        origin: keys of summary.json that describe the model and its options. `model` is None for labels.
        subdirectories: by the name of each input, in order, its subdirectory of the inputs, or "".
        video_names: the inputs that are videos or cameras.
        sample_table: the entries of `--samples`, by sample name.
        unlabeled_count: the images that are not among the inputs because they have no labels.
        arguments: `model`, `inputs` and `samples` as absolute paths, with which `review` repeats the run.
        start_time: in ISO 8601. None in a journal of format 1.
    """

    class_names: Sequence[str]
    scale: Mapping[str, Any]
    settings: Mapping[str, Any]
    origin: Mapping[str, Any]
    notes: Sequence[str] = ()
    subdirectories: Mapping[str, str]
    video_names: Sequence[str] = ()
    sample_table: Mapping[str, SampleTableEntry] = field(default_factory=dict)
    unlabeled_count: int = 0
    arguments: Mapping[str, Any] = field(default_factory=dict)
    start_time: str | None = None

    @property
    def has_model(self) -> bool:
        """False if the run measures labels."""
        return self.origin["model"] is not None

    def build_job(self) -> Job:
        """Create the run's job, with the run's scale."""
        return deserialize_job(self.settings, self.class_names, deserialize_scale(dict(self.scale)))

    def plan_samples(self) -> SamplePlan:
        return SamplePlan(self.subdirectories, list(self.settings["regions"]), self.sample_table)
