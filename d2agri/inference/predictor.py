"""Load a trained model, and run it on images."""

import ctypes
import importlib.util
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.data.resize import ResizeShortestEdge, scale_image_size
from d2agri.errors import InputError
from d2agri.inference.backends.base import Backend
from d2agri.inference.color_cast import remove_color_cast
from d2agri.inference.contour_refinement import refine_contours
from d2agri.inference.large_objects import add_large_objects
from d2agri.inference.postprocess_config import PostprocessConfig
from d2agri.inference.postprocessing import postprocess_detections, rescore_detections
from d2agri.inference.scale_search import search_input_scale
from d2agri.inference.tiling import DetectFunction, detect_tiled
from d2agri.io.images import ImageInput, to_image_with_metadata
from d2agri.structures import Detections
from d2agri.structures.network_output import ImageSize
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

# Candidates with a lower score are not pooled in the trials of the scale search.
MIN_TRIAL_SCORE = 0.05
# No score exceeds this `retry_score_threshold`, so the network runs only once.
NO_RETRY = 1.0


class Predictor:
    """Detects the objects in an image, with a network and the steps of a `PostprocessConfig`. It is thread-safe.

    >>> model = load("grains")
    >>> len(model(np.zeros((480, 640, 3), np.uint8)))
    0

    Args:
        backend: runs the network.
        min_score: the score threshold. By default, the one that training selected.
        postprocess_config: the steps around the network. By default, those stored with the model.

    Attributes:
        class_names: the names that `Detections.classes` indexes.
        metadata: the values that training determined besides the weights.
        has_masks: whether the network predicts masks.
    """

    def __init__(
        self, backend: Backend, min_score: float | None = None, postprocess_config: PostprocessConfig | None = None
    ) -> None:
        self.backend = backend
        self.metadata = backend.metadata
        self.class_names = backend.class_names
        self.has_masks: bool = backend.cfg.MODEL.MASK_ON
        self.resize_transform = ResizeShortestEdge.from_config(backend.cfg)
        self.min_score = self.metadata.min_score if min_score is None else min_score
        self.postprocess_config = postprocess_config or PostprocessConfig.from_metadata(self.metadata)

    @property
    def learned(self) -> ModelMetadata:
        """`metadata`, under the name that it has in model files and in `summary.json`."""
        return self.metadata

    @property
    def confident_score(self) -> float:
        """The score halfway between `min_score` and 1."""
        return (1 + self.min_score) / 2

    def __call__(self, image: ImageInput, scale: float | None = None) -> Detections:
        """Detect the objects in an image.

        Args:
            image: a path, a PIL image, or an (H, W, 3) uint8 array in BGR order, as in OpenCV and Detectron2.
            scale: the factor by which the image is resized for the network. By default, `choose_scale` selects it.

        Returns:
            Detections in the pixels of the upright image, by descending score.
        """
        pixels = to_image_with_metadata(image).pixels
        candidates = self.detect_candidates(pixels, self.min_score, self.min_score, scale)
        return postprocess_detections(candidates, self.postprocess_config, self.min_score)

    def detect_candidates(
        self, image: np.ndarray, min_score: float, retry_score_threshold: float, scale: float | None = None
    ) -> Detections:
        """Run the steps of `postprocess_config` that need the image, up to and including contour refinement.

        Args:
            image: (H, W, 3) uint8, in BGR order.
            min_score: candidates with a lower score are dropped, unless rescoring could raise it.
            retry_score_threshold: the detection limit is raised if it may have truncated a candidate above this score.
            scale: the factor by which the image is resized for the network. By default, `choose_scale` selects it.

        Returns:
            Candidates for `postprocess_detections`, in the pixels of `image`.
        """
        config = self.postprocess_config
        network_image = self._preprocess_image(image)
        detect = self._make_detect_function(network_image, min_score, retry_score_threshold)
        input_scale = scale or self.choose_scale(network_image, detect)

        height, width = image.shape[:2]
        if config.tiling:
            candidates = detect_tiled(detect, network_image, input_scale, config.tiling)
        else:
            candidates = detect(network_image, scale_image_size(height, width, input_scale))
        if config.detect_large_objects and not scale:
            default_scale = self.resize_transform.compute_scale(height, width)
            candidates = add_large_objects(
                detect, network_image, candidates, input_scale, default_scale, self.confident_score
            )
        candidates = replace(candidates, input_scale=float(input_scale))
        if config.refine_contours:
            candidates = refine_contours(image, candidates)
        return candidates

    def rescore_detections(self, candidates: Detections) -> Detections:
        """Apply the rescoring steps of `postprocess_config` to the result of `detect_candidates`."""
        return rescore_detections(candidates, self.postprocess_config)

    def choose_scale(self, image: np.ndarray, detect: DetectFunction | None = None) -> float:
        """Select the input scale at which the image's objects have the size that the model was trained on.

        Args:
            image: (H, W, 3) uint8, in BGR order.
            detect: runs the network in the trials. Pass one with a cache to reuse their results.

        Returns:
            The factor by which to resize the image. Without a scale search, it is that of the model's config.
        """
        default_scale = self.resize_transform.compute_scale(*image.shape[:2])
        search_config = self.postprocess_config.scale_search
        if search_config is None:
            return default_scale
        image = self._preprocess_image(image)
        detect_all = detect or self._make_detect_function(image, 0, NO_RETRY)
        trial_config = replace(self.postprocess_config, relative_sizes=None)

        def detect_confident_objects(crop: np.ndarray, input_size: ImageSize) -> Detections:
            candidates = detect_all(crop, input_size)
            candidates = candidates[candidates.scores > MIN_TRIAL_SCORE]
            return postprocess_detections(candidates, trial_config, self.confident_score)

        return search_input_scale(detect_confident_objects, image, default_scale, search_config)

    def _preprocess_image(self, image: np.ndarray) -> np.ndarray:
        if self.postprocess_config.remove_color_cast:
            return remove_color_cast(image)
        return image

    def _make_detect_function(
        self, image: np.ndarray, min_score: float, retry_score_threshold: float
    ) -> DetectFunction:
        """Return a function that runs the network on `image` or on a crop of it.

        Results for the entire image are cached, since the final pass often repeats a trial of the scale search.
        """
        config = self.postprocess_config
        if config.relative_sizes or config.pool_class_scores:
            min_score = 0  # Rescoring can raise any score above the threshold.
        if not config.raise_detection_limit:
            retry_score_threshold = NO_RETRY
        if config.pool_class_scores and retry_score_threshold < NO_RETRY:
            # An object's pooled score may be divided evenly among the classes.
            retry_score_threshold /= len(self.class_names)

        height, width = image.shape[:2]
        size_at_default_scale = scale_image_size(height, width, self.resize_transform.compute_scale(height, width))

        @cache
        def detect_in_entire_image(input_size: ImageSize) -> Detections:
            return self.backend(image, input_size, min_score, retry_score_threshold)

        def detect(crop: np.ndarray, input_size: ImageSize) -> Detections:
            if crop.shape != image.shape:
                return self.backend(crop, input_size, min_score, retry_score_threshold)
            if input_size == size_at_default_scale:
                # These differ by rounding, or because the model's config stretches the image to a square.
                input_size = self.resize_transform(height, width)
            return detect_in_entire_image(input_size)

        return detect


def load(
    path: str | os.PathLike[str],
    device: str | None = None,
    min_score: float | None = None,
    exact: bool = False,
    refine: bool = True,
) -> Predictor:
    """Load a trained model.

    Args:
        path: a `model.safetensors`, its run directory, an exported `.onnx` file, or `"grains"`.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default, a GPU if there is one.
        min_score: the score threshold, in [0, 1]. By default, the one stored with the model.
        exact: compute in fp32 without folding layers, which is slower but gives the same result on every processor.
        refine: if False, contour refinement is off, and the masks are the network's.

    Returns:
        A predictor that any thread may call.

    Raises:
        InputError: if `min_score` is out of range, the device is unavailable, or the file is missing or corrupt.
    """
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"min_score must be in [0, 1], got {min_score}.")
    model_path = resolve_runtime_model_path(path, device)
    # The network drops scores below its score floor, so the floor must not exceed `min_score`.
    max_score_floor = 1 if min_score is None else min_score

    backend: Backend
    if model_path.suffix.lower() == ".onnx":
        from d2agri.inference.backends.onnx_backend import OnnxBackend

        backend = OnnxBackend(model_path, device)
    else:
        from d2agri.checkpoint.model_file import load_model
        from d2agri.inference.backends.torch_backend import TorchBackend

        model, cfg, metadata = load_model(model_path, device)
        model.selector = replace(model.selector, score_floor=min(model.selector.score_floor, max_score_floor))
        backend = TorchBackend(model, cfg, metadata, exact)
    backend.score_floor = min(backend.score_floor, max_score_floor)

    postprocess_config = PostprocessConfig.from_metadata(backend.metadata)
    if not refine:
        postprocess_config = replace(postprocess_config, refine_contours=False)
    return Predictor(backend, min_score, postprocess_config)


def resolve_model_path(path: str | os.PathLike[str]) -> Path:
    """Return the model file that a file name, a run directory or `"grains"` denotes.

    `"grains"` is the bundled model even if a directory of that name exists, unless that directory contains a model.
    """
    if str(path) == "grains" and not Path(path, "model.safetensors").exists():
        return BUNDLED_MODEL_DIRECTORY / "grains.safetensors"
    if Path(path).is_dir():
        return Path(path) / "model.safetensors"
    return Path(path)


def resolve_runtime_model_path(path: str | os.PathLike[str], device: str | None, prefer_gpu: bool = True) -> Path:
    """Return the file to load. `grains` runs with torch on a GPU, and otherwise from its ONNX copy.

    Args:
        path: the model, as `load` takes it.
        device: the device that the user has named, or None.
        prefer_gpu: whether the workload justifies the seconds that importing torch and initializing CUDA take.
    """
    model_path = resolve_model_path(path)
    is_bundled = str(path) == "grains" and model_path.parent == BUNDLED_MODEL_DIRECTORY
    if not is_bundled:
        return model_path
    may_use_gpu = device != "cpu" and importlib.util.find_spec("detectron2") is not None
    if may_use_gpu and (device or (prefer_gpu and _has_usable_gpu())):
        return model_path
    return model_path.with_suffix(".onnx")


def _has_usable_gpu() -> bool:
    """Return whether torch can use a GPU. Imports torch only if an NVIDIA driver is installed."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    from d2agri.utils import devices

    return devices.get_gpu_count() > 0
