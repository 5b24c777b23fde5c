"""Checks for labels that are readable, but would harm training or bias evaluation."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from d2agri.data import warning_messages
from d2agri.data.records import Dataset, DatasetWarnings, LabeledImage
from d2agri.structures.boxes import compute_box_sizes
from d2agri.structures.duplicates import find_duplicates, find_overlapping_pairs

MIN_BOX_SIZE_PX = 3
MIN_INSTANCES_PER_CLASS = 3
DUPLICATE_IOU_THRESHOLD = 0.9


def find_dataset_warnings(dataset: Dataset) -> DatasetWarnings:
    """Check for similar class names, rare classes, images in several splits, and tiny or duplicate instances.

    Returns:
        The new warnings, without those in `dataset.warnings`.
    """
    warnings = DatasetWarnings()
    _check_similar_class_names(dataset.class_names, warnings)
    _check_rare_classes(dataset, warnings)
    _check_split_leakage(dataset.samples, warnings)
    for sample in dataset.samples:
        _check_boxes(sample, warnings)
    return warnings


def _check_similar_class_names(class_names: Sequence[str], warnings: DatasetWarnings) -> None:
    names_by_key = defaultdict(list)
    for name in class_names:
        names_by_key[_normalize_class_name(name)].append(name)
    for names in names_by_key.values():
        if len(names) > 1:
            warnings.add(warning_messages.SIMILAR_CLASS_NAMES, " and ".join(map(repr, names)))


def _normalize_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, separators or the notation of a number."""
    name = unicodedata.normalize("NFKC", name).casefold()
    try:
        return repr(float(name.replace(",", ".")))
    except ValueError:
        return re.sub(r"[\s_\-.,]+", "", name)


def _check_rare_classes(dataset: Dataset, warnings: DatasetWarnings) -> None:
    instance_counts: Counter[str] = Counter()
    for sample in dataset.select_splits(None, "train").samples:
        instance_counts.update(sample.labels.names)
    if not instance_counts:
        return
    for name in dataset.class_names:
        if instance_counts[name] < MIN_INSTANCES_PER_CLASS:
            warnings.add(warning_messages.RARE_CLASS.format(min_count=MIN_INSTANCES_PER_CLASS), name)


def _check_split_leakage(samples: Sequence[LabeledImage], warnings: DatasetWarnings) -> None:
    for group in group_duplicate_images(samples):
        duplicates = [samples[index] for index in group]
        if len({sample.split for sample in duplicates}) > 1:
            location = " = ".join(f"{sample.name} ({sample.split or 'train'})" for sample in duplicates)
            warnings.add(warning_messages.SPLIT_LEAKAGE, location)


def _check_boxes(sample: LabeledImage, warnings: DatasetWarnings) -> None:
    boxes = sample.labels.boxes
    is_tiny = compute_box_sizes(boxes).min(axis=1) < MIN_BOX_SIZE_PX
    tiny_shape_message = warning_messages.TINY_SHAPE.format(min_size=MIN_BOX_SIZE_PX)
    warnings.add(tiny_shape_message, sample.name, count=np.count_nonzero(is_tiny))

    pairs = find_overlapping_pairs(boxes)
    is_duplicate = find_duplicates(pairs[pairs.ious > DUPLICATE_IOU_THRESHOLD], greedy=False)
    warnings.add(warning_messages.DUPLICATE_SHAPE, sample.name, count=np.count_nonzero(is_duplicate))


def group_duplicate_images(samples: Sequence[LabeledImage]) -> list[list[int]]:
    """Partition the indices of `samples`, so that copies of one image are in the same group.

    The groups are the connected components of the samples that share an identity key, in order of their first index.
    """
    first_index_by_key: dict[Hashable, int] = {}
    group_by_index = [[index] for index in range(len(samples))]
    for index, sample in enumerate(samples):
        for key in _compute_identity_keys(sample):
            earlier_group = group_by_index[first_index_by_key.setdefault(key, index)]
            current_group = group_by_index[index]
            if earlier_group is not current_group:
                earlier_group += current_group
                for member_index in current_group:
                    group_by_index[member_index] = earlier_group
    return [sorted(group) for group in {group[0]: group for group in group_by_index}.values()]


def _compute_identity_keys(sample: LabeledImage) -> list[Hashable]:
    """Return keys such that two samples with any key in common show the same image."""
    keys: list[Hashable] = [hashlib.sha256(sample.image_source.read_bytes()).digest()]
    # Roboflow names each augmented copy SOURCE.rf.HASH.
    if ".rf." in sample.name:
        file_name = sample.name.rpartition("/")[2]
        keys.append(file_name.partition(".rf.")[0])
    # A resized or re-encoded copy has the same normalized boxes.
    labels = sample.labels
    if len(labels) > 1:
        normalized_boxes = labels.boxes / (labels.width, labels.height, labels.width, labels.height)
        keys.append(normalized_boxes.round(4).tobytes())
    return keys
