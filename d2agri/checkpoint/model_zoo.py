"""Initialization from weights that other tools wrote: Detectron2's model zoo and checkpoints, and backbone files."""

import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

import d2agri.compat  # noqa: F401

# isort: split
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from d2agri.checkpoint.model_file import is_class_dependent
from d2agri.errors import InputError

# The globals that a pickle of dicts of NumPy arrays refers to, in any version since Python 2 and NumPy 1.
ALLOWED_PICKLE_GLOBALS = {
    "_codecs.encode",
    "collections.OrderedDict",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.numeric._frombuffer",
    "numpy.dtype",
    "numpy.ndarray",
}
# Regular expression substitutions from the weight names of timm's ResNets to those of Detectron2's.
TIMM_TO_DETECTRON2_NAMES = {
    r"^conv1\.": "stem.conv1.",
    r"^bn1\.": "stem.conv1.norm.",
    r"\.bn(\d)\.": r".conv\1.norm.",
    r"\.downsample\.0\.": ".shortcut.",
    r"\.downsample\.1\.": ".shortcut.norm.",
    r"^layer1\.": "res2.",
    r"^layer2\.": "res3.",
    r"^layer3\.": "res4.",
    r"^layer4\.": "res5.",
}
BACKBONE_PREFIX_PATTERN = re.compile(r"^backbone\.(bottom_up\.|second\.)?(branches\.\d+\.)?")
# Buffers that a file may lack: a counter, and the statistics that Caffe2 folds into a normalization layer's weights.
OPTIONAL_BUFFER_SUFFIXES = ("num_batches_tracked", "running_mean", "running_var")
MAX_LISTED_MODULES = 6


class _ArrayUnpickler(pickle.Unpickler):
    """Rejects every global outside `ALLOWED_PICKLE_GLOBALS`, so that a pickle cannot execute code."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in ALLOWED_PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _read_pickled_weights(path: Path) -> dict[str, Any]:
    """Read a `.pkl` file in Detectron2's or Caffe2's layout. The result has Detectron2's names."""
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="latin1").load()
    if "model" in content:
        return content["model"]
    caffe2_weights = {
        name: torch.tensor(blob)
        for name, blob in content.get("blobs", content).items()
        if isinstance(blob, np.ndarray) and "_momentum" not in name
    }
    weights, _ = convert_c2_detectron_names(caffe2_weights)
    return weights


def get_local_path(source: str) -> Path:
    """Return the local file for a path, or for a `detectron2://` or `https://` URL, which Detectron2 caches."""
    try:
        path = Path(PathManager.get_local_path(source))
    except OSError as error:
        raise InputError(f"{source} could not be downloaded. Pass a local copy with MODEL.WEIGHTS FILE.") from error
    if not path.is_file():
        raise InputError(f"{source}: no such model file.")
    return path


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a `.pkl`, `.safetensors` or `torch.save` file without executing code.

    Returns:
        The tensors on the CPU, by name, without the "module." prefix of `DistributedDataParallel`.
    """
    try:
        if path.suffix == ".pkl":
            content = _read_pickled_weights(path)
        elif path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            content = checkpoint.get("model", checkpoint.get("state_dict", checkpoint))
        weights = {}
        for name, value in content.items():
            if isinstance(value, np.ndarray):
                value = torch.tensor(value)
            if isinstance(value, Tensor):
                weights[name.removeprefix("module.")] = value
        return weights
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise InputError(
            f"{path}: not a complete weights file, or it contains more than arrays, which could execute code."
        ) from error


def apply_zoo_conventions(cfg: CfgNode) -> None:
    """Set the channel order, normalization and stride placement of the model zoo's ResNets in `cfg`."""
    zoo_cfg = get_cfg()
    cfg.INPUT.FORMAT = zoo_cfg.INPUT.FORMAT
    cfg.MODEL.PIXEL_MEAN = zoo_cfg.MODEL.PIXEL_MEAN
    cfg.MODEL.PIXEL_STD = zoo_cfg.MODEL.PIXEL_STD
    cfg.MODEL.TIMM.STRIDE_IN_1X1 = True


def adapt_config_to_weights(cfg: CfgNode, weights: Mapping[str, Tensor]) -> str | None:
    """Call `apply_zoo_conventions` if `weights` are those of a model zoo ResNet and `cfg` builds a timm ResNet.

    Returns:
        A message that names the changed keys, or None if `cfg` is unchanged.
    """
    has_zoo_weights = any(name.endswith("stem.conv1.norm.weight") for name in weights)
    has_timm_resnet = "resnet" not in cfg.MODEL.BACKBONE.NAME and cfg.MODEL.TIMM.NAME.startswith("resnet")
    if not (has_zoo_weights and has_timm_resnet):
        return None
    apply_zoo_conventions(cfg)
    return "INPUT.FORMAT, MODEL.PIXEL_MEAN, PIXEL_STD and TIMM.STRIDE_IN_1X1 are set as the model zoo's ResNets need."


def _list_candidate_names(name: str) -> list[str]:
    """Return the names under which a file may store the model's weight `name`, in order of preference."""
    timm_name = BACKBONE_PREFIX_PATTERN.sub("", name)
    if timm_name == name:
        return [name]
    detectron2_name = timm_name
    for pattern, replacement in TIMM_TO_DETECTRON2_NAMES.items():
        detectron2_name = re.sub(pattern, replacement, detectron2_name)
    candidates = [name]
    for base_name in (timm_name, detectron2_name):
        candidates += [base_name, f"backbone.{base_name}", f"backbone.bottom_up.{base_name}"]
    return candidates


def _match_weight_names(model_names: Iterable[str], weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each of `model_names` that has a counterpart in `weights` to the name of that counterpart."""
    source_names = {}
    for name in model_names:
        for candidate in _list_candidate_names(name):
            if candidate in weights:
                source_names[name] = candidate
                break
    return source_names


def _summarize_modules(weight_names: Iterable[str]) -> str:
    """List the modules that contain the weights, up to three levels deep."""
    module_names: list[str] = []
    for name in weight_names:
        module_path = name.split(".")[:-1]
        module_name = ".".join(module_path[:3])
        if module_name not in module_names and not name.endswith(OPTIONAL_BUFFER_SUFFIXES):
            module_names.append(module_name)
    summary = ", ".join(module_names[:MAX_LISTED_MODULES])
    if len(module_names) > MAX_LISTED_MODULES:
        summary += f" and {len(module_names) - MAX_LISTED_MODULES} more"
    return summary or "none"


def load_matching_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object, strict: bool = False) -> str:
    """Load the weights that match the model's, translating between timm's and Detectron2's backbone names.

    Args:
        model: the model to load into.
        weights: the result of `read_weights`.
        source: the origin of `weights`, for messages.
        strict: if True, every weight of the model must be present and have the right shape. Otherwise missing weights,
            and class-dependent layers of another shape, keep their initial values.

    Returns:
        A message that lists the modules that were not loaded and those of `weights` that were not used.
    """
    model_state = model.state_dict()
    source_names = _match_weight_names(model_state, weights)
    if not any(name.startswith("backbone.") and ".fpn_" not in name for name in source_names):
        raise InputError(f"{source} contains none of this model's backbone weights. Check its architecture.")

    matched_weights = {}
    for name, source_name in source_names.items():
        weight = weights[source_name]
        if weight.shape == model_state[name].shape:
            matched_weights[name] = weight
        elif strict or not is_class_dependent(name):
            raise InputError(
                f"{source}: {source_name} has shape {tuple(weight.shape)}, but the config and its classes need "
                f"{tuple(model_state[name].shape)}."
            )
    missing_names = [
        name for name in model_state if name not in matched_weights and not name.endswith(OPTIONAL_BUFFER_SUFFIXES)
    ]
    if strict and missing_names:
        raise InputError(f"{source} lacks the weight {missing_names[0]}.")
    model.load_state_dict(model_state | matched_weights)

    # A deformable convolution is initialized to equal the plain one, so its missing offset weights are not reported.
    missing_modules = _summarize_modules(name for name in missing_names if ".offset." not in name)
    unused_modules = _summarize_modules(sorted(weights.keys() - source_names.values()))
    return (
        f"Loaded {len(matched_weights)} weights from {source}. Newly initialized: {missing_modules}. "
        f"Not used: {unused_modules}."
    )
