"""Labelme and X-AnyLabeling: one JSON file per image."""

import base64
import io
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from d2agri.data import warning_messages
from d2agri.data.directory_index import DirectoryIndex
from d2agri.data.formats.fields import MIN_POLYGON_VERTICES, parse_class_name, parse_image_size, parse_points
from d2agri.data.formats.oriented_boxes import OrientedBoxShape, to_oriented_box
from d2agri.data.formats.polygons import mask_to_polygons
from d2agri.data.records import AnnotationRecord, LabeledImage, Shape
from d2agri.io.images import EmbeddedImage, ImageSource, open_image
from d2agri.structures import Mask
from d2agri.structures.boxes import compute_bounding_box
from d2agri.structures.oriented_boxes import OrientedBoxMask
from d2agri.structures.polygons import box_to_corners, box_to_ellipse

LABELME_VERSION = "5.5.0"
COORDINATE_DECIMALS = 2
ORIENTED_BOX_SHAPE_TYPES = {"oriented_rectangle", "rotation"}
POLYGON_SHAPE_TYPES = {"polygon", "quadrilateral", *ORIENTED_BOX_SHAPE_TYPES}
OPEN_SHAPE_TYPES = {"point", "points", "line", "linestrip"}


def matches_format(content: Any) -> bool:
    """Return whether the parsed JSON `content` is a Labelme file."""
    return isinstance(content, dict) and "shapes" in content


def read_record(path: Path, content: dict[str, Any], index: DirectoryIndex) -> AnnotationRecord:
    """Read the Labelme file at `path`, whose parsed JSON is `content`.

    Shapes with the same class and `group_id` form one instance. Call it within `translate_parse_errors`, since
    malformed content raises built-in exceptions.
    """
    parts_by_instance: dict[Hashable, list[Shape]] = defaultdict(list)
    for entry_index, entry in enumerate(content["shapes"]):
        shape_type = entry.get("shape_type") or "polygon"
        points = parse_points(entry["points"])
        min_point_count = MIN_POLYGON_VERTICES if shape_type in POLYGON_SHAPE_TYPES else 2
        if shape_type in OPEN_SHAPE_TYPES or len(points) < min_point_count:
            index.add_warning(warning_messages.OPEN_SHAPE, path)
            continue
        shape = _parse_shape(path, entry, shape_type, points)
        group_id = entry.get("group_id")
        instance_key = entry_index if group_id is None else (shape.class_name, str(group_id))
        parts_by_instance[instance_key].append(shape)

    image_source = _resolve_image_source(path, content, index)
    size = parse_image_size(content.get("imageHeight"), content.get("imageWidth"))
    shapes = [_merge_shapes(parts) for parts in parts_by_instance.values()]
    return AnnotationRecord(path, image_source, shapes, size)


def _parse_shape(path: Path, entry: dict[str, Any], shape_type: str, points: np.ndarray) -> Shape:
    class_name = parse_class_name(entry["label"])
    if shape_type in ORIENTED_BOX_SHAPE_TYPES:
        return to_oriented_box(Shape(class_name), points)
    if shape_type in POLYGON_SHAPE_TYPES:
        return Shape(class_name, polygons=[points])
    if shape_type == "rectangle":
        return Shape(class_name, box=compute_bounding_box(points))
    if shape_type == "circle":
        center, perimeter_point = points[:2]
        radius = np.hypot(*(perimeter_point - center))
        box = np.concatenate([center - radius, center + radius])
        return Shape(class_name, polygons=[box_to_ellipse(box)])
    if shape_type == "mask":
        left, top = points.min(axis=0)
        with open_image(EmbeddedImage(path, base64.b64decode(entry["mask"]))) as image:
            pixels = np.asarray(image.convert("L")) > 0
        return Shape(class_name, masks=[Mask(pixels, left, top)])
    raise ValueError(f"unsupported shape_type {shape_type!r}")


def _merge_shapes(parts: list[Shape]) -> Shape:
    """Merge a group into one instance. A rectangle that is grouped with polygons or masks is their bounding box."""
    if len(parts) == 1:
        return parts[0]
    merged_shape = Shape(parts[0].class_name)
    has_outline = any(part.box is None and not isinstance(part, OrientedBoxShape) for part in parts)
    corners = []
    for part in parts:
        if isinstance(part, OrientedBoxShape) and has_outline:
            continue
        merged_shape.polygons += part.polygons
        merged_shape.masks += part.masks
        if part.box is not None:
            corners.append(box_to_corners(part.box))
    if corners:
        merged_shape.box = compute_bounding_box(np.concatenate(corners))
    return merged_shape


def _resolve_image_source(path: Path, content: dict[str, Any], index: DirectoryIndex) -> ImageSource:
    declared_path = content.get("imagePath")
    image_data = content.get("imageData")
    if not image_data:
        return index.resolve_image(path, declared_path)
    # A file of the same name in another directory may be a different image, so the embedded one takes precedence.
    return index.resolve_image_locally(path, declared_path) or EmbeddedImage(path, base64.b64decode(image_data))


def to_labelme(sample: LabeledImage, image_name: str) -> dict[str, Any]:
    """Convert `sample` to the content of a Labelme file.

    Masks are written as polygons, which Labelme can edit. A mask with holes is written as a bitmap.

    Args:
        image_name: the image's path relative to the Labelme file.
    """
    labels = sample.labels
    entries = []
    for index, (class_name, box, mask) in enumerate(zip(labels.names, labels.boxes, labels.masks, strict=True)):
        geometries = _encode_geometries(box, mask)
        group_id = index if len(geometries) > 1 else None
        for geometry in geometries:
            entries.append({"label": class_name, "group_id": group_id, "flags": {}, **geometry})
    return {
        "version": LABELME_VERSION,
        "flags": {},
        "shapes": entries,
        "imagePath": image_name,
        "imageData": None,
        "imageHeight": labels.height,
        "imageWidth": labels.width,
    }


def _encode_geometries(box: np.ndarray, mask: Mask | None) -> list[dict[str, Any]]:
    """Return the geometry fields of each Labelme shape of one instance."""
    if mask is None or not (mask.area or mask.polygons):
        return [{"shape_type": "rectangle", "points": box.reshape(2, 2).round(COORDINATE_DECIMALS).tolist()}]
    if isinstance(mask, OrientedBoxMask):
        return [{"shape_type": "oriented_rectangle", "points": mask.corners.round(COORDINATE_DECIMALS).tolist()}]
    polygons, has_holes = mask_to_polygons(mask)
    if has_holes:
        return [_encode_bitmap(mask)]
    return [{"shape_type": "polygon", "points": polygon.round(COORDINATE_DECIMALS).tolist()} for polygon in polygons]


def _encode_bitmap(mask: Mask) -> dict[str, Any]:
    png_buffer = io.BytesIO()
    Image.fromarray(mask.pixels.view(np.uint8)).save(png_buffer, "PNG")
    x1, y1, x2, y2 = mask.box
    return {
        "shape_type": "mask",
        "points": [[x1, y1], [x2 - 1, y2 - 1]],  # Labelme's second corner is inclusive.
        "mask": base64.b64encode(png_buffer.getvalue()).decode(),
    }
