"""Runs an exported model with ONNX Runtime. docs/deployment.md describes the file format.

Shapes:
    N: number of detections
    Hm, Wm: height and width of a detection's mask map
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from d2agri.checkpoint.migrations import ONNX_FORMAT_VERSION, read_metadata
from d2agri.errors import InputError
from d2agri.inference.backends.base import Backend
from d2agri.native import kernels
from d2agri.structures.network_output import NetworkOutput
from d2agri.utils import distributed
from d2agri.utils.filesystem import CORRUPT_WEIGHTS_MESSAGE, validate_format_version

# A file ends with a metadata entry of this length, which holds the SHA-256 of all preceding bytes.
CHECKSUM_ENTRY_BYTES = 76

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
# In order of preference, after CUDA. TensorRT is omitted, since it takes minutes to build an engine for each new size.
ACCELERATOR_PROVIDERS = (
    "MIGraphXExecutionProvider",
    "ROCMExecutionProvider",
    "DmlExecutionProvider",
    "OpenVINOExecutionProvider",
)
LOG_SEVERITY_ERROR = 3

INVALID_FILE_ERRORS: Any = (
    onnxruntime_errors.InvalidProtobuf,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.Fail,
    onnxruntime_errors.NotImplemented,
    KeyError,
    json.JSONDecodeError,
    UnicodeDecodeError,
)


def choose_providers(device: str | None) -> list[Any]:
    """Select the execution providers for a device.

    Args:
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, or None for the best available one.

    Returns:
        The `providers` argument of `onnxruntime.InferenceSession`.

    Raises:
        InputError: if ONNX Runtime has no provider for `device`.
    """
    available_providers = onnxruntime.get_available_providers()
    device_type, _, device_index = (device or "cuda").partition(":")
    has_valid_index = device_index == "" or device_index.isdigit()
    if device_type == "cuda" and has_valid_index and CUDA_PROVIDER in available_providers:
        # Loads CUDA and cuDNN from pip's nvidia packages. It prints its failures, which must not mix with results.
        with redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
        cuda_options = {
            "device_id": int(device_index or distributed.get_local_gpu_index()),
            # The default benchmarks every convolution algorithm for each new input size.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        return [(CUDA_PROVIDER, cuda_options), CPU_PROVIDER]

    if device is None:
        preferred_providers = [*ACCELERATOR_PROVIDERS, CPU_PROVIDER]
    elif device == "cpu":
        preferred_providers = [CPU_PROVIDER]
    else:
        raise InputError(
            f"ONNX Runtime has no provider for device {device!r}. For cuda, replace onnxruntime with onnxruntime-gpu."
        )
    return [provider for provider in preferred_providers if provider in available_providers]


class OnnxBackend(Backend):
    """Runs a file from `d2agri export`. It does not import torch.

    Args:
        path: the `.onnx` file.
        device: as for `choose_providers`.

    Raises:
        InputError: if the file is missing, invalid or corrupt, or the device is unavailable.
    """

    def __init__(self, path: Path, device: str | None = None) -> None:
        providers = choose_providers(device)
        if not path.is_file():
            raise InputError(f"{path}: no such model file.")
        content = path.read_bytes()
        try:
            self.session = onnxruntime.InferenceSession(content, _create_session_options(), providers)
            properties = self.session.get_modelmeta().custom_metadata_map
            version = int(properties["d2agri_format"])
            validate_format_version(path, version, ONNX_FORMAT_VERSION)
            config = json.loads(properties["config"])
            metadata = read_metadata(version, config, json.loads(properties.get("learned", "null")))
        except INVALID_FILE_ERRORS as error:
            raise InputError(f"{path}: not a valid model from `d2agri export`.") from error
        if device not in (None, "cpu") and CUDA_PROVIDER not in self.session.get_providers():
            raise InputError(
                f"ONNX Runtime could not start on {device}. Install the CUDA and cuDNN versions that it was built for."
            )
        if "sha256" in properties:
            checksum = hashlib.sha256(content[:-CHECKSUM_ENTRY_BYTES]).hexdigest()
            if checksum != properties["sha256"]:
                raise InputError(f"{path}: {CORRUPT_WEIGHTS_MESSAGE}")

        self.path = path
        self.mask_threshold = float(properties.get("mask_threshold", 0))
        self._output_names = [output.name for output in self.session.get_outputs()]
        # Nested namespaces have the attribute access of a CfgNode, without importing Detectron2.
        cfg = json.loads(json.dumps(config), object_hook=lambda node: SimpleNamespace(**node))
        super().__init__(cfg, metadata, cfg.TEST.DETECTIONS_PER_IMAGE)

    def describe_device(self) -> str:
        provider = self.session.get_providers()[0].removesuffix("ExecutionProvider")
        return f"{provider.lower()}, with ONNX Runtime"

    def run(
        self, image: np.ndarray, min_score: float, max_detections: int
    ) -> tuple[float, Callable[[], NetworkOutput]]:
        inputs = {
            "photo": image,
            "min_score": np.array(min_score, np.float32),
            "limit": np.array([max_detections], np.int64),
        }
        outputs = dict(zip(self._output_names, self.session.run(None, inputs), strict=True))
        # Format 1 has no checksum, so corrupt weights are detected only by their outputs.
        if not all(np.isfinite(output).all() for output in outputs.values()):
            raise InputError(f"{self.path}: {CORRUPT_WEIGHTS_MESSAGE}")
        if "masks" in outputs:
            outputs["assemble"] = partial(_assemble_masks, outputs.pop("masks"), self.mask_threshold)
        cutoff_score = float(outputs.pop("cutoff"))
        return cutoff_score, partial(NetworkOutput, **outputs)


def _create_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_SEVERITY_ERROR
    # Follow OMP_NUM_THREADS, as torch does. It may list a count for each nesting level, and 0 selects the default.
    thread_count, _, _ = os.environ.get("OMP_NUM_THREADS", "").partition(",")
    options.intra_op_num_threads = int(thread_count or 0)
    # Images are decoded and measured between the calls, on the cores that spinning threads would occupy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _assemble_masks(mask_maps: np.ndarray, threshold: float, frames: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Upsample and threshold each detection's mask map, as `ops.assemble_masks` does with torch.

    Args:
        mask_maps: (N, Hm, Wm).
        threshold: values above it are foreground.
        frames: (N, 4) float32, the box that each map spans, in image pixels.
        windows: (N, 4) int32, the box that each mask is cropped to, in image pixels.

    Returns:
        The boolean pixels of all windows, flattened and concatenated.
    """
    map_count, map_height, map_width = mask_maps.shape
    if map_count != len(windows) or mask_maps.size == 0:
        raise InputError(f"The model returned masks of shape {mask_maps.shape} for {len(windows)} boxes.")
    window_areas = (windows[:, 2:] - windows[:, :2]).prod(axis=1, dtype=np.int64)
    end_offsets = window_areas.cumsum()
    pixels = np.empty(end_offsets[-1], bool)
    kernels.assemble_masks_cpu(
        pixels=pixels,
        maps=np.ascontiguousarray(mask_maps, np.float32),
        coefficients=None,
        frames=frames,
        windows=windows,
        ends=end_offsets,
        map_count=map_count,
        height=map_height,
        width=map_width,
        capacity=len(pixels),
        mask_count=len(windows),
        threshold=threshold,
    )
    return pixels
