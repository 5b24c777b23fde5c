"""COCO: one JSON file for many images, with polygons, run-length encoded (RLE) masks or boxes.

d2agri adds these keys: `info.scored`; `path` and `split` on images; `outline`, `oriented_box` and `mask_score` on
annotations.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.data.directory_index import DirectoryIndex, infer_split, tokenize_name
from d2agri.data.formats.fields import (
    MIN_POLYGON_VERTICES,
    parse_class_name,
    parse_image_size,
    parse_points,
    parse_score,
)
from d2agri.data.formats.oriented_boxes import apply_cvat_rotation, to_oriented_box
from d2agri.data.records import AnnotationRecord, LabeledImage, Shape
from d2agri.data.rle import decode_rle, encode_rle
from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import compute_bounding_box
from d2agri.structures.oriented_boxes import OrientedBoxMask

COCO_DESCRIPTION = "Written by d2agri"
COORDINATE_DECIMALS = 3


def matches_format(content: Any) -> bool:
    """Return whether the parsed JSON `content` is a COCO file."""
    return isinstance(content, dict) and "images" in content and "annotations" in content


def is_prediction_file(content: dict[str, Any]) -> bool:
    """Return whether d2agri wrote the COCO file `content` from a model's predictions."""
    return content.get("info") == {"description": COCO_DESCRIPTION, "scored": True}


def read_records(path: Path, content: dict[str, Any], index: DirectoryIndex) -> list[AnnotationRecord]:
    """Return one record per image of the COCO file at `path`, whose parsed JSON is `content`.

    Call it within `translate_parse_errors`, since malformed content raises built-in exceptions.
    """
    categories = _index_by_id(content["categories"], "categories")
    images = _index_by_id(content["images"], "images")
    class_name_by_id = {category_id: parse_class_name(entry["name"]) for category_id, entry in categories.items()}
    # Roboflow declares the supercategory of all classes as a category, which no instance has.
    supercategories = {
        entry.get("supercategory") for entry in categories.values() if entry.get("supercategory") != entry["name"]
    }
    class_names = [name for name in class_name_by_id.values() if name not in supercategories]
    file_split = infer_split(tokenize_name(path.stem)) or index.get_split(path)

    record_by_image_id = {}
    for image_id, image in images.items():
        image_path = index.resolve_image_locally(path, image.get("path"), match_label_stem=False)
        if image_path is None:
            image_path = index.resolve_image(path, image["file_name"], match_label_stem=False)
        record_by_image_id[image_id] = AnnotationRecord(
            label_path=path,
            image_source=image_path,
            shapes=[],
            size=parse_image_size(image.get("height"), image.get("width")),
            split=infer_split([image.get("split") or ""]) or file_split,
            class_names=class_names,
        )

    for annotation in content["annotations"]:
        record = _resolve_reference(annotation, "image_id", record_by_image_id)
        class_name = _resolve_reference(annotation, "category_id", class_name_by_id)
        segmentation = annotation.get("segmentation")
        if isinstance(segmentation, dict):
            mask_size = parse_image_size(*segmentation["size"])
            record.size = record.size or mask_size
            if mask_size != record.size:
                raise ValueError(f"a mask has the size {segmentation['size']}, but its image has {record.size}")
        record.shapes.append(read_shape(annotation, class_name))
    return list(record_by_image_id.values())


def _index_by_id(entries: list[dict[str, Any]], section_name: str) -> dict[str, dict[str, Any]]:
    """Key `entries` by id, as a string since tools mix strings and integers. Identical repetitions are allowed."""
    entry_by_id: dict[str, dict[str, Any]] = {}
    for entry in entries:
        first_entry = entry_by_id.setdefault(str(entry["id"]), entry)
        if first_entry != entry:
            raise ValueError(f"two {section_name} have the id {entry['id']}")
    return entry_by_id


def _resolve_reference[Value](annotation: dict[str, Any], key: str, value_by_id: dict[str, Value]) -> Value:
    referenced_id = str(annotation[key])
    if referenced_id not in value_by_id:
        raise ValueError(f"an annotation has the {key} {referenced_id}, which is not declared")
    return value_by_id[referenced_id]


def read_shape(annotation: dict[str, Any], class_name: str) -> Shape:
    """Convert a COCO annotation to a `Shape` of the class `class_name`. `bbox` is used if there is no segmentation."""
    # CVAT marks every brush mask as a crowd. It is the only tool that writes the attribute `occluded`.
    attributes = annotation.get("attributes") or {}
    is_from_cvat = "occluded" in attributes
    is_crowd = annotation.get("iscrowd") in (1, "1") and not is_from_cvat
    shape = Shape(class_name, is_crowd=is_crowd, score=parse_score(annotation.get("score")))
    if "oriented_box" in annotation:
        return to_oriented_box(shape, annotation["oriented_box"])

    segmentation = annotation.get("segmentation") or []
    if isinstance(segmentation, dict):
        shape.polygons, shape.masks = _parse_rle_segmentation(segmentation, annotation.get("outline") or [])
    else:
        shape.polygons = _parse_polygon_segmentation(segmentation)

    if not shape.masks and not shape.polygons:
        # The cumulative sum turns (x, y), (width, height) into the two corners.
        corners = parse_points(annotation["bbox"]).cumsum(axis=0)
        shape.box = compute_bounding_box(corners)
        if "rotation" in attributes:
            return apply_cvat_rotation(shape, attributes["rotation"])
    return shape


def _parse_rle_segmentation(rle: dict[str, Any], outline: list[Any]) -> tuple[list[np.ndarray], list[Mask]]:
    """Return the polygons and the masks of a shape, of which at least one list is empty.

    A prediction's sub-pixel `outline` replaces its RLE if it rasterizes to the same pixels. If it does not, the RLE
    was edited.
    """
    mask = decode_rle(rle)
    if not mask.area:
        return [], []
    polygons = [parse_points(polygon) for polygon in outline]
    if polygons:
        rasterized_mask = Mask.from_polygons(polygons, *rle["size"])
        if mask.area == rasterized_mask.area == mask.compute_intersection_area(rasterized_mask):
            return polygons, []
    return [], [mask]


def _parse_polygon_segmentation(segmentation: list[Any]) -> list[np.ndarray]:
    # Some tools write a single polygon without the outer list.
    if not all(isinstance(polygon, list) for polygon in segmentation):
        segmentation = [segmentation]
    polygons = [parse_points(polygon) for polygon in segmentation]
    return [polygon for polygon in polygons if len(polygon) >= MIN_POLYGON_VERTICES]


def to_coco_annotations(
    instances: Detections, image_id: int, include_scores: bool = False, is_crowd: bool = False, use_rle: bool = False
) -> list[dict[str, Any]]:
    """Convert the instances of one image to COCO annotations.

    Args:
        include_scores: whether to write `score`, and `mask_score` where it differs.
        is_crowd: whether the instances are crowd regions, whose masks are always written as RLE.
        use_rle: whether to write all masks as RLE, with their polygons in `outline`. By default, only masks without
            polygons are.

    Returns:
        The annotations without `id`. `category_id` is the class index plus 1.
    """
    annotations = []
    for index, (box, mask) in enumerate(zip(instances.boxes.tolist(), instances.masks, strict=True)):
        x1, y1, x2, y2 = box
        box_width = x2 - x1
        box_height = y2 - y1
        annotation: dict[str, Any] = {
            "image_id": image_id,
            "category_id": int(instances.classes[index]) + 1,
            "bbox": [round(value, COORDINATE_DECIMALS) for value in (x1, y1, box_width, box_height)],
            "area": mask.area if mask else box_width * box_height,
            "iscrowd": int(is_crowd),
        }

        polygons = []
        if mask and not is_crowd:
            polygons = [polygon.round(COORDINATE_DECIMALS).ravel().tolist() for polygon in mask.polygons]
        if mask and (use_rle or not polygons):
            annotation["segmentation"] = encode_rle(mask, instances.height, instances.width)
            if polygons:
                annotation["outline"] = polygons
        else:
            annotation["segmentation"] = polygons
        if isinstance(mask, OrientedBoxMask):
            annotation["oriented_box"] = mask.corners.round(COORDINATE_DECIMALS).ravel().tolist()

        if include_scores:
            annotation["score"] = float(instances.scores[index])
            if instances.mask_scores[index] != instances.scores[index]:
                annotation["mask_score"] = float(instances.mask_scores[index])
        annotations.append(annotation)
    return annotations


def to_coco_image(
    name: str, image_id: int, height: int, width: int, image_source: object, base_directory: Path | None
) -> dict[str, Any]:
    """Build an entry of a COCO file's `images`.

    Args:
        name: written as `file_name`.
        image_source: if it is a `Path` and `base_directory` is given, it is written as the relative `path`.
        base_directory: the directory of the COCO file.
    """
    image = {"id": image_id, "file_name": name, "height": height, "width": width}
    if base_directory and isinstance(image_source, Path):
        image["path"] = Path(os.path.relpath(image_source, base_directory)).as_posix()
    return image


def build_coco_dataset(
    images: list[dict[str, Any]], annotations: list[dict[str, Any]], class_names: Sequence[str], scored: bool
) -> dict[str, Any]:
    """Assemble the content of a COCO file, numbering categories and annotations from 1.

    Args:
        images: from `to_coco_image`.
        annotations: from `to_coco_annotations`.
        scored: whether the annotations are predictions. See `is_prediction_file`.
    """
    return {
        "info": {"description": COCO_DESCRIPTION, "scored": scored},
        "images": images,
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(class_names, 1)],
        "annotations": [{"id": annotation_id, **entry} for annotation_id, entry in enumerate(annotations, 1)],
    }


def to_coco(
    samples: Iterable[LabeledImage],
    class_names: Sequence[str],
    base_directory: Path | None = None,
    include_scores: bool = False,
) -> dict[str, Any]:
    """Convert `samples` to the content of a COCO file, numbering the images from 1.

    Args:
        base_directory: the directory of the COCO file. If given, each image gets its relative `path`.
        include_scores: whether to write scores, and to mark the file as predictions.
    """
    images = []
    annotations = []
    for image_id, sample in enumerate(samples, 1):
        labels = sample.labels
        image = to_coco_image(sample.name, image_id, labels.height, labels.width, sample.image_source, base_directory)
        if sample.split:
            image["split"] = sample.split
        images.append(image)
        annotations += to_coco_annotations(labels, image_id, include_scores)
        annotations += to_coco_annotations(sample.crowds, image_id, is_crowd=True)
    return build_coco_dataset(images, annotations, class_names, scored=include_scores)
