"""The current versions of the stored formats, and the upgrades from earlier ones. This module does not import torch.

Each upgrade operates on plain dicts, before they are converted to objects.

| Format | Difference of version 1 from version 2 |
|---|---|
| Config | It has no SETTINGS_VERSION, and may hold values for keys that had no effect |
| Model file, ONNX file, checkpoint | The model metadata is stored among the config keys |
| Checkpoint | The best metrics do not record that they selected the model |
| Camera calibration | It has no camera position |
| Journal | It stores table rows, and sentences in place of issues; see `d2agri.pipeline.journal_migration` |
"""

from pathlib import Path
from typing import Any

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.utils.filesystem import validate_format_version

MODEL_FORMAT_VERSION = 2
ONNX_FORMAT_VERSION = 2
CHECKPOINT_FORMAT_VERSION = 2
CALIBRATION_FORMAT_VERSION = 2

# The keys and sections that had no effect in config version 1. Later versions apply or reject them. This list describes
# existing files, so it must not follow changes to `d2agri.config`.
_IGNORED_IN_CONFIG_VERSION_1 = (
    "DATALOADER.ASPECT_RATIO_GROUPING",
    "DATALOADER.REPEAT_THRESHOLD",
    "DATALOADER.SAMPLER_TRAIN",
    "DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST",
    "DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN",
    "DATASETS.PROPOSAL_FILES_TEST",
    "DATASETS.PROPOSAL_FILES_TRAIN",
    "INPUT.CROP",
    "INPUT.MAX_SIZE_TRAIN",
    "INPUT.MIN_SIZE_TRAIN",
    "INPUT.MIN_SIZE_TRAIN_SAMPLING",
    "INPUT.RANDOM_FLIP",
    "MODEL.ANCHOR_GENERATOR.ANGLES",
    "MODEL.FPN.FUSE_TYPE",
    "MODEL.KEYPOINT_ON",
    "MODEL.LOAD_PROPOSALS",
    "MODEL.PANOPTIC_FPN",
    "MODEL.RESNETS",
    "MODEL.RETINANET",
    "MODEL.ROI_BOX_CASCADE_HEAD",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE",
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES",
    "MODEL.ROI_HEADS.IOU_LABELS",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "MODEL.ROI_KEYPOINT_HEAD",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE",
    "MODEL.RPN.BOUNDARY_THRESH",
    "MODEL.RPN.IOU_LABELS",
    "MODEL.RPN.POST_NMS_TOPK_TEST",
    "MODEL.RPN.PRE_NMS_TOPK_TEST",
    "MODEL.SEM_SEG_HEAD",
    "SOLVER.BASE_LR_END",
    "SOLVER.BIAS_LR_FACTOR",
    "SOLVER.CLIP_GRADIENTS",
    "SOLVER.NUM_DECAYS",
    "SOLVER.REFERENCE_WORLD_SIZE",
    "SOLVER.RESCALE_INTERVAL",
    "SOLVER.WARMUP_METHOD",
    "SOLVER.WEIGHT_DECAY_BIAS",
    "TEST.AUG",
    "TEST.EVAL_PERIOD",
    "TEST.EXPECTED_RESULTS",
    "TEST.KEYPOINT_OKS_SIGMAS",
    "TEST.PRECISE_BN",
    "VIS_PERIOD",
)


def _pop_key(config: dict[str, Any], dotted_key: str, default: Any = None) -> Any:
    """Remove a key such as "MODEL.FPN.FUSE_TYPE", and return its value or `default`."""
    *section_names, name = dotted_key.split(".")
    section = config
    for section_name in section_names:
        section = section.get(section_name, {})
    return section.pop(name, default)


def _extract_format_1_metadata(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the model metadata from a format 1 `config`, and return it in the layout of format 2."""
    _pop_key(config, "MODEL.MASK_GROWTH")
    offsets = _pop_key(config, "MODEL.RELATIVE_SIZES.OFFSETS")
    log_size_std = _pop_key(config, "MODEL.RELATIVE_SIZES.SPREAD")
    training_sizes = _pop_key(config, "INPUT.SEEN", {})
    return {
        "min_score": _pop_key(config, "TEST.WORKING_SCORE", 0.5),
        "sizes": {key.lower(): value for key, value in training_sizes.items()},
        "relative_sizes": {"offsets": offsets, "spread": log_size_std} if offsets else None,
        "any_magnification": _pop_key(config, "INPUT.ANY_SCALE", False),
    }


def read_metadata(version: int, config: dict[str, Any], stored_metadata: dict[str, Any] | None) -> ModelMetadata:
    """Read the model metadata of a model file, an ONNX file or a checkpoint.

    Args:
        version: the file's format version.
        config: the file's config. For format 1, the metadata keys are removed from it in place.
        stored_metadata: the file's "learned" entry, or None for format 1.
    """
    fields = _extract_format_1_metadata(config) if version == 1 else dict(stored_metadata or {})
    # Early files of format 2 hold this correction of the mask size, which contour refinement supersedes.
    fields.pop("mask_growth", None)
    return ModelMetadata.from_dict(fields)


def upgrade_config(config: dict[str, Any]) -> None:
    """Upgrade a config that training stored, in place, so that it keeps the meaning that it had when it was written.

    Args:
        config: nested dicts, which are to be merged into the default config. Removed keys take their defaults.
    """
    if "SETTINGS_VERSION" in config:
        return
    for key in _IGNORED_IN_CONFIG_VERSION_1:
        _pop_key(config, key)
    model = config.setdefault("MODEL", {})
    # Version 1 read this threshold only for the greedy pass.
    if not model.get("RPN", {}).get("GREEDY_FIRST"):
        _pop_key(config, "MODEL.RPN.NMS_THRESH")
    # Version 1 behaved as these values do, and Detectron2's defaults differ.
    model.setdefault("BACKBONE", {})["FREEZE_AT"] = 0
    config.setdefault("DATALOADER", {})["FILTER_EMPTY_ANNOTATIONS"] = False


def upgrade_config_file(config: dict[str, Any]) -> None:
    """Upgrade the content of a YAML config file in place. It may be user-written, or the config.yaml of a run."""
    _extract_format_1_metadata(config)
    # Only training writes DERIVED. A user-written file has no SETTINGS_VERSION either, and is not of version 1.
    if "DERIVED" in config:
        upgrade_config(config)


def upgrade_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint's training state in place. `upgrade_config` and `read_metadata` handle its other entries.

    Raises:
        InputError: if the file at `path` has a newer format.
    """
    validate_format_version(path, checkpoint["d2agri_format"], CHECKPOINT_FORMAT_VERSION)
    best_metrics = checkpoint["history"]["best"]
    if best_metrics:
        best_metrics["chose_the_model"] = True


def upgrade_calibration(path: Path, calibration: dict[str, Any]) -> None:
    """Upgrade the content of a camera calibration file in place, and remove its format version.

    Raises:
        InputError: if the file at `path` has a newer format.
    """
    validate_format_version(path, calibration.pop("d2agri_format"), CALIBRATION_FORMAT_VERSION)
    calibration.setdefault("camera_mm", None)
