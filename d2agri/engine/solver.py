"""One optimization step, with mixed precision, the learning rate schedule, gradient clipping and weight averaging."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from d2agri.config.validation import validate_choice
from d2agri.engine.cpu_kernels import CpuKernelMode
from d2agri.modeling.inference_optimization import disable_malloc_trim, select_half_dtype
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.modeling.optimizer import build_optimizer, clip_gradients
from d2agri.modeling.targets import Batch
from d2agri.utils import distributed

# Warm-up ends after SOLVER.WARMUP_ITERS steps or this fraction of the run, so that a short run completes it.
MAX_WARMUP_FRACTION = 0.1
MAX_EMA_DECAY = 0.995
INITIAL_LOSS_SCALE = 2.0**10


def compute_lr_factor(solver_cfg: CfgNode, step: int, completed_fraction: float) -> float:
    """Return the multiplier of the base learning rate.

    Args:
        solver_cfg: the SOLVER section of the config.
        step: the number of completed steps.
        completed_fraction: the completed fraction of the run's steps or time budget, in [0, 1].
    """
    warmup_by_steps = step / max(solver_cfg.WARMUP_ITERS, 1)
    warmup_by_fraction = completed_fraction / MAX_WARMUP_FRACTION
    warmup_progress = min(max(warmup_by_steps, warmup_by_fraction), 1)
    warmup_factor = solver_cfg.WARMUP_FACTOR + (1 - solver_cfg.WARMUP_FACTOR) * warmup_progress

    if solver_cfg.LR_SCHEDULER_NAME == "WarmupCosineLR":
        decay_factor = (1 + math.cos(math.pi * completed_fraction)) / 2
    else:
        milestone_count = sum(completed_fraction >= milestone / solver_cfg.MAX_ITER for milestone in solver_cfg.STEPS)
        decay_factor = solver_cfg.GAMMA**milestone_count
    return warmup_factor * decay_factor


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _wrap_for_distributed(cfg: CfgNode, model: Detector) -> nn.Module:
    if distributed.get_world_size() == 1:
        return model
    return nn.parallel.DistributedDataParallel(
        model,
        device_ids=[model.device] if model.device.type == "cuda" else None,
        broadcast_buffers=False,
        # Stochastic depth leaves the parameters of skipped blocks without gradients.
        find_unused_parameters=cfg.MODEL.TIMM.SKIP_BLOCKS > 0,
    )


class Solver:
    """Updates a model's weights, one batch at a time.

    Attributes:
        model: the model that receives the gradients.
        ema_model: the model that is validated and saved. It holds an exponential moving average of the weights if
            SOLVER.AVERAGE_WEIGHTS is set, and is `model` itself otherwise.
        autocast_dtype: the 16-bit type of mixed precision, or None for float32.
    """

    def __init__(self, cfg: CfgNode, model: Detector) -> None:
        validate_choice("SOLVER.LR_SCHEDULER_NAME", cfg.SOLVER.LR_SCHEDULER_NAME, "WarmupCosineLR", "WarmupMultiStepLR")
        self.solver_cfg = cfg.SOLVER
        self.model = model
        self.ema_model = copy.deepcopy(model).eval() if cfg.SOLVER.AVERAGE_WEIGHTS else model
        self._wrapped_model = _wrap_for_distributed(cfg, model)
        self.optimizer = build_optimizer(cfg, model)

        self.autocast_dtype = select_half_dtype(model.device, training=True) if cfg.SOLVER.AMP.ENABLED else None
        self.grad_scaler = torch.amp.GradScaler(
            model.device.type, init_scale=INITIAL_LOSS_SCALE, enabled=self.autocast_dtype == torch.float16
        )
        is_cpu_float32 = model.device.type == "cpu" and self.autocast_dtype is None
        self._kernel_mode = CpuKernelMode() if is_cpu_float32 else nullcontext()
        disable_malloc_trim()

        self._parameters = list(model.parameters())
        self._norm_statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name]
        self._saved_norm_statistics = [buffer.clone() for buffer in self._norm_statistics]
        self._model_tensors = _list_float_tensors(model)
        self._ema_tensors = _list_float_tensors(self.ema_model)

    def step(self, batch: Batch, step: int, completed_fraction: float) -> dict[str, float] | None:
        """Run the forward and backward passes, and update the weights.

        Args:
            batch: this process's part of the batch.
            step: the number of completed steps.
            completed_fraction: the completed fraction of the run, in [0, 1].

        Returns:
            The losses by name. None if a loss or a gradient is not finite; the model is then left unchanged.
        """
        if self._norm_statistics:
            torch._foreach_copy_(self._saved_norm_statistics, self._norm_statistics)
        use_autocast = self.autocast_dtype is not None
        with torch.autocast(self.model.device.type, self.autocast_dtype, enabled=use_autocast), self._kernel_mode:
            losses = self._wrapped_model(batch)
        loss_values = torch.stack(list(losses.values()))
        total_loss = loss_values.sum()
        # This factor is 1, or NaN if the loss is not finite. The all-reduce of the gradients then propagates the NaN,
        # so that all processes skip the step together.
        nan_factor = 1 + 0 * total_loss.detach()

        self.optimizer.zero_grad()
        self.grad_scaler.scale(total_loss * nan_factor).backward()
        self.grad_scaler.unscale_(self.optimizer)
        gradient_norm = clip_gradients(self.solver_cfg, self._parameters)
        is_finite = bool(gradient_norm.isfinite())
        if is_finite:
            self._update_weights(step, completed_fraction)
        elif self._norm_statistics:
            torch._foreach_copy_(self._norm_statistics, self._saved_norm_statistics)
        self.grad_scaler.update()

        if not is_finite:
            return None
        return dict(zip(losses, loss_values.tolist(), strict=True))

    def _update_weights(self, step: int, completed_fraction: float) -> None:
        lr_factor = compute_lr_factor(self.solver_cfg, step, completed_fraction)
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_factor
        self.grad_scaler.step(self.optimizer)
        if self.ema_model is not self.model:
            # The decay ramps up, so that the initial weights do not dominate the average.
            decay = min(MAX_EMA_DECAY, step / (step + 10))
            torch._foreach_lerp_(self._ema_tensors, self._model_tensors, 1 - decay)

    def _get_checkpointables(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {"model": self.model, "result": self.ema_model, "optimizer": self.optimizer, "scaler": self.grad_scaler}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of both models, the optimizer and the gradient scaler."""
        return {name: component.state_dict() for name, component in self._get_checkpointables().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for name, component in self._get_checkpointables().items():
            component.load_state_dict(state[name])
