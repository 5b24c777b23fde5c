"""Adaptation of a paper's training recipe to a time budget and a device. The network, losses and NMS are unchanged."""

import time
from collections import defaultdict
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from d2agri.checkpoint.model_file import build_detector
from d2agri.config.keys import flatten_config
from d2agri.config.loading import apply_overrides
from d2agri.data.loader import BatchDataset
from d2agri.data.records import Dataset
from d2agri.engine.auto_config import SIZE_DIVISIBILITY, configure_from_labels
from d2agri.engine.solver import Solver
from d2agri.errors import InputError
from d2agri.utils import distributed

# Up to this number of steps, more steps improve accuracy more than larger steps do.
TARGET_STEP_COUNT = 4000
# The first steps also initialize kernels and allocate memory, so the fastest of these is used.
TIMED_STEP_COUNT = 3
# The largest factor by which the batch size, the object area and the crop size each grow. Time beyond that is spent on
# more steps.
MAX_GROWTH_FACTOR = 4.0
# The keys that `fit_to_time_budget` sets from the measured step time.
STEP_SIZE_KEYS = ("SOLVER.IMS_PER_BATCH", "INPUT.TARGET_OBJECT_SIZE", "INPUT.MIN_CROP_SIZE")


def _has_pretrained_weights(cfg: CfgNode) -> bool:
    if cfg.MODEL.WEIGHTS:
        return True
    return cfg.MODEL.BACKBONE.NAME != "build_darknet_backbone" and cfg.MODEL.TIMM.WEIGHTS != "random"


def _measure_step_seconds(cfg: CfgNode, train_dataset: Dataset) -> float:
    """Time a training step of a temporary model with random weights. All processes return the main process's time."""
    cfg = cfg.clone()
    cfg.MODEL.WEIGHTS = ""
    cfg.MODEL.TIMM.WEIGHTS = "random"
    torch.manual_seed(cfg.SEED)
    solver = Solver(cfg, build_detector(cfg).train())
    batch = BatchDataset(cfg, train_dataset.samples)[0]
    durations = []
    with EventStorage():
        for step in range(TIMED_STEP_COUNT):
            start_time = time.monotonic()
            solver.step(batch, step, completed_fraction=0)
            durations.append(time.monotonic() - start_time)
    return distributed.broadcast_object(min(durations))


def _fit_step_size(cfg: CfgNode, train_dataset: Dataset, val_dataset: Dataset) -> None:
    """Set `STEP_SIZE_KEYS`: time the smallest step, and divide any spare time equally among the three keys."""
    world_size = distributed.get_world_size()
    crops_per_process = cfg.SOLVER.IMS_PER_BATCH
    baseline_cfg = cfg.clone()
    baseline_cfg.SOLVER.IMS_PER_BATCH = crops_per_process * world_size
    configure_from_labels(baseline_cfg, train_dataset, val_dataset)

    available_step_seconds = 60 * cfg.SOLVER.MINUTES / TARGET_STEP_COUNT
    time_ratio = available_step_seconds / _measure_step_seconds(baseline_cfg, train_dataset)
    growth_factor = min(max(time_ratio, 1) ** (1 / 3), MAX_GROWTH_FACTOR)

    cfg.SOLVER.IMS_PER_BATCH = round(crops_per_process * growth_factor) * world_size
    cfg.INPUT.TARGET_OBJECT_SIZE = round(baseline_cfg.INPUT.TARGET_OBJECT_SIZE * growth_factor**0.5)
    crop_size = baseline_cfg.INPUT.CROP_SIZE * growth_factor
    cfg.INPUT.MIN_CROP_SIZE = SIZE_DIVISIBILITY * int(crop_size / SIZE_DIVISIBILITY)


def apply_short_recipe(cfg: CfgNode) -> None:
    """Merge the applicable sections of SHORT_RECIPE into `cfg`, and clear all of its sections."""
    recipe = cfg.SHORT_RECIPE
    initialization_section = recipe.PRETRAINED if _has_pretrained_weights(cfg) else recipe.RANDOM
    try:
        cfg.merge_from_other_cfg(recipe.ALWAYS)
        cfg.merge_from_other_cfg(initialization_section)
    except (KeyError, ValueError) as error:
        raise InputError(f"SHORT_RECIPE is invalid: {error}") from error
    for section in recipe.values():
        section.clear()


def fit_to_time_budget(
    cfg: CfgNode, train_dataset: Dataset, val_dataset: Dataset, overrides: Sequence[str]
) -> list[str]:
    """Apply SHORT_RECIPE and size the steps for SOLVER.MINUTES, in place. Does nothing unless both are set.

    Args:
        cfg: a config whose keys have not been derived from the labels yet.
        train_dataset: the training split.
        val_dataset: the validation split.
        overrides: the user's KEY VALUE pairs, which take precedence over the recipe.

    Returns:
        One line for each changed config section, such as "SOLVER: OPTIMIZER sgd to adamw".
    """
    if not cfg.SOLVER.MINUTES or not any(cfg.SHORT_RECIPE.values()):
        return []
    original_values = flatten_config(cfg)
    apply_short_recipe(cfg)
    apply_overrides(cfg, overrides)
    if "SOLVER.IMS_PER_BATCH" not in overrides[::2]:
        _fit_step_size(cfg, train_dataset, val_dataset)
        apply_overrides(cfg, overrides)

    # For a key that the recipe resets to 0, report the value that will be derived.
    derived_cfg = cfg.clone()
    configure_from_labels(derived_cfg, train_dataset, val_dataset)
    final_values = flatten_config(derived_cfg)
    changes_by_section = defaultdict(list)
    for key, recipe_value in flatten_config(cfg).items():
        if original_values[key] not in (recipe_value, final_values[key]):
            section, _, name = key.rpartition(".")
            changes_by_section[section].append(f"{name} {original_values[key]} to {final_values[key]}")
    return [f"{section}: {', '.join(changes)}" for section, changes in changes_by_section.items()]
