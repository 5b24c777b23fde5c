"""Reading and writing of `model.safetensors`, and construction of the model that it describes.

The file holds the weights, config, class names and model metadata. Loading it executes no code.
"""

import copy
import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import d2agri.compat  # noqa: F401

# isort: split
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.migrations import MODEL_FORMAT_VERSION, read_metadata, upgrade_config
from d2agri.config.defaults import get_default_config
from d2agri.config.validation import DETECTRON2_META_ARCHITECTURES, validate_choice
from d2agri.errors import InputError
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.modeling.meta_arch.detectron2_adapter import Detectron2Adapter
from d2agri.utils import devices
from d2agri.utils.filesystem import CORRUPT_WEIGHTS_MESSAGE, atomic_write, validate_format_version

# The other config sections contain the user's paths or machine-specific settings.
STORED_SECTIONS = ("MODEL", "INPUT", "SOLVER", "TEST", "DERIVED", "SETTINGS_VERSION")
# Substrings of the names of the layers whose shape depends on the number of classes.
CLASS_LAYER_NAMES = ("classifier", "semantic_head", "cls_score", "bbox_pred", "predictor")
# Format 1 has no checksum. Corrupt bytes are likely to decode to a larger magnitude, which training never produces.
MAX_WEIGHT_MAGNITUDE = 1e20


def serialize_config(cfg: CfgNode) -> dict[str, Any]:
    """Return the part of `cfg` that is stored with a model, as JSON-compatible dicts without local paths."""
    sections = {name: cfg[name] for name in STORED_SECTIONS}
    stored_config = json.loads(json.dumps(sections))
    del stored_config["MODEL"]["DEVICE"]
    del stored_config["MODEL"]["WEIGHTS"]
    if cfg.MODEL.TIMM.WEIGHTS != "random":
        stored_config["MODEL"]["TIMM"]["WEIGHTS"] = "pretrained"
    return stored_config


def deserialize_config(stored_config: dict[str, Any]) -> CfgNode:
    """Upgrade a stored config and merge it into the defaults.

    Missing keys keep their defaults. Unknown keys, such as those of another Detectron2 version, are accepted.
    """
    stored_config = copy.deepcopy(stored_config)
    upgrade_config(stored_config)
    cfg = get_default_config()
    cfg.set_new_allowed(True)
    cfg.merge_from_other_cfg(CfgNode(stored_config))
    return cfg


def _compute_checksum(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()


def save_model(path: Path, cfg: CfgNode, metadata: ModelMetadata, weights: Mapping[str, Tensor]) -> None:
    """Write a model file atomically.

    Args:
        path: the destination, usually named `model.safetensors`.
        cfg: the model's config, including MODEL.CLASS_NAMES.
        metadata: the values that training derived.
        weights: the model's state dict, on any device.
    """
    stored_config = serialize_config(cfg)
    class_names = stored_config["MODEL"].pop("CLASS_NAMES")
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    header = {
        "d2agri_format": str(MODEL_FORMAT_VERSION),
        "class_names": json.dumps(class_names),
        "config": json.dumps(stored_config),
        "learned": json.dumps(asdict(metadata)),
        "sha256": _compute_checksum(tensors),
    }
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, header))


def _are_weights_intact(weights: Mapping[str, Tensor], expected_checksum: str | None) -> bool:
    if expected_checksum is not None and expected_checksum != _compute_checksum(weights):
        return False
    # NaN fails this comparison too.
    return all((weight.abs() < MAX_WEIGHT_MAGNITUDE).all() for weight in weights.values() if weight.is_floating_point())


def is_model_file(path: Path) -> bool:
    """Return whether `path` is a d2agri model file, as opposed to a file of weights only.

    An unreadable `.safetensors` file counts as a model file, so that `read_model` reports the damage.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "d2agri_format" in (file.metadata() or {})
    except safetensors.SafetensorError:
        return path.suffix == ".safetensors"


def read_model(path: Path) -> tuple[CfgNode, ModelMetadata, dict[str, Tensor]]:
    """Read a model file of any supported format version.

    Returns:
        The config, the model metadata, and the state dict on the CPU.

    Raises:
        InputError: if the file is missing, is not a model file, is corrupt, or has a newer format.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such model file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            version = int(header["d2agri_format"])
            validate_format_version(path, version, MODEL_FORMAT_VERSION)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if not _are_weights_intact(weights, header.get("sha256")):
            raise InputError(f"{path}: {CORRUPT_WEIGHTS_MESSAGE}")
        stored_config = json.loads(header["config"])
        metadata = read_metadata(version, stored_config, json.loads(header.get("learned", "null")))
        cfg = deserialize_config(stored_config)
        cfg.MODEL.CLASS_NAMES = json.loads(header["class_names"])
        cfg.MODEL.WEIGHTS = str(path)
        return cfg, metadata, weights
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: not a complete d2agri model.safetensors. Other weight files contain no config: to initialize "
            "from one, train with a config and MODEL.WEIGHTS FILE."
        ) from error


def _list_devices() -> list[str]:
    gpu_count = devices.get_gpu_count()
    if gpu_count == 0:
        return ["cpu"]
    return ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpu_count))]


def build_detector(cfg: CfgNode) -> Detector:
    """Build the model that `cfg` describes, without loading MODEL.WEIGHTS.

    Args:
        cfg: its NUM_CLASSES keys are set in place from MODEL.CLASS_NAMES, unless that is empty.

    Returns:
        The model on MODEL.DEVICE, in channels-last memory format. Detectron2's own meta-architectures are wrapped in
        a `Detectron2Adapter`.
    """
    validate_choice("The device", cfg.MODEL.DEVICE, *_list_devices())
    meta_architecture = cfg.MODEL.META_ARCHITECTURE
    if cfg.MODEL.CLASS_NAMES:
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(cfg.MODEL.CLASS_NAMES)
        if meta_architecture == "RetinaNet":
            cfg.MODEL.RETINANET.NUM_CLASSES = len(cfg.MODEL.CLASS_NAMES)
    try:
        model = Detectron2Adapter(cfg) if meta_architecture in DETECTRON2_META_ARCHITECTURES else build_model(cfg)
    except (KeyError, AssertionError) as error:
        raise InputError(f"The config describes no model that can be built: {error}") from error
    if not isinstance(model, Detector):
        raise InputError(
            "MODEL.META_ARCHITECTURE must be YOLACT, YOLOv3, ProduceRCNN, GeneralizedRCNN or RetinaNet, "
            f"got {meta_architecture!r}."
        )
    return model.to(cfg.MODEL.DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]


def is_class_dependent(weight_name: str) -> bool:
    """Return whether the shape of a weight depends on the number of classes."""
    return any(layer_name in weight_name for layer_name in CLASS_LAYER_NAMES)


def _expand_single_class_classifier(parameter: Tensor, num_classes: int) -> Tensor:
    """Expand a one-class softmax classifier, so that the new classes divide its foreground probability equally.

    Args:
        parameter: a weight (2, channels) or a bias (2,), with the foreground row first.
        num_classes: the new number of foreground classes.

    Returns:
        A weight (num_classes + 1, channels) or a bias (num_classes + 1,), with the background row last.
    """
    foreground = parameter[:1]
    background = parameter[1:]
    if parameter.ndim == 1:
        foreground = foreground - math.log(num_classes)
    return torch.cat([foreground] * num_classes + [background])


def load_weights(
    model: Detector, weights: Mapping[str, Tensor], source: object, allow_new_classes: bool = False
) -> None:
    """Load a state dict whose names and shapes must match the model's.

    Args:
        model: the model to load into.
        weights: the state dict.
        source: the origin of `weights`, for error messages.
        allow_new_classes: if True, a class-dependent layer of another shape keeps its initial values. The classifier of
            a one-class model is expanded instead.

    Raises:
        InputError: for a missing weight, an unknown weight or a shape mismatch.
    """
    model_state = model.state_dict()
    new_state = dict(weights)
    for name in sorted(model_state.keys() | weights.keys()):
        if name not in weights:
            raise InputError(f"{source} lacks the weight {name}.")
        if name not in model_state:
            raise InputError(f"{source} has an unknown weight {name}.")
        if weights[name].shape == model_state[name].shape:
            continue
        if not (allow_new_classes and is_class_dependent(name)):
            raise InputError(
                f"{source}: {name} has shape {tuple(weights[name].shape)}, but the config and its classes need "
                f"{tuple(model_state[name].shape)}."
            )
        if "cls_score" in name and len(weights[name]) == 2:
            new_state[name] = _expand_single_class_classifier(weights[name], num_classes=len(model_state[name]) - 1)
        else:
            new_state[name] = model_state[name]
    model.load_state_dict(new_state)


def load_model(path: Path, device: str | None = None) -> tuple[Detector, CfgNode, ModelMetadata]:
    """Build the model of a model file and load its weights.

    Args:
        path: the model file.
        device: such as "cpu" or "cuda:1". Defaults to a GPU if there is one.

    Returns:
        The model in evaluation mode, its config and its metadata.
    """
    cfg, metadata, weights = read_model(path)
    cfg.MODEL.DEVICE = device or cfg.MODEL.DEVICE
    model = build_detector(cfg)
    load_weights(model, weights, path)
    return model.eval(), cfg, metadata
