"""Application of manual corrections to the results of a run. The journal keeps the model's own predictions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from d2agri.calibration.scale import Scale, UnavailableScale
from d2agri.errors import InputError
from d2agri.io.images import ImageSource, ImageWithMetadata, read_image_with_metadata
from d2agri.issues import IssueCode
from d2agri.jobs import Job
from d2agri.measurement.quality_flags import QualityFlag, QualityFlagMasks
from d2agri.pipeline.corrected_result_store import CorrectedResultStore, compute_result_key
from d2agri.pipeline.corrections import CorrectedDetections, CorrectionStore, ImageCorrections
from d2agri.pipeline.grading import DetectedImage, measure_and_grade
from d2agri.pipeline.image_processor import make_read_issue
from d2agri.pipeline.journal import prepare_for_journal
from d2agri.pipeline.run_setup import RunSetup
from d2agri.pipeline.scale_outliers import find_scale_outliers
from d2agri.results import ImageResult
from d2agri.results.image_result import CorrectionSummary, Rendering
from d2agri.structures import Detections

# The flags that come from the model. The others follow from a contour, and are computed again.
MODEL_FLAGS = (QualityFlag.BOX_ONLY, QualityFlag.UNSURE_CLASS, QualityFlag.CLASS_FROM_SIZE)
# The issues of the model's detections, which remain until the image's objects have been edited or checked.
MODEL_ISSUE_CODES = (IssueCode.NOTHING_FOUND, IssueCode.REFERENCE_MAY_BE_COUNTED)

# Draws a result that has its `content`, and writes the overlay.
type SaveRendering = Callable[[ImageResult, Job], Rendering]


class CorrectedRun(NamedTuple):
    """Corrections can add classes and a scale, so the setup and the job may differ from the journal's."""

    setup: RunSetup
    job: Job
    results: dict[str, ImageResult]
    remeasured_names: set[str]  # the images whose result is not the journal's


class _CacheEntry(NamedTuple):
    key: object  # all that the result depends on, besides the journal
    stored_key: str  # in the `CorrectedResultStore`
    result: ImageResult


def get_model_detections(result: ImageResult) -> tuple[Detections, QualityFlagMasks]:
    """Return the detections of an image's result from the journal, and the flags that the model gave them."""
    assert result.encoded_detections is not None
    detection_flags = result.encoded_detections.quality_flags
    flag_masks = {flag: np.array([flag in flags for flags in detection_flags], bool) for flag in MODEL_FLAGS}
    return result.detections, flag_masks


def _read_original_image(result: ImageResult, source: ImageSource | None) -> ImageWithMetadata:
    image = None if source is None else read_image_with_metadata(source)
    if image is None or image.pixels.shape[:2] != (result.height, result.width):
        raise InputError("its file has been moved, deleted or replaced")
    return image


def _annotate_corrections(
    result: ImageResult, corrections: ImageCorrections, corrected: CorrectedDetections
) -> ImageResult:
    """Mark the edited instances, and add the excluded regions to the overlay."""
    content = result.content
    assert content is not None
    instances = tuple(
        replace(instance, correction=corrected.changes[detection_index])
        for instance, detection_index in zip(result.instances, content.counted_indices, strict=True)
    )
    return replace(
        result,
        instances=instances,
        content=replace(content, guide_lines=(*content.guide_lines, *corrections.get_excluded_polygons())),
        corrections=CorrectionSummary(corrections.checked, corrections.removed, corrected.ids, corrected.excluded_ids),
    )


class ResultCorrector:
    """Applies corrections to one run. It caches the results, so that an edit costs the measuring of one image only.

    Measuring needs the pixels. An image that is no longer available keeps its last corrected result, if its
    corrections and scale are unchanged since, and otherwise fails with `IssueCode.CORRECTIONS_NOT_APPLIED`.

    Args:
        results: the run's results from the journal, by name.
        sources: the inputs by name, for those that the journal has no file for.
    """

    def __init__(
        self, setup: RunSetup, job: Job, results: Mapping[str, ImageResult], sources: Mapping[str, ImageSource]
    ) -> None:
        self.setup = setup
        self.job = job
        self.results = results
        self.sources = sources
        self._cache: dict[str, _CacheEntry] = {}

    def apply_corrections(
        self, store: CorrectionStore, save_rendering: SaveRendering, read_only: bool = False
    ) -> CorrectedRun:
        """Measure and grade again each image that the corrections affect.

        Args:
            save_rendering: called for each image that is measured again, and not taken from the cache.
            read_only: leaves the stored corrected results unchanged. `save_rendering` should then write nothing either.
        """
        image_names = [name for name, result in self.results.items() if result.is_image]
        stored_names = store.match_images(self.results)
        unused_names = sorted(store.by_name.keys() - stored_names.values())
        store = CorrectionStore(store.directory, {name: store.by_name[stored] for name, stored in stored_names.items()})
        # The objects of a video cannot be measured again, and a lot has only one unit.
        lot_scale = self.job.scale if self.setup.video_names else store.get_lot_scale(self.job.scale)
        job = type(self.job)(self.job.settings, store.extend_class_names(self.setup.class_names), lot_scale)

        result_store = CorrectedResultStore(store.directory.parent, read_only)
        get_result = partial(self._get_result, job=job, save_rendering=save_rendering, result_store=result_store)
        remeasured_results = {}
        manually_scaled_names = set()
        for name in image_names:
            corrections = store.by_name.get(name)
            image_scale = None
            if lot_scale.unit == "mm":
                image_scale = store.get_image_scale(corrections, (self.results[name].height, self.results[name].width))
            if image_scale is not None:
                manually_scaled_names.add(name)
            # An image in the cache may have an overlay that shows a correction which has been undone.
            if corrections or image_scale or lot_scale is not self.job.scale or name in self._cache:
                remeasured_results[name] = get_result(name, corrections, image_scale)

        if remeasured_results:
            results = {**self.results, **remeasured_results}
            compared_results = [result for name, result in results.items() if name not in manually_scaled_names]
            for name, reason in find_scale_outliers(compared_results, lot_scale).items():
                corrections = store.by_name.get(name)
                image_scale = UnavailableScale(reason)
                remeasured_results[name] = get_result(name, corrections, image_scale)
        result_store.remove_other_results({entry.stored_key for entry in self._cache.values()})

        notes = [
            f"{name}: its corrections are not used, because the image that they were made on is not among the inputs."
            for name in unused_names
        ]
        setup = replace(
            self.setup, class_names=job.class_names, scale=lot_scale.to_dict(), notes=[*self.setup.notes, *notes]
        )
        return CorrectedRun(setup, job, {**self.results, **remeasured_results}, set(remeasured_results))

    def _get_result(
        self,
        name: str,
        corrections: ImageCorrections | None,
        image_scale: Scale | None,
        job: Job,
        save_rendering: SaveRendering,
        result_store: CorrectedResultStore,
    ) -> ImageResult:
        key = (corrections, image_scale, job.class_names, job.scale.unit, result_store.read_only)
        entry = self._cache.get(name)
        if entry is None or entry.key != key or entry.result.failed:
            original = self.results[name]
            context = (image_scale, job.scale.to_dict(), self.setup.settings)
            stored_key = compute_result_key(original, corrections, context)
            result = self._remeasure_image(original, corrections, image_scale, job)
            if result.failed:
                result = result_store.load_result(stored_key, original, job.class_names) or result
            else:
                result = prepare_for_journal(result, save_rendering(result, job), self.setup)
                result_store.save_result(stored_key, result)
            entry = _CacheEntry(key, stored_key, result)
            self._cache[name] = entry
        return entry.result

    def _remeasure_image(
        self, original: ImageResult, corrections: ImageCorrections | None, image_scale: Scale | None, job: Job
    ) -> ImageResult:
        source = original.source_file.find_path() if original.source_file else self.sources.get(original.name)
        try:
            image = _read_original_image(original, source)
        except InputError as error:
            issue = make_read_issue(error, source, IssueCode.CORRECTIONS_NOT_APPLIED)
            return ImageResult(name=original.name, issues=(issue,), failed=True)

        edits = corrections or ImageCorrections(sha256="", size=(original.height, original.width))
        if edits.objects is None:
            corrected = edits.filter_model_detections(*get_model_detections(original), job.class_names)
            issues = tuple(issue for issue in original.issues if issue.code in MODEL_ISSUE_CODES)
        else:
            corrected = edits.decode_objects(job.class_names)
            issues = ()

        image, calibration = job.scale.calibrate_image(image)
        detections = replace(
            corrected.detections, input_scale=original.input_scale, reached_limit=original.reached_limit
        )
        detected = DetectedImage(original.name, source, image, calibration, detections, corrected.flag_masks, issues)
        result = measure_and_grade(detected, job, image_scale)
        result = replace(result, source_file=original.source_file, time=original.time, is_revision=True)
        if corrections is None:
            return result
        return _annotate_corrections(result, corrections, corrected)
