"""Optimizer construction and gradient clipping, as `cfg.SOLVER` specifies them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from d2agri.config.validation import validate_choice
from d2agri.ops import DeformConv2d

ADAMW_BETA2 = 0.99


def _get_learning_rate(solver_cfg: CfgNode, parameter_name: str, is_deformable: bool) -> float:
    learning_rate = solver_cfg.BASE_LR
    if ".branches." in parameter_name or ".bottom_up." in parameter_name:
        learning_rate *= solver_cfg.BACKBONE_LR_FACTOR
    if is_deformable:
        learning_rate *= solver_cfg.DEFORM_LR_FACTOR
    if parameter_name.endswith(".bias"):
        learning_rate *= solver_cfg.BIAS_LR_FACTOR
    return learning_rate


def _get_weight_decay(solver_cfg: CfgNode, parameter_name: str, parameter: Tensor) -> float:
    if parameter_name.endswith(".bias") and solver_cfg.WEIGHT_DECAY_BIAS is not None:
        return solver_cfg.WEIGHT_DECAY_BIAS
    # One-dimensional parameters are those of normalization layers, and biases.
    return solver_cfg.WEIGHT_DECAY if parameter.ndim > 1 else solver_cfg.WEIGHT_DECAY_NORM


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build an SGD or AdamW optimizer for the trainable parameters of `model`.

    Returns:
        An optimizer with one parameter group for each combination of learning rate and weight decay. Each group stores
        its unscheduled learning rate as "base_lr".
    """
    solver_cfg = cfg.SOLVER
    optimizer_name = validate_choice("SOLVER.OPTIMIZER", solver_cfg.OPTIMIZER, "sgd", "adamw")
    deformable_parameters: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, DeformConv2d):
            deformable_parameters.update(module.parameters())

    grouped_parameters: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            learning_rate = _get_learning_rate(solver_cfg, name, parameter in deformable_parameters)
            weight_decay = _get_weight_decay(solver_cfg, name, parameter)
            grouped_parameters[learning_rate, weight_decay].append(parameter)
    param_groups = [
        {"params": parameters, "lr": learning_rate, "base_lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in grouped_parameters.items()
    ]

    if optimizer_name == "adamw":
        return torch.optim.AdamW(param_groups, betas=(solver_cfg.MOMENTUM, ADAMW_BETA2), fused=True)
    return torch.optim.SGD(param_groups, momentum=solver_cfg.MOMENTUM, nesterov=solver_cfg.NESTEROV)


def clip_gradients(solver_cfg: CfgNode, parameters: Sequence[Tensor], loss_scale: float = 1.0) -> Tensor:
    """Clip gradients in place: jointly by MAX_GRADIENT_NORM, then per parameter by Detectron2's CLIP_GRADIENTS.

    Args:
        solver_cfg: `cfg.SOLVER`.
        parameters: The parameters whose gradients are clipped.
        loss_scale: The factor by which the gradients are still scaled in mixed-precision training.

    Returns:
        The total L2 norm of the gradients before clipping, as a scalar tensor.
    """
    max_norm = loss_scale * solver_cfg.MAX_GRADIENT_NORM
    total_norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf, foreach=True)

    clip_cfg = solver_cfg.CLIP_GRADIENTS
    if clip_cfg.ENABLED:
        clip_type = validate_choice("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", clip_cfg.CLIP_TYPE, "value", "norm")
        clip_value = loss_scale * clip_cfg.CLIP_VALUE
        for parameter in parameters:
            if parameter.grad is None:
                continue
            if clip_type == "value":
                nn.utils.clip_grad_value_(parameter, clip_value)
            else:
                nn.utils.clip_grad_norm_(parameter, clip_value, clip_cfg.NORM_TYPE)
    return total_norm
