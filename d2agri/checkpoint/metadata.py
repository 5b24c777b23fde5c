"""The values that training determines besides the weights.

They are stored beside a model's config under the key "learned". The names of the dataclass fields are part of that
format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_areas

# Relative sizes are fitted only from at least this many comparisons between objects of one image.
MIN_COMPARISON_COUNT = 30
# A class has a fixed size if the standard deviation of its log size is at most this.
MAX_LOG_SIZE_STD = 0.1
# Converts the median absolute deviation of a normal distribution to its standard deviation.
MAD_TO_STD = 1.48


def compute_log_sizes(detections: Detections) -> np.ndarray:
    """Return (N,) the logarithm of the square root of each box's area in pixels."""
    return np.log(compute_box_areas(detections.boxes).clip(min=1)) / 2


@dataclass(frozen=True)
class RelativeSizes:
    """A linear model: an object's log size is its image's log scale, plus its class's offset, plus noise.

    Attributes:
        offsets: one for each class.
        spread: the standard deviation of the noise.
    """

    offsets: tuple[float, ...]
    spread: float

    @classmethod
    def learn(cls, image_labels: Sequence[Detections]) -> RelativeSizes | None:
        """Fit the model by least squares.

        Args:
            image_labels: the ground truth of each image.

        Returns:
            None unless the classes have fixed sizes, and occur together in enough images to compare all of them.
        """
        untruncated_labels = [labels[~labels.is_truncated()] for labels in image_labels]
        usable_labels = [labels for labels in untruncated_labels if len(labels) > 1]
        if sum(len(labels) - 1 for labels in usable_labels) < MIN_COMPARISON_COUNT:
            return None

        # Centering each image's values eliminates its unknown scale.
        centered_classes = []
        centered_log_sizes = []
        for labels in usable_labels:
            one_hot_classes = np.eye(len(labels.class_names))[labels.classes]
            log_sizes = compute_log_sizes(labels)
            centered_classes.append(one_hot_classes - one_hot_classes.mean(axis=0))
            centered_log_sizes.append(log_sizes - log_sizes.mean())
        design_matrix = np.concatenate(centered_classes)  # (objects, classes)
        targets = np.concatenate(centered_log_sizes)  # (objects,)
        offsets, _, rank, _ = np.linalg.lstsq(design_matrix, targets)

        median_residual = float(np.median(np.abs(targets - design_matrix @ offsets)))
        # Centering removes one degree of freedom from each image.
        bias_correction = (1 - len(usable_labels) / len(targets)) ** -0.5
        std = MAD_TO_STD * median_residual * bias_correction
        is_underdetermined = rank < max(len(offsets) - 1, 1)
        if is_underdetermined or std > min(MAX_LOG_SIZE_STD, np.ptp(offsets) / 4):
            return None
        return cls(tuple(offsets.round(4).tolist()), round(std, 4))


@dataclass(frozen=True)
class TrainingSizes:
    """The object sizes that a model was trained on, in the pixels of the network's input.

    Attributes:
        scale: the factor by which the training images were resized.
        median_object: the median of the square root of a box's area.
        small_object: the tenth percentile of the same quantity.
        largest_object: the longer side of the largest box.
    """

    scale: float = 1.0
    median_object: float = 40.0
    small_object: float = 20.0
    largest_object: float = 100.0


@dataclass(frozen=True)
class ModelMetadata:
    """The stored record of a training run. `PostprocessConfig.from_metadata` maps it to the steps of inference.

    Attributes:
        min_score: the score threshold that validation selected.
        sizes: the object sizes in the training data.
        relative_sizes: the sizes of the classes, if rescoring by them improved the validation AP.
        any_magnification: the model is general-purpose, so nothing is known about the field of view of its images.
        from_boxes: most labels had no mask, so the predicted masks are only the ellipses inscribed in the boxes.
        pools_classes: `min_score` was selected for the sum of an object's scores over the classes.
    """

    min_score: float = 0.5
    sizes: TrainingSizes = TrainingSizes()
    relative_sizes: RelativeSizes | None = None
    any_magnification: bool = False
    from_boxes: bool = False
    pools_classes: bool = False

    @classmethod
    def from_dict(cls, stored_metadata: dict[str, Any]) -> ModelMetadata:
        """Invert `dataclasses.asdict`. `migrations.read_metadata` upgrades earlier formats first."""
        fields = dict(stored_metadata)
        fields["sizes"] = TrainingSizes(**fields["sizes"])
        relative_sizes = fields["relative_sizes"]
        if relative_sizes:
            fields["relative_sizes"] = RelativeSizes(tuple(relative_sizes["offsets"]), relative_sizes["spread"])
        return cls(**fields)
