"""The entry points from one image to its `ImageResult`, with a model or with labels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from d2agri.calibration.aruco_sheet import mask_outside_field
from d2agri.calibration.coin_detection import NON_DISC_NAME_PATTERN, AmbiguousCoinError, detect_coin
from d2agri.calibration.factory import build_scale
from d2agri.calibration.reference_object import NoScaleError
from d2agri.calibration.scale import ImageCalibration, Scale, UnavailableScale, validate_reference
from d2agri.errors import InputError
from d2agri.inference.postprocessing import (
    has_conflicting_class,
    is_class_uncertain,
    postprocess_detections,
    rescore_detections,
    suppress_duplicates,
)
from d2agri.inference.predictor import Predictor, load, resolve_runtime_model_path
from d2agri.io.images import ImageInput, ImageSource, ImageWithMetadata, to_image_with_metadata
from d2agri.issues import Issue, IssueCode
from d2agri.jobs import Job, load_job
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.pipeline.aggregation import aggregate_standalone_image
from d2agri.pipeline.content_check import has_unexplained_content
from d2agri.pipeline.grading import DetectedImage, measure_and_grade
from d2agri.pipeline.input_scale_cache import InputScaleCache
from d2agri.results import ImageResult
from d2agri.structures import Detections

type PathLike = str | os.PathLike[str]


class LabelInspector:
    """Calibrates, measures and grades objects that are already known, such as labels. Any thread may call it.

    Args:
        class_names: the classes of the detections that it will be given.
        job: a job, its name, or its settings file.
        scale: the calibration from pixels to the unit of the sizes.
    """

    def __init__(self, class_names: Sequence[str], job: PathLike | Job, scale: Scale) -> None:
        self.class_names = tuple(class_names)
        self.scale = scale
        validate_reference(scale, self.class_names)
        self.job = job if isinstance(job, Job) else load_job(str(job), self.class_names, scale)

    def attach_labels(
        self, name: str, source: ImageSource | None, image: ImageWithMetadata, labels: Detections
    ) -> DetectedImage:
        """Calibrate `image`, and pair it with `labels` in place of a model's detections."""
        image, calibration = self.scale.calibrate_image(image)
        return DetectedImage(name, source, image, calibration, labels)

    def inspect(
        self,
        name: str,
        source: ImageSource | None,
        image: ImageWithMetadata,
        labels: Detections,
        scale: Scale | None = None,
    ) -> ImageResult:
        """Measure and grade `labels`. `scale` overrides the inspector's for this image."""
        return measure_and_grade(self.attach_labels(name, source, image, labels), self.job, scale)


def _reject_options(options: Mapping[str, bool], reason: str) -> None:
    """Raise `InputError` if any option is marked as given."""
    given_names = [name for name, is_given in options.items() if is_given]
    if given_names:
        raise InputError(f"{', '.join(given_names)} cannot be combined with {reason}")


class Inspector(LabelInspector):
    """Counts, measures and grades the objects in an image, as `d2agri predict` does. Any thread may call it.

    >>> inspector = Inspector("grains", job="rice", mm_per_px=0.1)
    >>> result = inspector(np.zeros((480, 640, 3), np.uint8))
    >>> result.rows, result.problem, len(result.detections)
    ([], None, 0)

    Args:
        model: what `d2agri.load` accepts, or what it returns.
        job: a job's name, or a settings file.
        scale: a scale from `d2agri.calibration.scale`. It cannot be combined with the next six arguments.
        mm_per_px: the size of a pixel.
        reference: the class and size in millimeters of a reference object in each image, such as `"coin=23.25"`.
        calibration: a file from `d2agri calibrate`.
        ignore_dpi: accepts images whose resolution tag contradicts `mm_per_px` or `dpi`.
        dpi: a scanner's resolution, or `"file"` for each image's resolution tag.
        sheet: takes the scale from the printed sheet in each image.
        device: passed to `d2agri.load`. This and the next three arguments cannot be combined with a loaded model.
        min_score: passed to `d2agri.load`.
        exact: passed to `d2agri.load`.
        refine: passed to `d2agri.load`. False turns contour refinement off.
        one_setup: reuses the network's input scale from image to image, while it explains them.

    Attributes:
        model_path: the model's file, or None if `model` was loaded by the caller.

    Raises:
        InputError: if an argument is invalid, or would have no effect.
    """

    def __init__(
        self,
        model: PathLike | Predictor,
        job: PathLike = "count",
        *,
        scale: Scale | None = None,
        mm_per_px: float | None = None,
        reference: str | None = None,
        calibration: PathLike | None = None,
        ignore_dpi: bool = False,
        dpi: float | str | None = None,
        sheet: bool = False,
        device: str | None = None,
        min_score: float | None = None,
        exact: bool = False,
        refine: bool = True,
        one_setup: bool = False,
    ) -> None:
        if scale is None:
            scale = build_scale(mm_per_px, reference, calibration, ignore_dpi, dpi, sheet)
        else:
            scale_options = {
                "mm_per_px": mm_per_px is not None,
                "reference": reference is not None,
                "calibration": calibration is not None,
                "ignore_dpi": ignore_dpi,
                "dpi": dpi is not None,
                "sheet": sheet,
            }
            _reject_options(scale_options, "scale. Pass only one of them.")

        if isinstance(model, Predictor):
            load_options = {
                "device": device is not None,
                "min_score": min_score is not None,
                "exact": exact,
                "refine": not refine,
            }
            _reject_options(load_options, "a loaded model. Pass such arguments to d2agri.load.")
            self.model = model
            self.model_path = None
        else:
            self.model = load(model, device, min_score, exact, refine=refine)
            # The bundled model has one identity on every device.
            self.model_path = resolve_runtime_model_path(model, device, prefer_gpu=False)

        # A reference that is not among the model's classes is detected by its shape.
        self._coin_name = None
        class_names = tuple(self.model.class_names)
        if scale.reference and scale.reference not in class_names:
            if NON_DISC_NAME_PATTERN.search(scale.reference):
                raise InputError(
                    f"reference {scale.reference!r} is not a class of the model. "
                    "Only a coin or another disc is detected without training."
                )
            self._coin_name = scale.reference
            class_names += (scale.reference,)
        super().__init__(class_names, job, scale)
        self._input_scale_cache = InputScaleCache() if one_setup else None

        self._postprocess_config = self.model.postprocess_config
        # Rescoring by size assumes that each part has the size of its class, which such a job is there to test.
        if self.job.checks_class_sizes:
            self._postprocess_config = replace(self._postprocess_config, relative_sizes=None)

    def __call__(self, photo: ImageInput) -> ImageResult:
        """Inspect one image as a lot of its own.

        Args:
            photo: a path, a PIL image, or an (H, W, 3) BGR array.

        Returns:
            The result, whose `rows` are those of objects.csv.
        """
        source = Path(photo) if isinstance(photo, str | os.PathLike) else None
        name = source.name if source else "photo"
        result = self.inspect_image(name, source, to_image_with_metadata(photo))
        return aggregate_standalone_image(result, self.job)

    def inspect_image(
        self,
        name: str,
        source: ImageSource | None,
        image: ImageWithMetadata,
        input_scale_cache: InputScaleCache | None = None,
    ) -> ImageResult:
        """Run all stages up to grading: `detect_candidates`, then `process_candidates`."""
        return self.process_candidates(self.detect_candidates(name, source, image, input_scale_cache))

    def inspect_candidates(
        self, name: str, source: ImageSource | None, image: ImageWithMetadata, candidates: Detections
    ) -> ImageResult:
        """Like `inspect_image`, with candidates that the caller has from `Predictor.detect_candidates`."""
        return self.process_candidates(DetectedImage(name, source, image, ImageCalibration(self.scale), candidates))

    def detect_candidates(
        self,
        name: str,
        source: ImageSource | None,
        image: ImageWithMetadata,
        input_scale_cache: InputScaleCache | None = None,
    ) -> DetectedImage:
        """Calibrate `image` and run the network. The detections still contain duplicates.

        Args:
            input_scale_cache: overrides the cache of `one_setup`. Each video has its own.
        """
        image, calibration = self.scale.calibrate_image(image)
        pixels = mask_outside_field(image.pixels, calibration.field)
        cache = input_scale_cache or self._input_scale_cache
        candidates = self._run_model(pixels) if cache is None else self._run_model_with_cache(pixels, cache)
        return DetectedImage(name, source, image, calibration, candidates)

    def process_candidates(self, candidates: DetectedImage, scale: Scale | None = None) -> ImageResult:
        """Classify, measure and grade the output of `detect_candidates`. This does not use the network.

        Args:
            scale: overrides the image's scale.
        """
        detected = self._classify_candidates(candidates)
        if self._coin_name is not None:
            detected = _add_coin(detected, self._coin_name)
        if set(detected.detections.names) <= {self.scale.reference}:
            pixels = mask_outside_field(detected.image.pixels, detected.calibration.field)
            if has_unexplained_content(pixels, detected.detections):
                detected = replace(detected, issues=(Issue(IssueCode.NOTHING_FOUND),))
        return measure_and_grade(detected, self.job, scale)

    def rescore_detections(self, candidates: Detections) -> Detections:
        """Apply the model's rescoring, as far as the job allows."""
        return rescore_detections(candidates, self._postprocess_config)

    def _run_model(self, pixels: np.ndarray, input_scale: float | None = None) -> Detections:
        return self.model.detect_candidates(pixels, self.model.min_score, self.model.min_score, input_scale)

    def _run_model_with_cache(self, pixels: np.ndarray, cache: InputScaleCache) -> Detections:
        entry = cache.acquire_entry(pixels)
        if entry is not None:
            candidates = self._run_model(pixels, entry.input_scale)
            if cache.verify_detections(entry, pixels, self._postprocess_candidates(candidates)):
                return candidates
        candidates = self._run_model(pixels)
        cache.store_search_result(pixels, self._postprocess_candidates(candidates))
        return candidates

    def _postprocess_candidates(self, candidates: Detections) -> Detections:
        return postprocess_detections(candidates, self._postprocess_config, self.model.min_score)

    def _classify_candidates(self, candidates: DetectedImage) -> DetectedImage:
        """Keep one detection and one class for each object, and flag those that the model is unsure of."""
        detections = self._postprocess_candidates(candidates.detections)
        flag_masks = {
            QualityFlag.BOX_ONLY: np.full(len(detections), self.model.metadata.from_boxes),
            QualityFlag.UNSURE_CLASS: is_class_uncertain(detections),
        }
        if self.model.postprocess_config.relative_sizes:
            confident_detections = suppress_duplicates(candidates.detections, self.model.confident_score)
            flag_masks[QualityFlag.CLASS_FROM_SIZE] = has_conflicting_class(detections, confident_detections)
        return replace(candidates, detections=replace(detections, class_names=self.class_names), flag_masks=flag_masks)


def _add_coin(detected: DetectedImage, coin_name: str) -> DetectedImage:
    """Append the coin to the detections or, if there is none, make the image's scale unavailable."""
    try:
        detections, keep_indices = detect_coin(detected.image.pixels, detected.detections, coin_name)
    except NoScaleError as error:
        issues: tuple[Issue, ...] = ()
        if isinstance(error, AmbiguousCoinError):
            issues = (Issue(IssueCode.REFERENCE_MAY_BE_COUNTED, {"reference": coin_name}),)
        return replace(detected, calibration=ImageCalibration(UnavailableScale(str(error)), None, issues))
    flag_masks = {flag: is_flagged[keep_indices] for flag, is_flagged in detected.flag_masks.items()}
    return replace(detected, detections=detections, flag_masks=flag_masks)
