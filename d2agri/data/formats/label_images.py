"""Label images, as Cellpose and ImageGrains use them: one PNG or TIFF per image, with one pixel value per instance."""

import re
from pathlib import Path

import numpy as np

from d2agri.data import warning_messages
from d2agri.data.annotation_loading import MAX_INSTANCES_PER_IMAGE
from d2agri.data.directory_index import DirectoryIndex
from d2agri.data.records import AnnotationRecord, Shape
from d2agri.errors import InputError
from d2agri.io.images import open_image
from d2agri.structures import Mask
from d2agri.structures.mask import label_components

DEFAULT_CLASS_NAME = "object"  # The format has no classes.
LABEL_IMAGE_SUFFIXES = (".png", ".tif", ".tiff")
# A label image has either its image's stem followed by this pattern, or is in a directory with one of these names.
STEM_SUFFIX_PATTERN = re.compile(r"(?:_cp)?[_-](?:masks?|labels?)$", re.IGNORECASE)
LABEL_DIRECTORY_NAMES = ("mask", "masks", "label", "labels")


def read_records(index: DirectoryIndex, labeled_images: set[Path]) -> tuple[list[AnnotationRecord], set[Path]]:
    """Read the label images in `index`.

    Args:
        labeled_images: the images that have labels in another format. Their label images are skipped with a warning.

    Returns:
        The records, and the paths of all label images, which must not be treated as input images.
    """
    records = []
    label_image_paths = set()
    for path in index.find_files(*LABEL_IMAGE_SUFFIXES):
        if path in labeled_images:
            continue
        image_paths = _find_annotated_images(path, index)
        if not image_paths:
            continue
        label_image_paths.add(path)
        if labeled_images.intersection(image_paths):
            index.add_warning(warning_messages.REDUNDANT_LABEL_IMAGE, path)
            continue
        if len(image_paths) > 1:
            raise index.create_ambiguity_error(path, image_paths[0], image_paths[1])

        label_map = _read_label_map(path)
        shapes = [Shape(DEFAULT_CLASS_NAME, masks=[mask]) for mask in _extract_masks(path, label_map, index)]
        height, width = label_map.shape
        record = AnnotationRecord(path, image_paths[0], shapes, (height, width), class_names=[DEFAULT_CLASS_NAME])
        records.append(record)
    return records, label_image_paths


def _find_annotated_images(path: Path, index: DirectoryIndex) -> list[Path]:
    """Return the images that the file at `path` would annotate. There are none if it is not a label image."""
    image_stem = STEM_SUFFIX_PATTERN.sub("", path.stem)
    if image_stem != path.stem:
        sibling_images = index.find_images(image_stem, path.parent)
        if sibling_images:
            return sibling_images
    if not _is_in_label_directory(path):
        return []

    # The image is in the parent of the label directory, or in a sibling of the label directory.
    root = path.parent.parent
    return [
        image_path
        for image_path in index.find_images(image_stem)
        if root in (image_path.parent, image_path.parent.parent) and not _is_in_label_directory(image_path)
    ]


def _is_in_label_directory(path: Path) -> bool:
    return path.parent.name.lower() in LABEL_DIRECTORY_NAMES


def _read_label_map(path: Path) -> np.ndarray:
    """Return the (H, W) instance ids of a label image, with 0 for the background."""
    with open_image(path) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ValueError("a label image must have one page; save one file per image")
        pixels = np.asarray(image)
        has_alpha = "A" in image.getbands()

    if pixels.ndim == 3:
        color_channels = pixels[..., :-1] if has_alpha else pixels
        if (color_channels != color_channels[..., :1]).any():
            raise InputError(f"{path}: is a color image. A label image has one channel, with one value per object.")
        pixels = color_channels[..., 0]
    if pixels.dtype.kind in "if":
        is_valid_id = (pixels >= 0) & (pixels == pixels.round())
        if not is_valid_id.all():
            raise InputError(f"{path}: a label image must have 0 for background and positive integers for objects.")
    return pixels


def _extract_masks(path: Path, label_map: np.ndarray, index: DirectoryIndex) -> list[Mask]:
    """Return one mask per id of (H, W) `label_map`, or one per connected component if it has a single id."""
    from scipy import ndimage  # Slow to import, and no other format needs it.

    instance_ids = np.unique(label_map[label_map > 0])
    instance_count = len(instance_ids)
    # Renumber the instances from 1 to `instance_count`.
    consecutive_labels = np.searchsorted(instance_ids, label_map, side="right")
    if instance_count == 1:
        instance_count, consecutive_labels = label_components(label_map > 0, connectivity=8)
        if instance_count > 1:
            index.add_warning(warning_messages.BINARY_LABEL_IMAGE, path)
    if instance_count > MAX_INSTANCES_PER_IMAGE:
        raise InputError(f"{path}: exceeds the limit of {MAX_INSTANCES_PER_IMAGE:,} objects.")

    masks = []
    for label, (row_slice, column_slice) in enumerate(ndimage.find_objects(consecutive_labels), 1):
        pixels = consecutive_labels[row_slice, column_slice] == label
        masks.append(Mask(pixels, column_slice.start, row_slice.start))
    if any(_is_disconnected(mask) for mask in masks):
        index.add_warning(warning_messages.DISCONNECTED_INSTANCE, path)
    return masks


def _is_disconnected(mask: Mask) -> bool:
    component_count, _ = label_components(mask.pixels, connectivity=8)
    return component_count > 1
