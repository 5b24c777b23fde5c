"""Runs a model with torch.

Shapes:
    H, W: height and width of the network's input
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn.utils import get_total_norm

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.data.resize import ResizeShortestEdge
from d2agri.inference.backends.base import Backend
from d2agri.inference.backends.cuda_graphs import CudaGraphRunner
from d2agri.io.images import resize_image
from d2agri.modeling.box_selection import PaddedDetections
from d2agri.modeling.inference_optimization import cast_weights, disable_malloc_trim, fold_norms, select_half_dtype
from d2agri.modeling.meta_arch.detector import Detector, MaskMaps
from d2agri.structures import Detections
from d2agri.structures.network_output import ImageSize, NetworkOutput

MIN_GPU_MASK_COUNT = 32

_tf32_lock = threading.Lock()


class _Float16OverflowError(ArithmeticError):
    """A weight or an activation exceeds the range of fp16."""


class TorchBackend(Backend):
    """Runs a `Detector` on its device. On a GPU, input sizes that recur are replayed as CUDA graphs.

    Args:
        model: unless `exact` is set, it is modified in place: its normalization layers are folded, and its weights
            are cast to half precision if the processor supports it. A model that overflows fp16 falls back to fp32.
        cfg: the model's config.
        metadata: the values that training determined besides the weights.
        exact: compute in fp32, without folding and without TF32.
    """

    def __init__(self, model: Detector, cfg: CfgNode, metadata: ModelMetadata, exact: bool = False) -> None:
        super().__init__(cfg, metadata, model.selector.max_detections)
        self.model = model.eval().requires_grad_(False)
        self.exact = exact
        self.on_gpu = model.device.type == "cuda"
        self.dtype = None if exact else select_half_dtype(model.device)
        # All images share the static inputs and outputs of a CUDA graph.
        self._lock = threading.Lock() if self.on_gpu else nullcontext()
        disable_malloc_trim()
        if not exact:
            fold_norms(model)
        # Rounding to fp16 is irreversible, so the fallback to fp32 needs a copy, which stays in host memory.
        self._float32_weights: dict[str, Tensor] = {}
        if self.dtype == torch.float16:
            self._float32_weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
        if self.dtype:
            cast_weights(model, self.dtype)
        self._build_stages()
        # A ReLU or a sigmoid can hide an infinite weight from the checks on the outputs.
        if self.dtype == torch.float16 and not get_total_norm(model.parameters(), math.inf).isfinite():
            self._fall_back_to_float32()

    def __call__(
        self, image: np.ndarray, input_size: ImageSize, min_score: float, retry_score_threshold: float
    ) -> Detections:
        """Run `Backend.__call__`, and repeat it in fp32 if fp16 overflows."""
        try:
            return super().__call__(image, input_size, min_score, retry_score_threshold)
        except _Float16OverflowError:
            self._fall_back_to_float32()
            return super().__call__(image, input_size, min_score, retry_score_threshold)

    def describe_device(self) -> str:
        if self.on_gpu:
            return f"{self.model.device} ({torch.cuda.get_device_name(self.model.device)}), with torch"
        return "cpu, with torch"

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        tf32_context = _disable_tf32() if self.exact and self.on_gpu else nullcontext()
        with self._lock, torch.inference_mode(), tf32_context:
            yield

    def run(
        self, image: np.ndarray, min_score: float, max_detections: int
    ) -> tuple[float, Callable[[], NetworkOutput]]:
        if not self.on_gpu and self.cfg.INPUT.FORMAT == "RGB":
            pixels = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        else:
            pixels = np.require(image, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        with self._autocast():
            detections = self._box_stage(torch.from_numpy(pixels), torch.tensor([image.shape[:2]]), max_detections)
        cutoff_score = float(detections.cutoff)
        if math.isnan(cutoff_score) and self.dtype == torch.float16:
            raise _Float16OverflowError
        predict_masks = partial(self._predict_masks, detections, self.model.get_padded_size(image.shape[:2]))
        return cutoff_score, partial(self.model.to_network_output, detections, 0, min_score, predict_masks)

    def _build_stages(self) -> None:
        """Create the two functions that CUDA graphs capture. They must not reference `self`; see `CudaGraphRunner`."""
        # Swapping the channels takes negligible time on a GPU. On a CPU, `run` does it with OpenCV, which is faster.
        swap_channels = self.on_gpu and self.cfg.INPUT.FORMAT == "RGB"
        box_stage: Callable[..., Any] = partial(_run_box_stage, self.model, swap_channels)
        mask_stage: Callable[..., Any] = partial(_run_mask_stage, self.model)
        if self.on_gpu:
            box_stage = CudaGraphRunner(box_stage, self.model.device)
            mask_stage = CudaGraphRunner(mask_stage, self.model.device)
        self._box_stage = box_stage
        self._mask_stage = mask_stage

    def _fall_back_to_float32(self) -> None:
        with self._lock:
            if self.dtype == torch.float16:
                self.model.float().load_state_dict(self._float32_weights)
                self.dtype = None
                self._float32_weights = {}
                self._build_stages()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False)

    def _predict_masks(self, detections: PaddedDetections, padded_size: ImageSize, mask_count: int) -> MaskMaps | None:
        """Predict the masks of at least the first `mask_count` detections."""
        if self.on_gpu:
            # Round up to a power of two, so that a few graphs serve every count.
            mask_count = max(1 << (mask_count - 1).bit_length(), MIN_GPU_MASK_COUNT)
        with self._autocast():
            mask_maps = self._mask_stage(detections, mask_count, padded_size)
        if self.dtype == torch.float16 and mask_maps and not math.isfinite(mask_maps.maps.sum(dtype=torch.float32)):
            raise _Float16OverflowError
        return mask_maps


def to_input_tensor(image: np.ndarray, cfg: CfgNode) -> Tensor:
    """Convert a BGR uint8 image to a (3, H, W) uint8 tensor, with the test size and the channel order of `cfg`."""
    height, width = ResizeShortestEdge.from_config(cfg)(*image.shape[:2])
    pixels = torch.tensor(resize_image(image, height, width)).permute(2, 0, 1)
    if cfg.INPUT.FORMAT == "RGB":
        return pixels.flip(0)
    return pixels


def _run_box_stage(
    model: Detector, swap_channels: bool, image: Tensor, image_sizes: Tensor, max_detections: int
) -> PaddedDetections:
    """Run the network up to NMS.

    Args:
        model: the network.
        swap_channels: whether to reverse the channel order first.
        image: (H, W, 3) uint8.
        image_sizes: (1, 2), which holds H and W.
        max_detections: the number of detections to which the result is padded or truncated.
    """
    if swap_channels:
        image = image.flip(2)
    images = model.preprocess_images([image.permute(2, 0, 1)])
    return model.detect(images.tensor, image_sizes, max_detections)


def _run_mask_stage(
    model: Detector, detections: PaddedDetections, mask_count: int, padded_size: ImageSize
) -> MaskMaps | None:
    """Predict masks for the first `mask_count` detections. If there are fewer, the last one is repeated."""
    indices = torch.arange(mask_count, device=model.device).clamp(max=detections.scores.shape[1] - 1)
    return model.predict_masks(detections, 0, indices, padded_size)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32 for convolutions and matrix products. The setting is global, so one exact model runs at a time."""
    settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    with _tf32_lock:
        previous_precisions = [setting.fp32_precision for setting in settings]
        for setting in settings:
            setting.fp32_precision = "ieee"
        try:
            yield
        finally:
            for setting, precision in zip(settings, previous_precisions, strict=True):
                setting.fp32_precision = precision
