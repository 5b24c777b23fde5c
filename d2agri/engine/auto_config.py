"""Derivation of config values from the labels and the device.

It sets the input size, crop size, detection limit, batch size, time budget and anchors. A key is derived only if its
value is 0 or empty. The size of an object is the square root of its box area.
"""

from typing import Any

import numpy as np
from detectron2.config import CfgNode

from d2agri.checkpoint.metadata import ModelMetadata, RelativeSizes, TrainingSizes
from d2agri.config.defaults import DEFAULT_SCORE_FLOOR
from d2agri.config.keys import get_config_value
from d2agri.data.records import Dataset
from d2agri.data.resize import ResizeShortestEdge
from d2agri.engine.anchor_fitting import fit_anchor_generator, fit_yolo_anchors
from d2agri.errors import InputError
from d2agri.inference.postprocess_config import MAX_UPSCALE_FACTOR
from d2agri.inference.tiling import MAX_UNTILED_SIZE
from d2agri.modeling.box_selection import DEFAULT_MAX_DETECTIONS
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_areas, compute_box_sizes
from d2agri.utils import distributed

# The derived keys that inference reads.
DERIVED_INFERENCE_KEYS = (
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "TEST.DETECTIONS_PER_IMAGE",
    "MODEL.YOLO.ANCHORS",
)

# Input and crop sizes, in pixels.
SIZE_DIVISIBILITY = 32
MIN_INPUT_SIZE = 192
MAX_CROP_SIZE = 640

# Target object sizes, in pixels. Many classes differ in fine detail, and crowded scenes are learned fastest with many
# objects in each crop.
MULTI_CLASS_OBJECT_SIZE = 60
SPARSE_OBJECT_SIZE = 44
CROWDED_OBJECT_SIZE = 30
# Datasets with more classes than this are treated as fine-grained.
MAX_COARSE_CLASS_COUNT = 4
MIN_CROWDED_OBJECT_COUNT = 30

# A CPU converges fastest with many small steps, which would leave a GPU idle.
PIXELS_PER_STEP = {"cpu": 220_000, "cuda": 900_000}
MIN_CROPS_PER_PROCESS = 3

# Default time budgets.
CPU_IMAGES_PER_MINUTE = 6
MIN_CPU_MINUTES = 5
MAX_CPU_MINUTES = 30
GPU_MINUTES = 3.0

# Rescoring by relative size can only promote a class whose detection passed MODEL.SCORE_FLOOR.
RELATIVE_SIZE_SCORE_FLOOR = 0.005


def learn_relative_sizes(cfg: CfgNode, train_dataset: Dataset) -> RelativeSizes | None:
    """Return the classes' relative sizes, or None if MODEL.RELATIVE_SIZES.LEARN is off or the sizes are not fixed."""
    if not cfg.MODEL.RELATIVE_SIZES.LEARN:
        return None
    return RelativeSizes.learn([sample.labels for sample in train_dataset.samples])


def count_box_only_objects(dataset: Dataset) -> int:
    """Return the number of labeled objects that have no mask."""
    return sum(mask is None for sample in dataset.samples for mask in sample.labels.masks)


def _derive_key(cfg: CfgNode, key: str, value: Any) -> None:
    """Set `key` if it is 0 or empty, and record it in `cfg.DERIVED`."""
    if not get_config_value(cfg, key):
        cfg.merge_from_list([key, value])
        cfg.DERIVED = [*cfg.DERIVED, key]


def _select_target_object_size(dataset: Dataset) -> int:
    if len(dataset.class_names) > MAX_COARSE_CLASS_COUNT:
        return MULTI_CLASS_OBJECT_SIZE
    median_object_count = np.median([len(sample.labels) for sample in dataset.samples])
    return CROWDED_OBJECT_SIZE if median_object_count >= MIN_CROWDED_OBJECT_COUNT else SPARSE_OBJECT_SIZE


def _compute_max_input_size(dataset: Dataset, target_object_size: float) -> int:
    """Return the length of the longer image edge at which the median object has `target_object_size`.

    The length is increased if the 10th percentile of the object sizes would fall below 45% of the target.
    """
    image_sizes = []
    relative_sizes_per_image = []
    for sample in dataset.samples:
        image_size = max(sample.labels.height, sample.labels.width)
        image_sizes.append(image_size)
        relative_sizes_per_image.append(compute_box_areas(sample.labels.boxes) ** 0.5 / image_size)
    relative_sizes = np.concatenate(relative_sizes_per_image)

    size_for_median_object = target_object_size / np.median(relative_sizes)
    size_for_small_objects = 0.45 * target_object_size / np.quantile(relative_sizes, 0.1)
    input_size = max(size_for_median_object, size_for_small_objects)
    input_size = min(input_size, MAX_UPSCALE_FACTOR * np.median(image_sizes))
    return max(SIZE_DIVISIBILITY * round(input_size / SIZE_DIVISIBILITY), MIN_INPUT_SIZE)


def _derive_input_size(cfg: CfgNode, train_dataset: Dataset) -> None:
    _derive_key(cfg, "INPUT.TARGET_OBJECT_SIZE", _select_target_object_size(train_dataset))
    if cfg.INPUT.MIN_SIZE_TEST:
        _derive_key(cfg, "INPUT.MAX_SIZE_TEST", 2 * cfg.INPUT.MIN_SIZE_TEST)
    else:
        _derive_key(cfg, "INPUT.MAX_SIZE_TEST", _compute_max_input_size(train_dataset, cfg.INPUT.TARGET_OBJECT_SIZE))
        _derive_key(cfg, "INPUT.MIN_SIZE_TEST", cfg.INPUT.MAX_SIZE_TEST)


def _estimate_objects_per_input(labels: Detections, resize_transform: ResizeShortestEdge) -> int:
    """Return an image's object count or, if the image is tiled, the count that falls on one network input."""
    height, width = resize_transform(labels.height, labels.width)
    visible_fraction = min(MAX_UNTILED_SIZE**2 / (height * width), 1)
    return round(len(labels) * visible_fraction)


def _derive_detection_limit(cfg: CfgNode, train_dataset: Dataset, val_dataset: Dataset) -> None:
    resize_transform = ResizeShortestEdge.from_config(cfg)
    samples = train_dataset.samples + val_dataset.samples
    max_object_count = max(_estimate_objects_per_input(sample.labels, resize_transform) for sample in samples)

    # An object may be detected once for each class.
    detections_per_object = len(train_dataset.class_names) + 1
    if learn_relative_sizes(cfg, train_dataset) is None:
        detections_per_object = min(detections_per_object, 4)
    elif cfg.MODEL.SCORE_FLOOR == DEFAULT_SCORE_FLOOR:
        cfg.MODEL.SCORE_FLOOR = RELATIVE_SIZE_SCORE_FLOOR
    _derive_key(cfg, "TEST.DETECTIONS_PER_IMAGE", max(DEFAULT_MAX_DETECTIONS, detections_per_object * max_object_count))


def _compute_resized_box_sizes(dataset: Dataset, resize_transform: ResizeShortestEdge) -> np.ndarray:
    """Return the (width, height) of all N labeled boxes as an (N, 2) array, in pixels of the network's input."""
    box_sizes_per_image = []
    for sample in dataset.samples:
        labels = sample.labels
        resized_height, resized_width = resize_transform(labels.height, labels.width)
        scale_factors = np.array([resized_width / labels.width, resized_height / labels.height])
        box_sizes_per_image.append(compute_box_sizes(labels.boxes) * scale_factors)
    return np.concatenate(box_sizes_per_image)


def _derive_crop_size(cfg: CfgNode, box_sizes: np.ndarray) -> None:
    # The cost of a crop is proportional to its area, and it only needs to contain the large objects with some margin.
    large_object_length = np.quantile(box_sizes.max(axis=1), 0.95)
    max_crop_size = min(MAX_CROP_SIZE, cfg.INPUT.MAX_SIZE_TEST)
    crop_size = np.clip(1.4 * large_object_length, cfg.INPUT.MIN_CROP_SIZE, max_crop_size)
    _derive_key(cfg, "INPUT.CROP_SIZE", SIZE_DIVISIBILITY * int(np.ceil(crop_size / SIZE_DIVISIBILITY)))


def _derive_batch_size_and_duration(cfg: CfgNode, image_count: int) -> None:
    device_type, _, _ = cfg.MODEL.DEVICE.partition(":")
    crops_per_process = round(PIXELS_PER_STEP.get(device_type, 0) / cfg.INPUT.CROP_SIZE**2)
    crops_per_process = max(crops_per_process, MIN_CROPS_PER_PROCESS)
    _derive_key(cfg, "SOLVER.IMS_PER_BATCH", distributed.get_world_size() * crops_per_process)

    if not cfg.SOLVER.MAX_ITER:
        cpu_minutes = float(np.clip(round(image_count / CPU_IMAGES_PER_MINUTE), MIN_CPU_MINUTES, MAX_CPU_MINUTES))
        _derive_key(cfg, "SOLVER.MINUTES", cpu_minutes if device_type == "cpu" else GPU_MINUTES)


def _derive_anchors(cfg: CfgNode, box_sizes: np.ndarray) -> None:
    if cfg.MODEL.META_ARCHITECTURE == "YOLOv3":
        _derive_key(cfg, "MODEL.YOLO.ANCHORS", fit_yolo_anchors(box_sizes))
    elif cfg.MODEL.ANCHOR_GENERATOR.FIT and not cfg.MODEL.WEIGHTS:
        # Pretrained heads keep the anchors that they were trained with.
        fit_anchor_generator(cfg, box_sizes)


def configure_from_labels(cfg: CfgNode, train_dataset: Dataset, val_dataset: Dataset) -> ModelMetadata:
    """Set the class names and every key that `cfg` leaves to be derived, in place.

    Args:
        cfg: the config to complete. The derived keys are appended to `cfg.DERIVED`.
        train_dataset: the training split.
        val_dataset: the validation split. It only affects the detection limit.

    Returns:
        The model metadata that is known before training.
    """
    if not any(len(sample.labels) for sample in train_dataset.samples):
        raise InputError("The training images have no labeled objects.")
    cfg.MODEL.CLASS_NAMES = list(train_dataset.class_names)
    _derive_input_size(cfg, train_dataset)
    _derive_detection_limit(cfg, train_dataset, val_dataset)

    resize_transform = ResizeShortestEdge.from_config(cfg)
    box_sizes = _compute_resized_box_sizes(train_dataset, resize_transform)
    _derive_crop_size(cfg, box_sizes)
    _derive_batch_size_and_duration(cfg, image_count=len(train_dataset.samples))
    _derive_anchors(cfg, box_sizes)

    scale_factors = [
        resize_transform.compute_scale(sample.labels.height, sample.labels.width) for sample in train_dataset.samples
    ]
    box_areas = box_sizes.prod(axis=1)
    training_sizes = TrainingSizes(
        scale=float(np.median(scale_factors)),
        median_object=float(np.median(box_areas) ** 0.5),
        small_object=float(np.quantile(box_areas, 0.1) ** 0.5),
        largest_object=float(box_sizes.max()),
    )
    return ModelMetadata(
        sizes=training_sizes,
        from_boxes=count_box_only_objects(train_dataset) > len(box_sizes) / 2,
        pools_classes=len(train_dataset.class_names) > 1,
    )


def copy_derived_keys(cfg: CfgNode, trained_cfg: CfgNode, metadata: ModelMetadata) -> None:
    """Complete `cfg` in place with the values that a training run derived from its labels and time budget.

    Args:
        cfg: the config that the run was started with.
        trained_cfg: the config in the run's model file.
        metadata: the metadata in that file.
    """
    used_short_recipe = trained_cfg.SOLVER.MINUTES and any(cfg.SHORT_RECIPE.values())
    if used_short_recipe:
        cfg.INPUT = trained_cfg.INPUT
        cfg.MODEL.RPN.SCORE_FLOOR = trained_cfg.MODEL.RPN.SCORE_FLOOR
        cfg.MODEL.PROPOSAL_GENERATOR.MIN_SIZE = trained_cfg.MODEL.PROPOSAL_GENERATOR.MIN_SIZE
    for key in DERIVED_INFERENCE_KEYS:
        if not get_config_value(cfg, key):
            cfg.merge_from_list([key, get_config_value(trained_cfg, key)])
    cfg.MODEL.CLASS_NAMES = trained_cfg.MODEL.CLASS_NAMES
    if metadata.relative_sizes:
        cfg.MODEL.SCORE_FLOOR = min(cfg.MODEL.SCORE_FLOOR, trained_cfg.MODEL.SCORE_FLOOR)
    if cfg.MODEL.ANCHOR_GENERATOR.FIT:
        cfg.MODEL.ANCHOR_GENERATOR = trained_cfg.MODEL.ANCHOR_GENERATOR


def reset_derived_keys(cfg: CfgNode) -> None:
    """Clear the derived keys and the time budget of a trained model's config, so that fine-tuning derives them anew."""
    for key in cfg.DERIVED:
        value_type = type(get_config_value(cfg, key))
        cfg.merge_from_list([key, value_type()])  # 0, 0.0 or an empty list.
    cfg.DERIVED = []
    cfg.SOLVER.MINUTES = 0.0
