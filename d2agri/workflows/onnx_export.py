"""The `d2agri export` workflow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from d2agri.checkpoint.model_file import load_model
from d2agri.data.dataset import read_dataset
from d2agri.data.records import LabeledImage
from d2agri.data.resize import scale_image_size
from d2agri.data.splits import select_evaluation_split
from d2agri.errors import InputError, NoLabelsError
from d2agri.evaluation.average_precision import compute_average_precision
from d2agri.export.graph import append_checksum, convert_to_onnx
from d2agri.export.quantization import quantize_model
from d2agri.export.verification import generate_test_images, measure_latency_ms, verify_export
from d2agri.inference.backends.onnx_backend import OnnxBackend
from d2agri.inference.predictor import Predictor, load, resolve_model_path
from d2agri.inference.tiling import TILE_SIZE
from d2agri.io.images import ImageSource, read_image, resize_image
from d2agri.io.sources import list_inputs
from d2agri.utils.filesystem import atomic_write
from d2agri.utils.output_protection import validate_not_exists
from d2agri.utils.progress import NULL_PROGRESS, Progress
from d2agri.workflows.evaluation import map_to_model_classes

MAX_VERIFICATION_IMAGES = 3
MAX_CALIBRATION_IMAGES = 32


@dataclass(frozen=True)
class _UserImages:
    """The images of `--photos`.

    Attributes:
        sources: all images.
        evaluation_samples: the images on which AP is computed.
        has_labels: False if the original model's predictions serve as the ground truth.
    """

    sources: list[ImageSource] = field(default_factory=list)
    evaluation_samples: list[LabeledImage] = field(default_factory=list)
    has_labels: bool = False

    def read_subset(self, max_count: int) -> Iterator[np.ndarray]:
        """Decode at most `max_count` evenly spaced images."""
        stride = max(math.ceil(len(self.sources) / max_count), 1)
        return map(read_image, self.sources[::stride])


def _load_user_images(directory: Path, predictor: Predictor, progress: Progress) -> _UserImages:
    try:
        dataset = map_to_model_classes(predictor, read_dataset(directory), progress)
    except NoLabelsError:
        samples = []
        for name, path in list_inputs([directory]).images.items():
            predictions = predictor(path)
            samples.append(LabeledImage(name, path, predictions, crowds=predictions[:0]))
        return _UserImages([sample.image_source for sample in samples], samples, has_labels=False)
    evaluation_split, _ = select_evaluation_split(dataset, None)
    return _UserImages([sample.image_source for sample in dataset.samples], evaluation_split.samples, has_labels=True)


def _compute_ap(predictor: Predictor, samples: list[LabeledImage]) -> float:
    """Return the mask AP if both the model and the labels have masks, and the box AP otherwise."""
    predictions = []
    for sample in samples:
        candidates = predictor.detect_candidates(read_image(sample.image_source), 0, predictor.min_score)
        predictions.append(predictor.rescore_detections(candidates))
    use_masks = predictor.has_masks and any(any(sample.labels.masks) for sample in samples)
    return compute_average_precision(samples, predictions, use_masks)["ap"] or 0.0


def _compare_versions(predictors: dict[str, Predictor], user_images: _UserImages) -> list[dict[str, Any]]:
    """Return a row with the AP and the latency of each named predictor."""
    timing_images = list(user_images.read_subset(MAX_VERIFICATION_IMAGES))
    latencies_ms = measure_latency_ms(list(predictors.values()), timing_images)
    rows = []
    for (name, predictor), latency_ms in zip(predictors.items(), latencies_ms, strict=True):
        ap = _compute_ap(predictor, user_images.evaluation_samples)
        rows.append({"version": name, "AP": ap, "ms a photo": latency_ms})
    return rows


def _prepare_calibration_image(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    """Resize `image` to the model's input scale, and crop it to its central tile if it is larger than one."""
    height, width = image.shape[:2]
    resized_height, resized_width = scale_image_size(height, width, predictor.choose_scale(image))
    resized_image = resize_image(image, resized_height, resized_width)
    top = max(resized_height - TILE_SIZE, 0) // 2
    left = max(resized_width - TILE_SIZE, 0) // 2
    return np.ascontiguousarray(resized_image[top : top + TILE_SIZE, left : left + TILE_SIZE])


def _validate_output_path(path: Path) -> None:
    """Accept a new `.onnx` path, or a file from an earlier export."""
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out must name an .onnx file, got {path}.")
    try:
        OnnxBackend(path, "cpu")
    except InputError:
        validate_not_exists(path)


def _verify_file(onnx_path: Path, model_path: Path, min_score: float, user_images: _UserImages) -> dict[str, int]:
    """Check an exported file against its model file, with the score floors of both set to 0."""
    onnx.checker.check_model(onnx_path)
    original = load(model_path, "cpu", min_score=0, exact=True)
    original.min_score = min_score
    exported = OnnxBackend(onnx_path, "cpu")
    exported.score_floor = 0
    images = [*generate_test_images(), *user_images.read_subset(MAX_VERIFICATION_IMAGES)]
    return verify_export(original, exported, images)


def export(
    model: Path, out: Path, photos: Path | None = None, int8: bool = False, progress: Progress = NULL_PROGRESS
) -> dict[str, Any]:
    """Export a model to ONNX. The file is written only if ONNX Runtime reproduces PyTorch's detections with it.

    Args:
        model: a `model.safetensors` file or its run directory.
        out: the `.onnx` file to write. An earlier export is replaced, and any other file is an error.
        photos: a directory of images, with or without labels. They are used in addition to synthetic images to verify
            the file, to calibrate `int8`, and to report AP and latency.
        int8: quantize the convolutions to 8 bits. Requires `photos`.
        progress: receives messages.

    Returns:
        A dict with these keys:

        - "compared": the largest number of detections compared in the cases "blank", "none", "one" and "many".
        - "versions", only with `photos`: the AP and the latency in milliseconds of each version of the model.
        - "labelled": whether that AP is measured against labels, and not against the original model's predictions.
        - "bytes": the size of the file.
    """
    _validate_output_path(out)
    if int8 and not photos:
        raise InputError("--int8 needs calibration images. Pass a directory of them with --photos.")
    model_path = resolve_model_path(model)
    if model_path.suffix.lower() == ".onnx":
        raise InputError(f"{model_path} is already an ONNX file. Pass its model.safetensors.")
    original = load(model_path, "cpu", exact=True)
    user_images = _UserImages()
    if photos:
        user_images = _load_user_images(photos, original, progress)
        if not any(len(sample.labels) for sample in user_images.evaluation_samples):
            raise InputError(f"{photos}: no objects are labeled or detected in these images.")

    progress.log_message("Exporting, which takes up to a few minutes.")
    report: dict[str, Any] = {}
    with atomic_write(out) as temporary_path:
        detector, cfg, metadata = load_model(model_path, "cpu")
        onnx.save(convert_to_onnx(detector, cfg, metadata), temporary_path)
        report["compared"] = _verify_file(temporary_path, model_path, original.min_score, user_images)

        predictors = {"PyTorch": original}
        if photos:
            predictors["ONNX"] = load(temporary_path, "cpu")
        if int8:
            images = user_images.read_subset(MAX_CALIBRATION_IMAGES)
            calibration_images = (_prepare_calibration_image(original, image) for image in images)
            quantize_model(temporary_path, temporary_path, calibration_images)
            predictors["ONNX, int8"] = load(temporary_path, "cpu")
        append_checksum(temporary_path)
        if photos:
            report["versions"] = _compare_versions(predictors, user_images)
    report["labelled"] = user_images.has_labels
    report["bytes"] = out.stat().st_size
    return report
