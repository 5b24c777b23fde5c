"""Reading of a dataset from a directory of images and label files, in any mix of the supported formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from d2agri.data import warning_messages
from d2agri.data.annotation_loading import record_to_sample
from d2agri.data.directory_index import DirectoryIndex
from d2agri.data.formats import coco, label_images, labelme, voc, yolo
from d2agri.data.formats.fields import translate_parse_errors
from d2agri.data.records import AnnotationRecord, Dataset, DatasetWarnings, LabeledImage
from d2agri.errors import InputError, NoLabelsError, UnreadableImageError
from d2agri.io.file_listing import get_relative_names
from d2agri.io.images import ImageSource, open_image
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_sparse_iou
from d2agri.utils.filesystem import read_json, to_absolute_path

# Two label files describe the same instance if its boxes have an IoU above this.
AGREEMENT_IOU_THRESHOLD = 0.8


@dataclass(frozen=True)
class LabelOptions:
    """Options for reading labels.

    Attributes:
        renames: maps a class name to its new name, or to None to drop its instances.
        yolo_ignore_exif: whether YOLO coordinates refer to the stored pixels, before the EXIF orientation is applied.
    """

    renames: Mapping[str, str | None] = field(default_factory=dict)
    yolo_ignore_exif: bool = False


DEFAULT_LABEL_OPTIONS = LabelOptions()


class _ParsedLabels(NamedTuple):
    records: list[AnnotationRecord]
    directory_index: DirectoryIndex
    unlabeled_images: list[Path]


def read_dataset(
    path: str | Path, options: LabelOptions = DEFAULT_LABEL_OPTIONS, skip_unreadable: bool = False
) -> Dataset:
    """Read every labeled image below `path`.

    Args:
        path: a directory, or one Labelme or COCO JSON file.
        options: class renames and format options.
        skip_unreadable: whether an image that cannot be decoded is listed in `Dataset.unreadable` instead of raising.

    Raises:
        NoLabelsError: `path` contains no labels.
        InputError: a label file is malformed, or is inconsistent with its image or with another label file.
    """
    records, index, unlabeled_images = _parse_labels(Path(path))
    if not records:
        raise NoLabelsError(
            f"{path}: no labels found. The supported formats are Labelme, COCO, Pascal VOC, YOLO and label images."
        )

    original_names = _collect_class_names(records)
    for name in sorted(set(options.renames) - set(original_names)):
        index.warnings.add(warning_messages.UNKNOWN_RENAMED_CLASS, name)
    new_names = [options.renames.get(name, name) for name in original_names]
    class_names = tuple(dict.fromkeys(name for name in new_names if name))

    records = [_apply_options(record, options, index) for record in records]
    samples, unreadable_images = _load_samples(records, class_names, index, skip_unreadable)

    files = []
    for record in records:
        files.append(record.label_path)
        if isinstance(record.image_source, Path):
            files.append(record.image_source)
    return Dataset(_make_names_unique(samples), class_names, index.warnings, files, unlabeled_images, unreadable_images)


def _parse_labels(path: Path) -> _ParsedLabels:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory.")
    if path.is_file():
        return _parse_label_file(path)
    return _parse_label_directory(path)


def _parse_label_file(path: Path) -> _ParsedLabels:
    if path.suffix.lower() != ".json":
        raise InputError(f"{path}: expected a directory of images and labels, or one JSON label file.")
    path = to_absolute_path(path)
    root = path.parent
    # In COCO's standard layout, the image directories are siblings of `annotations`.
    if root.name == "annotations":
        root = root.parent
    index = DirectoryIndex(root)
    records = _read_json_records(path, index, accept_predictions=True)
    return _ParsedLabels(records, index, unlabeled_images=[])


def _parse_label_directory(directory: Path) -> _ParsedLabels:
    index = DirectoryIndex(directory)
    records = []
    for json_path in index.find_files(".json"):
        records += _read_json_records(json_path, index, accept_predictions=False)
    records += voc.read_records(index)
    records += yolo.read_records(index)
    # Label images have the lowest precedence.
    label_image_records, label_image_paths = label_images.read_records(index, _get_image_paths(records))
    records += label_image_records

    if not records and (index.root / "predictions.json").is_file():
        return _parse_label_file(directory / "predictions.json")

    used_paths = _get_image_paths(records) | label_image_paths
    unlabeled_images = [path for path in index.image_paths if path not in used_paths]
    for path in unlabeled_images:
        index.add_warning(warning_messages.UNLABELED_IMAGE, path)
    return _ParsedLabels(records, index, unlabeled_images)


def _get_image_paths(records: list[AnnotationRecord]) -> set[Path]:
    return {record.image_source for record in records if isinstance(record.image_source, Path)}


def _read_json_records(path: Path, index: DirectoryIndex, accept_predictions: bool) -> list[AnnotationRecord]:
    content = read_json(path)
    with translate_parse_errors(path):
        if labelme.matches_format(content):
            return [labelme.read_record(path, content, index)]
        if not coco.matches_format(content):
            index.add_warning(warning_messages.UNKNOWN_LABEL_FORMAT, path)
            return []
        if coco.is_prediction_file(content) and not accept_predictions:
            index.add_warning(warning_messages.PREDICTIONS_IGNORED, path)
            return []
        return coco.read_records(path, content, index)


def _collect_class_names(records: list[AnnotationRecord]) -> list[str]:
    """Return the declared classes in order of declaration, followed by the undeclared ones in sorted order."""
    names: list[str] = []
    for declared_names in dict.fromkeys(tuple(record.class_names) for record in records):
        names += declared_names
    names += sorted({shape.class_name for record in records for shape in record.shapes})
    return list(dict.fromkeys(names))


def _apply_options(record: AnnotationRecord, options: LabelOptions, index: DirectoryIndex) -> AnnotationRecord:
    """Return `record` with `options` applied and, unless it declares a split, with the split of its directory."""
    shapes = []
    for shape in record.shapes:
        class_name = options.renames.get(shape.class_name, shape.class_name)
        if class_name:
            shapes.append(replace(shape, class_name=class_name))
    image_file = _get_containing_file(record.image_source)
    split = record.split or index.get_split(image_file) or index.get_split(record.label_path)
    return replace(record, shapes=shapes, split=split, ignore_exif=options.yolo_ignore_exif)


def _get_containing_file(source: ImageSource) -> Path:
    return source if isinstance(source, Path) else source.label_path


def _load_samples(
    records: list[AnnotationRecord], class_names: tuple[str, ...], index: DirectoryIndex, skip_unreadable: bool
) -> tuple[list[LabeledImage], dict[str, ImageSource]]:
    """Convert `records` to one sample per image.

    Returns:
        The samples, and the skipped images by name.
    """
    sample_by_source: dict[ImageSource, LabeledImage] = {}
    label_path_by_source: dict[ImageSource, Path] = {}
    unreadable_images = {}
    for record in records:
        source = record.image_source
        try:
            sample = record_to_sample(record, _get_sample_name(record, index), class_names, index.warnings)
        except UnreadableImageError:
            if not skip_unreadable:
                raise
            unreadable_images[index.get_relative_name(_get_containing_file(source))] = source
            continue

        earlier_sample = sample_by_source.get(source)
        if earlier_sample is None:
            sample_by_source[source] = sample
            label_path_by_source[source] = record.label_path
        elif _do_labels_agree(earlier_sample.labels, sample.labels):
            sample_by_source[source] = _merge_samples(earlier_sample, sample, index.warnings)
        else:
            raise InputError(
                f"{record.label_path} and {label_path_by_source[source]} have conflicting labels for {sample.name}. "
                "Move one of the files out of the dataset."
            )
    return list(sample_by_source.values()), unreadable_images


def _get_sample_name(record: AnnotationRecord, index: DirectoryIndex) -> str:
    """Return the image's relative path. An embedded image is named after its label file."""
    if isinstance(record.image_source, Path):
        return index.get_relative_name(record.image_source)
    with open_image(record.image_source) as image:
        suffix = ".png" if image.format == "PNG" else ".jpg"
    return index.get_relative_name(record.label_path.with_suffix(suffix))


def _do_labels_agree(labels1: Detections, labels2: Detections) -> bool:
    """Return whether both have equally many instances, each with a counterpart of the same class in the other."""
    if len(labels1) != len(labels2):
        return False
    indices1, indices2, ious = compute_sparse_iou(labels1.boxes, labels2.boxes)
    is_match = (ious > AGREEMENT_IOU_THRESHOLD) & (labels1.classes[indices1] == labels2.classes[indices2])
    return len(set(indices1[is_match])) == len(labels1) and len(set(indices2[is_match])) == len(labels2)


def _merge_samples(earlier: LabeledImage, later: LabeledImage, warnings: DatasetWarnings) -> LabeledImage:
    """Merge two agreeing annotations of one image. `earlier` takes precedence, unless only `later` has masks."""
    if earlier.split and later.split and earlier.split != later.split:
        warnings.add(warning_messages.CONFLICTING_SPLITS.format(split=earlier.split), later.name)
    only_later_has_masks = any(later.labels.masks) and not any(earlier.labels.masks)
    preferred_sample = later if only_later_has_masks else earlier
    return replace(preferred_sample, split=earlier.split or later.split)


def _make_names_unique(samples: list[LabeledImage]) -> list[LabeledImage]:
    """If names collide, name all samples by their paths from a common directory.

    Collisions occur because an image outside the dataset's root is named by its file name only.
    """
    if len({sample.name for sample in samples}) == len(samples):
        return samples
    names = get_relative_names([_get_containing_file(sample.image_source) for sample in samples])
    return [replace(sample, name=name) for sample, name in zip(samples, names, strict=True)]
