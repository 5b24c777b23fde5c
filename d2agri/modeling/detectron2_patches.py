"""Patches that let `DetectionCheckpointer` load `.safetensors` files, and `DefaultTrainer` accept d2agri's configs.

Neither class has a registry for this, so importing this module wraps three of their methods. The wrappers delegate all
other files and configs to the original methods.
"""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from torch import nn

from d2agri.config.validation import fill_test_sizes
from d2agri.errors import InputError
from d2agri.modeling.box_selection import DEFAULT_MAX_DETECTIONS
from d2agri.modeling.optimizer import build_optimizer, clip_gradients
from d2agri.utils.distributed import get_world_size

# Fallbacks for keys that are 0, which only d2agri's trainer derives from the dataset and the time budget.
DEFAULT_MAX_ITER = 3000
DEFAULT_IMAGES_PER_PROCESS = 2
IGNORED_KEYS_WARNING = (
    "DefaultTrainer uses Detectron2's augmentation and a fixed number of iterations. INPUT.AUGMENT, INPUT.CROP_SIZE, "
    "INPUT.STRETCH, SOLVER.MINUTES, SOLVER.AVERAGE_WEIGHTS and anchor fitting require train_net.py."
)

_original_load_file = DetectionCheckpointer._load_file
_original_auto_scale_workers = DefaultTrainer.auto_scale_workers
_original_build_optimizer = DefaultTrainer.build_optimizer


def _load_file(checkpointer: DetectionCheckpointer, filename: str) -> dict[str, Any]:
    """Load a checkpoint, which may also be a d2agri model file or a `.safetensors` file of weights."""
    path = Path(filename)
    if path.suffix != ".safetensors":
        return _original_load_file(checkpointer, filename)
    # Imported here because these modules import d2agri.modeling.
    from d2agri.checkpoint.model_file import is_model_file, read_model
    from d2agri.checkpoint.model_zoo import read_weights

    if is_model_file(path):
        _, _, weights = read_model(path)
    else:
        weights = read_weights(path)
    return {"model": weights}


def _is_d2agri_recipe(cfg: CfgNode) -> bool:
    """Return whether `cfg` has a model, an optimizer or a derived value that `DefaultTrainer` does not support."""
    if "OPTIMIZER" not in cfg.SOLVER:  # add_config was not called
        return False
    is_d2agri_model = cfg.MODEL.META_ARCHITECTURE in ("ProduceRCNN", "YOLACT", "YOLOv3")
    return is_d2agri_model or cfg.SOLVER.OPTIMIZER != "sgd" or not cfg.TEST.DETECTIONS_PER_IMAGE


def _fill_derived_keys(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` with fallback values for the keys that d2agri's trainer would derive."""
    if cfg.SOLVER.MINUTES and not cfg.SOLVER.MAX_ITER:
        raise InputError("DefaultTrainer does not support SOLVER.MINUTES. Set SOLVER.MAX_ITER, or use train_net.py.")
    cfg = cfg.clone()
    cfg.defrost()
    cfg.SOLVER.MAX_ITER = cfg.SOLVER.MAX_ITER or DEFAULT_MAX_ITER
    cfg.SOLVER.IMS_PER_BATCH = cfg.SOLVER.IMS_PER_BATCH or DEFAULT_IMAGES_PER_PROCESS * get_world_size()
    cfg.TEST.DETECTIONS_PER_IMAGE = cfg.TEST.DETECTIONS_PER_IMAGE or DEFAULT_MAX_DETECTIONS
    fill_test_sizes(cfg)
    if cfg.MODEL.DEVICE == "cpu":  # Detectron2's AMPTrainer requires CUDA
        cfg.SOLVER.AMP.ENABLED = False
    return cfg


def _auto_scale_workers(cfg: CfgNode, num_workers: int) -> CfgNode:
    """Complete the config. `DefaultTrainer` passes it through this method before it reads any key."""
    if _is_d2agri_recipe(cfg):
        cfg = _fill_derived_keys(cfg)
        logging.getLogger("detectron2").warning(IGNORED_KEYS_WARNING)
    return _original_auto_scale_workers(cfg, num_workers)


def _build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build d2agri's optimizer, with gradient clipping as a hook before each step."""
    if not _is_d2agri_recipe(cfg):
        return _original_build_optimizer(cfg, model)
    optimizer = build_optimizer(cfg, model)

    def clip_before_step(*hook_args: Any) -> None:
        # A fused optimizer unscales gradients inside its step, so here they still include the loss scale.
        grad_scale = getattr(optimizer, "grad_scale", None)
        loss_scale = 1.0 if grad_scale is None else float(grad_scale)
        clip_gradients(cfg.SOLVER, list(model.parameters()), loss_scale)

    optimizer.register_step_pre_hook(clip_before_step)
    return optimizer


DetectionCheckpointer._load_file = _load_file
DefaultTrainer.auto_scale_workers = staticmethod(_auto_scale_workers)
DefaultTrainer.build_optimizer = staticmethod(_build_optimizer)
