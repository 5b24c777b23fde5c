"""The intermediate form that all label readers produce, and the dataset that is built from it."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from d2agri.errors import InputError
from d2agri.io.images import ImageSource
from d2agri.structures import Detections, Mask

MAX_DISPLAYED_LOCATIONS = 3


@dataclass
class Shape:
    """One annotated instance, in the coordinates of its label file.

    Attributes:
        class_name: the name of its class.
        box: x1, y1, x2, y2. Used only if there are no polygons and no masks.
        polygons: (K, 2) arrays of x, y. The instance is the union of `polygons` and `masks`.
        masks: pixel masks.
        is_crowd: whether it is a region of many instances that are not labeled individually.
        score: the confidence, if the file holds predictions.
    """

    class_name: str
    box: Sequence[float] | None = None
    polygons: list[np.ndarray] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    is_crowd: bool = False
    score: float = 1.0


@dataclass
class AnnotationRecord:
    """The annotations of one image, as its label file gives them.

    Attributes:
        label_path: the label file.
        image_source: the annotated image.
        shapes: the instances.
        size: the (height, width) of the image at the time of annotation, if the file declares it.
        is_normalized: whether coordinates are fractions of the image size, in [0, 1], instead of pixels.
        split: "train", "val" or "test", if known.
        class_names: the classes that the file declares, in order.
        ignore_exif: whether normalized coordinates refer to the stored pixels, before the EXIF orientation is applied.
    """

    label_path: Path
    image_source: ImageSource
    shapes: list[Shape]
    size: tuple[int, int] | None = None
    is_normalized: bool = False
    split: str | None = None
    class_names: Sequence[str] = ()
    ignore_exif: bool = False


class DatasetWarnings:
    """Non-fatal problems of a dataset, grouped by message.

    Attributes:
        locations_by_message: for each message, one file or class name per occurrence.
    """

    def __init__(self) -> None:
        self.locations_by_message: dict[str, list[str]] = defaultdict(list)

    def add(self, message: str, location: object, count: int = 1) -> None:
        """Record `count` occurrences of `message` at `location`, which is a file or class name."""
        if count:
            self.locations_by_message[message].extend([str(location)] * count)

    def format_lines(self) -> list[str]:
        """Return one line per message, with its number of occurrences and its first locations."""
        lines = []
        for message, locations in self.locations_by_message.items():
            distinct_locations = list(dict.fromkeys(locations))
            line = f"{message} ({len(locations)}): {', '.join(distinct_locations[:MAX_DISPLAYED_LOCATIONS])}"
            omitted_count = len(distinct_locations) - MAX_DISPLAYED_LOCATIONS
            if omitted_count > 0:
                line += f" and {omitted_count} more"
            lines.append(line)
        return lines


@dataclass(frozen=True)
class LabeledImage:
    """An image with its ground truth, in pixels of the upright image.

    Attributes:
        name: the image's path relative to the dataset's root.
        image_source: the image.
        labels: the instances.
        crowds: regions of many unlabeled instances, which training and evaluation ignore.
        split: "train", "val" or "test", if assigned.
    """

    name: str
    image_source: ImageSource
    labels: Detections
    crowds: Detections
    split: str | None = None

    def map_annotations(self, transform: Callable[[Detections], Detections]) -> LabeledImage:
        """Return a copy with `transform` applied to both `labels` and `crowds`."""
        return replace(self, labels=transform(self.labels), crowds=transform(self.crowds))

    def with_masks(self) -> LabeledImage:
        """Return a copy in which each box without a mask has its inscribed ellipse as one, as mask AP requires."""

        def fill_missing_masks(instances: Detections) -> Detections:
            return replace(instances, masks=list(instances.get_masks_or_ellipses()))

        return self.map_annotations(fill_missing_masks)


@dataclass(frozen=True)
class Dataset:
    """Labeled images with a common list of classes.

    Attributes:
        samples: the labeled images.
        class_names: the classes, in the order of their indices.
        warnings: non-fatal problems. Datasets that are derived from this one share the object.
        files: the label files and image files that were read.
        unlabeled: the images that have no label file.
        unreadable: the labeled images that were skipped because they cannot be decoded, by name.
    """

    samples: list[LabeledImage]
    class_names: tuple[str, ...]
    warnings: DatasetWarnings = field(default_factory=DatasetWarnings)
    files: Sequence[Path] = ()
    unlabeled: Sequence[Path] = ()
    unreadable: dict[str, ImageSource] = field(default_factory=dict)

    def select_splits(self, *splits: str | None) -> Dataset:
        """Return the subset whose split is in `splits`. None selects the samples without a split."""
        return replace(self, samples=[sample for sample in self.samples if sample.split in splits])

    def with_classes(self, class_names: Sequence[str]) -> Dataset:
        """Return a copy whose class indices refer to `class_names`, the classes of a model or a training set.

        Raises:
            InputError: an instance has a class that is not in `class_names`.
        """
        samples = []
        for sample in self.samples:
            unknown_names = set(sample.labels.names + sample.crowds.names) - set(class_names)
            if unknown_names:
                raise InputError(
                    f"{sample.name} has the class {min(unknown_names)!r}, which is not among those trained: "
                    f"{', '.join(class_names)}. Use --rename or --drop."
                )
            samples.append(sample.map_annotations(lambda instances: instances.with_classes(class_names)))
        return replace(self, samples=samples, class_names=tuple(class_names))

    def merge_classes(self, class_name: str) -> Dataset:
        """Return a copy in which every instance has the class `class_name`."""

        def assign_single_class(instances: Detections) -> Detections:
            return replace(instances, classes=np.zeros_like(instances.classes), class_names=(class_name,))

        samples = [sample.map_annotations(assign_single_class) for sample in self.samples]
        return replace(self, samples=samples, class_names=(class_name,))

    def compute_fingerprint(self) -> str:
        """Return a hexadecimal SHA-256 digest of the classes and boxes of all instances. Checkpoints store it."""
        digest = hashlib.sha256()
        for sample in self.samples:
            boxes = sample.labels.boxes.round(2).tolist()
            digest.update(ascii((sample.labels.names, boxes)).encode())
        return digest.hexdigest()

    def compute_content_fingerprint(self) -> str:
        """Return a hexadecimal SHA-256 digest of what `compute_fingerprint` omits: images, masks, crowds and splits."""
        digest = hashlib.sha256()
        for sample in self.samples:
            digest.update(sample.image_source.read_bytes())
            digest.update(ascii((sample.split, sample.crowds.boxes.round(2).tolist())).encode())
            for mask in sample.labels.masks:
                digest.update(ascii(mask and mask.box).encode())
                digest.update(np.packbits(mask.pixels).tobytes() if mask else b"")
        return digest.hexdigest()
