"""A finished or interrupted run, read from the journal in its output directory."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from d2agri.calibration.factory import deserialize_scale
from d2agri.errors import InputError
from d2agri.pipeline.journal import JOURNAL_FILENAME, read_journal
from d2agri.pipeline.run_setup import RunSetup
from d2agri.results import ImageResult
from d2agri.results.source_file import SourceFile
from d2agri.utils.filesystem import get_file_signature, to_json, write_text
from d2agri.utils.progress import Progress
from d2agri.workflows.inspection import predict

DEFAULT_MODEL = "grains"  # the shipped model
IMAGE_ID_LENGTH = 16  # hexadecimal digits


def _compute_image_id(name: str, source_file: SourceFile) -> str:
    """Hash an image's name and content. Equal images under two names can have different labels and samples."""
    identity = json.dumps([name, source_file.sha256 or source_file.signature])
    return hashlib.sha256(identity.encode()).hexdigest()[:IMAGE_ID_LENGTH]


@dataclass(frozen=True)
class StoredRun:
    """The content of a journal at one time.

    Attributes:
        directory: the run's output directory.
        journal_signature: the journal's file signature from before it was read.
        results: the model's results without corrections, by input name.
    """

    directory: Path
    journal_signature: list[int] | None
    setup: RunSetup
    results: dict[str, ImageResult]

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the journal in an output directory. Raises `InputError` if there is none."""
        journal_signature = get_file_signature(directory / JOURNAL_FILENAME)
        if journal_signature is None:
            raise InputError(f"{directory} has been moved or deleted. Start d2agri review again at its new location.")
        setup, results = read_journal(directory)
        return cls(directory, journal_signature, setup, results)

    @property
    def is_current(self) -> bool:
        """Whether the journal is unchanged since it was read."""
        return get_file_signature(self.directory / JOURNAL_FILENAME) == self.journal_signature

    @cached_property
    def source_files(self) -> dict[str, SourceFile]:
        """The file of each input, by name. Cameras and images embedded in label files have none."""
        return {name: result.source_file for name, result in self.results.items() if result.source_file}

    @cached_property
    def reviewable_results(self) -> dict[str, ImageResult]:
        """The results of the still images that were read successfully from their own files, by name."""
        return {name: result for name, result in self.results.items() if result.is_image and result.source_file}

    @cached_property
    def image_names_by_id(self) -> dict[str, str]:
        """The names of `reviewable_results`, by an id that depends only on an image's name and content."""
        return {_compute_image_id(name, self.source_files[name]): name for name in self.reviewable_results}

    @property
    def input_paths(self) -> list[Path]:
        """The files and directories that the run was given or, for `measure`, its images."""
        paths = self.setup.arguments.get("inputs") or [source_file.path for source_file in self.source_files.values()]
        return [Path(path) for path in paths]

    def rerun_prediction(self, progress: Progress, model_path: Path | None = None, inputs: Sequence[Path] = ()) -> None:
        """Run `predict` into `directory` with this run's job, scale and sample table.

        Args:
            model_path: a new model, with which all inputs are predicted. If None, the run is resumed with its own
                model, and only new inputs are predicted.
            inputs: by default, the run's own.
        """
        arguments = self.setup.arguments
        origin = self.setup.origin
        inputs = inputs or self.input_paths
        scale = deserialize_scale(dict(self.setup.scale))
        options: dict[str, Any] = {
            "samples": Path(arguments["samples"]) if arguments.get("samples") else None,
            "refine": origin.get("refine", True),
        }
        if model_path is None:
            model_path = Path(arguments["model"])
            options |= {"resume": True, "min_score": origin["min_score"], "exact": origin["exact"]}

        with TemporaryDirectory() as temporary_directory:
            job_path = Path(temporary_directory, "job.yaml")
            write_text(job_path, to_json(self.setup.settings))
            predict(model_path, inputs, self.directory, str(job_path), scale, progress=progress, **options)
