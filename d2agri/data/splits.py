"""Assignment of images to the training, validation and test splits."""

from dataclasses import replace

import numpy as np

from d2agri.data.records import Dataset, LabeledImage
from d2agri.data.validation import group_duplicate_images
from d2agri.errors import InputError

VALIDATION_FRACTION = 0.2


def assign_splits(dataset: Dataset, validation_dataset: Dataset | None) -> Dataset:
    """Return a dataset in which every sample has a split.

    Args:
        dataset: samples without a split become training samples. If there is no validation data at all, a part of the
            training samples is held out.
        validation_dataset: if given, its `val` split, or else all of it, replaces the `val` split of `dataset`.
    """
    if validation_dataset is None and not dataset.select_splits("val").samples:
        return hold_out_validation_split(dataset)

    samples = [replace(sample, split=sample.split or "train") for sample in dataset.samples]
    if validation_dataset is not None:
        validation_split = validation_dataset.select_splits("val")
        if not validation_split.samples:
            validation_split = validation_dataset
        validation_samples = validation_split.with_classes(dataset.class_names).samples
        samples = [sample for sample in samples if sample.split != "val"]
        samples += [replace(sample, split="val") for sample in validation_samples]
    return replace(dataset, samples=samples)


def hold_out_validation_split(dataset: Dataset) -> Dataset:
    """Deterministically assign `VALIDATION_FRACTION` of the training and unassigned samples to `val`.

    Duplicates of an image stay in one split, and each class keeps at least one training image. If no image can be held
    out under these constraints, the training images are also used for validation, with a warning.

    Raises:
        InputError: all samples are in the test split.
    """
    candidates = dataset.select_splits(None, "train").samples
    if not candidates:
        raise InputError("There are no training images: all images belong to the test split.")

    validation_indices = _select_validation_indices(candidates, len(dataset.class_names))
    samples = [
        replace(sample, split="val" if index in validation_indices else "train")
        for index, sample in enumerate(candidates)
    ]
    if not validation_indices:
        dataset.warnings.add(
            "Too few images for a validation split, so the metrics are those of the training images", candidates[0].name
        )
        samples += [replace(sample, split="val") for sample in candidates]
    return replace(dataset, samples=samples + dataset.select_splits("test").samples)


def _select_validation_indices(samples: list[LabeledImage], class_count: int) -> set[int]:
    groups = group_duplicate_images(samples)
    classes_by_group = []
    training_group_counts = np.zeros(class_count, int)  # For each class, the training groups that contain it.
    for group in groups:
        classes = np.unique(np.concatenate([samples[index].labels.classes for index in group]))
        classes_by_group.append(classes)
        training_group_counts[classes] += 1

    target_count = max(round(VALIDATION_FRACTION * len(samples)), 1)
    validation_indices: set[int] = set()
    for group_index in np.random.default_rng(0).permutation(len(groups)):
        if len(validation_indices) >= target_count:
            break
        classes = classes_by_group[group_index]
        # The first group must have an instance, or the validation split might have no ground truth.
        if not validation_indices and len(classes) == 0:
            continue
        if (training_group_counts[classes] > 1).all():
            training_group_counts[classes] -= 1
            validation_indices.update(groups[group_index])
    return validation_indices


def select_evaluation_split(dataset: Dataset, split: str | None) -> tuple[Dataset, str]:
    """Select the samples to evaluate on.

    Args:
        split: a split's name, or "all". Defaults to "val" if the dataset has it, else "test", else "all".

    Returns:
        The selected samples, and the name of their split.

    Raises:
        InputError: the dataset has no such split.
    """
    available_splits = {sample.split for sample in dataset.samples if sample.split}
    if not split:
        split = next((name for name in ("val", "test") if name in available_splits), "all")
    if split == "all":
        return dataset, split
    if split not in available_splits:
        choices = ", ".join(["all", *sorted(available_splits)])
        raise InputError(f"The dataset has no {split} split. --split must be one of {choices}.")
    return dataset.select_splits(split), split
