"""Validation of configs. Each of Detectron2's keys either takes effect, or is rejected with its replacement named."""

from collections.abc import Callable, Iterable, Mapping

from detectron2.config import CfgNode

from d2agri.config.defaults import get_default_config
from d2agri.config.keys import find_changed_keys, get_config_value
from d2agri.errors import InputError

DETECTRON2_META_ARCHITECTURES = ("GeneralizedRCNN", "RetinaNet")

_PROPOSAL_COUNT_HINT = "Set TEST.DETECTIONS_PER_IMAGE, from which the number of proposals is derived."
_ANNOTATION_TYPE_HINT = "d2agri supports only box and mask annotations."

# The next three tables map a key or section to the hint in its error message.
# Rejected when a model is built.
UNSUPPORTED_MODEL_KEYS = {
    "MODEL.RPN.PRE_NMS_TOPK_TEST": _PROPOSAL_COUNT_HINT,
    "MODEL.RPN.POST_NMS_TOPK_TEST": _PROPOSAL_COUNT_HINT,
    "MODEL.RPN.BOUNDARY_THRESH": "Set MODEL.PROPOSAL_GENERATOR.MIN_SIZE to discard thin proposals at the image border.",
    "MODEL.RPN.IOU_LABELS": "Set MODEL.RPN.IOU_THRESHOLDS.",
    "MODEL.ROI_HEADS.IOU_LABELS": "Set MODEL.ROI_HEADS.IOU_THRESHOLDS; proposals between two thresholds are ignored.",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "The pooler is ROIAlignV2. Set MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO.",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "The pooler is ROIAlignV2. Set MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO.",
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": "Set MODEL.ROI_MASK_HEAD.MARGIN.",
    "MODEL.ROI_BOX_CASCADE_HEAD": "Use a stock Detectron2 config for Cascade R-CNN.",
    "MODEL.ANCHOR_GENERATOR.ANGLES": "Set MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS.",
    "MODEL.RETINANET": "Use a stock Detectron2 config for RetinaNet.",
    "MODEL.LOAD_PROPOSALS": "Set MODEL.PROPOSAL_GENERATOR.NAME.",
    "MODEL.KEYPOINT_ON": _ANNOTATION_TYPE_HINT,
}
# Rejected when a timm backbone is built.
UNSUPPORTED_TIMM_KEYS = {"MODEL.RESNETS": "Set MODEL.TIMM.NAME, FREEZE_NORM, DEFORM_STAGES or STRIDE_IN_1X1."}
# Rejected by d2agri's trainer.
UNSUPPORTED_TRAINING_KEYS = {
    "INPUT.CROP": "Training always uses crops. Set INPUT.CROP_SIZE.",
    "DATASETS.PROPOSAL_FILES_TRAIN": "Set MODEL.PROPOSAL_GENERATOR.NAME.",
    "DATASETS.PROPOSAL_FILES_TEST": "Set MODEL.PROPOSAL_GENERATOR.NAME.",
    "DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN": "Set MODEL.RPN.POST_NMS_TOPK_TRAIN.",
    "DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST": _PROPOSAL_COUNT_HINT,
    "DATALOADER.ASPECT_RATIO_GROUPING": "All training crops have the same size. Set INPUT.CROP_SIZE.",
    "MODEL.KEYPOINT_ON": _ANNOTATION_TYPE_HINT,
    "MODEL.LOAD_PROPOSALS": "Set MODEL.PROPOSAL_GENERATOR.NAME.",
    "MODEL.ROI_KEYPOINT_HEAD": _ANNOTATION_TYPE_HINT,
    "MODEL.SEM_SEG_HEAD": _ANNOTATION_TYPE_HINT,
    "MODEL.PANOPTIC_FPN": _ANNOTATION_TYPE_HINT,
    "SOLVER.WARMUP_METHOD": "Warm-up is linear. Set SOLVER.WARMUP_FACTOR and SOLVER.WARMUP_ITERS.",
    "SOLVER.REFERENCE_WORLD_SIZE": "Set SOLVER.IMS_PER_BATCH and SOLVER.BASE_LR.",
    # Only Detectron2's main branch has the next three keys.
    "SOLVER.BASE_LR_END": "Cosine decay ends at 0. For a lower bound, set SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR.",
    "SOLVER.NUM_DECAYS": "Set SOLVER.STEPS.",
    "SOLVER.RESCALE_INTERVAL": "Set SOLVER.STEPS.",
    "TEST.AUG": "Set INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST.",
    "TEST.PRECISE_BN": "Set SOLVER.AVERAGE_WEIGHTS, which also averages the batch normalization statistics.",
    "TEST.EXPECTED_RESULTS": "Compare the output of `d2agri eval --json`.",
    "TEST.KEYPOINT_OKS_SIGMAS": _ANNOTATION_TYPE_HINT,
    "VIS_PERIOD": "`d2agri check` visualizes the annotations, and report.html the predictions.",
}

_RCNN_SECTIONS = (
    "MODEL.RPN",
    "MODEL.PROPOSAL_GENERATOR",
    "MODEL.ROI_HEADS",
    "MODEL.ROI_BOX_HEAD",
    "MODEL.ROI_MASK_HEAD",
)
_PRODUCE_RCNN_KEYS = (
    "MODEL.RPN.NMS",
    "MODEL.RPN.SCORE_FLOOR",
    "MODEL.RPN.GREEDY_FIRST",
    "MODEL.ROI_BOX_HEAD.CANONICAL_LEVEL",
    "MODEL.ROI_MASK_HEAD.MASKS_PER_PHOTO",
    "MODEL.ROI_MASK_HEAD.MARGIN",
)
# The keys and sections that each meta-architecture does not read.
_UNUSED_KEYS_BY_ARCHITECTURE = {
    "ProduceRCNN": ("MODEL.YOLACT", "MODEL.YOLO"),
    "GeneralizedRCNN": ("MODEL.YOLACT", "MODEL.YOLO", "MODEL.RETINANET", *_PRODUCE_RCNN_KEYS),
    "RetinaNet": ("MODEL.YOLACT", "MODEL.YOLO", *_RCNN_SECTIONS),
    "YOLACT": ("MODEL.YOLO", "MODEL.FPN.FUSE_TYPE", "MODEL.ANCHOR_GENERATOR.OFFSET", *_RCNN_SECTIONS),
    "YOLOv3": ("MODEL.YOLACT", "MODEL.FPN", "MODEL.ANCHOR_GENERATOR", *_RCNN_SECTIONS),
}
# Keys in the R-CNN sections that every meta-architecture reads.
_COMMON_KEYS = ("MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.ROI_BOX_HEAD.REFINE_BY_MASK")

_POSITIVE_KEYS = (
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.BASE_LR",
    "MODEL.TIMM.BRANCHES",
    "MODEL.TIMM.DEFORM_EVERY",
    "MODEL.NMS.SIGMA",
    "INPUT.MAX_SIZE_TRAIN",
)
# For these keys, 0 means "derive from the dataset" or "disabled".
_NON_NEGATIVE_KEYS = (
    "INPUT.CROP_SIZE",
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "TEST.DETECTIONS_PER_IMAGE",
    "INPUT.TARGET_OBJECT_SIZE",
    "TEST.EVAL_PERIOD",
    "MODEL.BACKBONE.FREEZE_AT",
    "SOLVER.MINUTES",
    "SOLVER.MAX_ITER",
    "SOLVER.IMS_PER_BATCH",
)
_UNIT_INTERVAL_KEYS = ("MODEL.SCORE_FLOOR", "MODEL.NMS.THRESHOLD", "MODEL.NMS.FUSE_THRESHOLD")


def validate_choice(key: str, value: str, *choices: str) -> str:
    """Return `value` if it is one of `choices`.

    Raises:
        InputError: Otherwise. The message refers to the value as `key`.
    """
    if value not in choices:
        raise InputError(f"{key} must be one of {', '.join(choices)}, got {value!r}.")
    return value


def reject_unsupported_keys(cfg: CfgNode, hints: Mapping[str, str]) -> None:
    """Check that unsupported keys have Detectron2's default values.

    Args:
        cfg: The config to check.
        hints: Maps each unsupported key or section to a sentence that names its replacement.

    Raises:
        InputError: For the first key that has another value.
    """
    for key in find_changed_keys(cfg, *hints):
        for name, hint in hints.items():
            if key == name or key.startswith(f"{name}."):
                raise InputError(f"{key} is not supported and would have no effect. {hint}")


def _validate_range(cfg: CfgNode, keys: Iterable[str], is_valid: Callable[[float], bool], requirement: str) -> None:
    for key in keys:
        value = get_config_value(cfg, key)
        if not is_valid(value):
            raise InputError(f"{key} must be {requirement}, got {value}.")


def validate_config(cfg: CfgNode) -> None:
    """Check a training config for values that would be ignored, or would cause an obscure error later.

    Raises:
        InputError: For the first such value.
    """
    reject_unsupported_keys(cfg, UNSUPPORTED_TRAINING_KEYS)
    validate_choice(
        "DATALOADER.SAMPLER_TRAIN", cfg.DATALOADER.SAMPLER_TRAIN, "TrainingSampler", "RepeatFactorTrainingSampler"
    )
    validate_choice("INPUT.RANDOM_FLIP", cfg.INPUT.RANDOM_FLIP, "horizontal", "vertical", "none")
    validate_choice("INPUT.MIN_SIZE_TRAIN_SAMPLING", cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING, "choice", "range")
    if min(cfg.INPUT.MIN_SIZE_TRAIN, default=0) < 1:
        raise InputError(f"INPUT.MIN_SIZE_TRAIN must list positive sizes, got {cfg.INPUT.MIN_SIZE_TRAIN}.")

    _validate_range(cfg, _POSITIVE_KEYS, lambda value: value > 0, "positive")
    if cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
        # SOLVER.STEPS is interpreted relative to SOLVER.MAX_ITER.
        _validate_range(cfg, ["SOLVER.MAX_ITER"], lambda value: value > 0, "positive")
    _validate_range(cfg, _NON_NEGATIVE_KEYS, lambda value: value >= 0, "positive or 0")
    _validate_range(cfg, _UNIT_INTERVAL_KEYS, lambda value: 0 <= value <= 1, "in [0, 1]")
    _validate_range(cfg, ["MODEL.TIMM.SKIP_BLOCKS"], lambda value: 0 <= value < 1, "in [0, 1)")


def find_unused_keys(cfg: CfgNode) -> list[str]:
    """Return the keys that differ from their defaults, but that `cfg.MODEL.META_ARCHITECTURE` does not read."""
    unused_names = _UNUSED_KEYS_BY_ARCHITECTURE.get(cfg.MODEL.META_ARCHITECTURE, ())
    changed_keys = find_changed_keys(cfg, *unused_names, base=get_default_config())
    return [key for key in changed_keys if key not in _COMMON_KEYS]


def fill_test_sizes(cfg: CfgNode) -> None:
    """Replace test sizes of 0 by the training sizes, for a model that Detectron2's trainer trains.

    Only d2agri's trainer derives test sizes from the dataset.
    """
    cfg.INPUT.MIN_SIZE_TEST = cfg.INPUT.MIN_SIZE_TEST or max(cfg.INPUT.MIN_SIZE_TRAIN)
    cfg.INPUT.MAX_SIZE_TEST = cfg.INPUT.MAX_SIZE_TEST or cfg.INPUT.MAX_SIZE_TRAIN
