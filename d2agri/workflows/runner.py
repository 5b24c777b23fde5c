"""One run of `predict` or `measure`: journals each result, streams decisions, and writes the outputs."""

import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from d2agri.calibration.scale import UnavailableScale
from d2agri.issues import Issue, IssueCode
from d2agri.jobs import Job
from d2agri.jobs.decisions import Decision, DecisionState, apply_decisions
from d2agri.pipeline.aggregation import aggregate_lot
from d2agri.pipeline.corrected_results import ResultCorrector
from d2agri.pipeline.corrections import CorrectionStore
from d2agri.pipeline.duplicates import DuplicateFilter
from d2agri.pipeline.image_processor import ImageProcessor
from d2agri.pipeline.resume import ResumedRun
from d2agri.pipeline.scale_outliers import find_scale_outliers, may_have_scale_outliers
from d2agri.reporting.output_directory import ResultWriter, create_rendering_saver, get_overlay_name, has_final_outputs
from d2agri.results import ImageResult, Row
from d2agri.results.source_file import describe_source_file
from d2agri.utils.output_protection import OutputDirectory
from d2agri.utils.progress import Progress


class InspectionRun:
    """Collects the results of a run. The constructor validates the inputs, and does not change `directory`.

    Args:
        processor: processes the run's still images, and holds its setup.
        stop_event: ends the run after the current image or frame.
        on_decision: receives the message of each of the job's decisions.
        resumed_run: what the run takes over from the directory's journal. None for a new run.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        processor: ImageProcessor,
        job: Job,
        progress: Progress,
        stop_event: threading.Event,
        on_decision: Callable[[Row], None] | None,
        resumed_run: ResumedRun | None = None,
    ) -> None:
        reused_results = resumed_run.results if resumed_run else []
        self.directory = directory
        self.processor = processor
        self.setup = processor.setup
        self.job = job
        self.progress = progress
        self.stop_event = stop_event
        self._on_decision = on_decision
        # Streamed decisions cannot be withdrawn, so they wait for the end if the images' scales must be compared.
        self._is_streaming = on_decision is not None and not may_have_scale_outliers(
            job.scale, processor.sources.values(), reused_results
        )
        # A run emits its deferred decisions before its final outputs, so a resumed run must not repeat them.
        self._announced_names: set[str] = set()
        if reused_results and not self._is_streaming and has_final_outputs(directory.path):
            self._announced_names = {result.name for result in reused_results}
        self._sample_plan = self.setup.plan_samples()
        self._frame_numbers = {name: number for number, name in enumerate(self.setup.subdirectories, 1)}
        self._decision_state = DecisionState()
        self._duplicate_filter = DuplicateFilter(self.setup, processor.sources)

        job.validate_image_names(processor.sources)
        CorrectionStore.read(directory.path)  # rejects a corrupt file before the work, and not after it
        reused_results = [self._decide(result)[0] for result in reused_results]
        self._reused_image_names = [result.name for result in reused_results if result.is_image]
        discards_results = resumed_run is None or resumed_run.discards_results
        self.writer = ResultWriter(directory, self.setup, job, progress, reused_results, discards_results)

    def add_result(self, result: ImageResult, is_continuation: bool = False) -> None:
        """Journal an image's result or a part of a video's. Its decisions are streamed once it is durable."""
        result, decisions = self._decide(result)
        self.writer.add_result(result, is_continuation)
        if self._is_streaming:
            self._emit_decisions(decisions)

    def add_image_results(self, results: Iterable[ImageResult], image_count: int) -> None:
        """Add each of `image_count` results and report the progress, until `stop_event` is set."""
        for finished_count, result in enumerate(results, 1):
            self.add_result(result)
            self.progress.update("Images", finished_count / image_count, result.name)
            if self.stop_event.is_set():
                break

    def skip_duplicate_video(self, name: str, path: Path) -> bool:
        """Journal a video file as a duplicate if its sample has counted it already, and return whether it has."""
        source_file = describe_source_file(path) if len(self.setup.video_names) > 1 else None
        result = None if source_file is None else self._duplicate_filter.find_duplicate_video(name, source_file)
        if result is not None:
            self.add_result(result)
        return result is not None

    def write_outputs(self) -> dict[str, Any]:
        """Check the images' scales against each other, apply any corrections, aggregate, and return the summary.

        Raises:
            InputError: if the run has produced nothing, and the directory has results. They are left unchanged.
        """
        self.writer.validate_has_results()
        setup = self.setup
        job = self.job
        results = self.writer.read_results()
        self._restore_missing_overlays()
        if not self._is_streaming:
            for name, reason in find_scale_outliers(results.values(), job.scale).items():
                results[name] = self._remove_scale(results[name], reason)

        corrections = CorrectionStore.read(self.directory.path)
        if corrections.by_name:
            corrector = ResultCorrector(setup, job, results, self.processor.sources)
            setup, job, results, _ = corrector.apply_corrections(
                corrections, create_rendering_saver(self.directory, setup)
            )

        lot = aggregate_lot(setup, job, results)
        streamed_count = self._decision_state.decision_count if self._is_streaming else 0
        self._emit_decisions(lot.decisions[streamed_count:])
        return self.writer.write_final_outputs(lot, self.processor.sources)

    def _decide(self, result: ImageResult) -> tuple[ImageResult, list[Decision]]:
        """Advance the decision state, and return `result` with its samples and the decisions that it completes."""
        result = self._sample_plan.assign_samples(self._duplicate_filter.filter_result(result))
        if result.is_image:
            result = replace(result, frame_number=self._frame_numbers[result.name])
        self._decision_state, decisions = self.job.make_decisions(self._decision_state, result)
        (result,) = apply_decisions([result], decisions)
        return result, decisions

    def _emit_decisions(self, decisions: Iterable[Decision]) -> None:
        if self._on_decision is not None:
            for decision in decisions:
                if not self._is_announced(decision):
                    self._on_decision(decision.message)

    def _is_announced(self, decision: Decision) -> bool:
        return all(instance.image_name in self._announced_names for instance in decision.instances)

    def _restore_missing_overlays(self) -> None:
        """Draw the overlays that reused results lack, for example because a process was killed while it moved them."""
        names = [
            name
            for name in self._reused_image_names
            if name in self.processor.sources and not (self.directory.path / get_overlay_name(name)).exists()
        ]
        with closing(self.processor.process_images(names)) as results:
            for result in results:
                self.writer.write_overlay(result)
                if self.stop_event.is_set():
                    break

    def _remove_scale(self, result: ImageResult, reason: str) -> ImageResult:
        """Process an image again without a scale, and journal that as a revision."""
        path = result.source_file.find_path() if result.source_file else self.processor.sources.get(result.name)
        if path is None:
            issue = Issue(IssueCode.NO_SCALE, {"reason": f"{reason}, and its file has been deleted or replaced"})
            revised_result = ImageResult(name=result.name, issues=(issue,), failed=True)
        else:
            processor = replace(self.processor, sources={result.name: path})
            (revised_result,) = processor.process_images([result.name], UnavailableScale(reason))
        revised_result = self._sample_plan.assign_samples(replace(revised_result, is_revision=True))
        self.writer.add_result(revised_result)
        return revised_result
