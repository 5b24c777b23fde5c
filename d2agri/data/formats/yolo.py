"""YOLO: one text file per image, with boxes or polygons in normalized coordinates, and a list of class names.

Each line is `class_id center_x center_y width height` or `class_id x1 y1 x2 y2 ...`, optionally followed by a score.
An oriented box is written as a polygon of its four corners.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.data import warning_messages
from d2agri.data.directory_index import DirectoryIndex, infer_split, parse_declared_path
from d2agri.data.formats.fields import parse_class_name, parse_points, translate_parse_errors
from d2agri.data.formats.polygons import mask_to_polygons
from d2agri.data.records import AnnotationRecord, Shape
from d2agri.errors import InputError
from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import compute_bounding_box
from d2agri.structures.oriented_boxes import OrientedBoxMask
from d2agri.structures.polygons import box_to_corners
from d2agri.utils.filesystem import read_text
from d2agri.utils.yaml_loading import read_untyped_yaml

CLASS_LIST_FILENAMES = {"classes.txt", "labels.txt", "_darknet.labels"}
# Matches a class id and four numbers at the start of a file. It also accepts invalid separators, so that such a file
# gets an error instead of being ignored.
LABEL_LINE_PATTERN = re.compile(rb"\W*\d[\d.]*([ \t,;]+[-+.\d][-+.\deE]*){4}")
FORMAT_DETECTION_BYTES = 200

type ClassNameById = dict[int, str]


def read_records(index: DirectoryIndex) -> list[AnnotationRecord]:
    """Return one record per YOLO label file in `index`.

    Raises:
        InputError: a file is malformed, the class names are ambiguous, or an image cannot be resolved.
    """
    label_paths = [path for path in index.find_files(".txt") if _is_label_file(path, index)]
    if not label_paths:
        return []
    class_names_by_directory = _read_class_lists(index)
    split_by_stem = _read_split_lists(index)

    records = []
    for path in label_paths:
        class_name_by_id = _select_class_list(path, class_names_by_directory)
        if not class_name_by_id:
            index.add_warning(warning_messages.MISSING_YOLO_CLASS_NAMES, path)
        shapes = _read_shapes(path, class_name_by_id)
        image_path = index.resolve_image(path, declared_path=None)
        record = AnnotationRecord(
            label_path=path,
            image_source=image_path,
            shapes=shapes,
            is_normalized=True,
            split=index.get_split(image_path) or split_by_stem.get(path.stem),
            class_names=list(class_name_by_id.values()),
        )
        records.append(record)
    return records


def _is_label_file(path: Path, index: DirectoryIndex) -> bool:
    if path.name.lower() in CLASS_LIST_FILENAMES or "ImageSets" in path.parts:
        return False
    with path.open("rb") as file:
        if LABEL_LINE_PATTERN.match(file.read(FORMAT_DETECTION_BYTES)):
            return True
    # An empty or malformed label file is recognized by its image. A file such as train.txt is a split list.
    return bool(index.find_images(path.stem)) and not infer_split([path.stem])


def _read_split_lists(index: DirectoryIndex) -> dict[str, str]:
    """Read the lists of image paths in files such as train.txt, and return the splits by image stem."""
    split_by_stem = {}
    for path in index.find_files(".txt"):
        split = infer_split([path.stem])
        if not split:
            continue
        for line in read_text(path).splitlines():
            split_by_stem[parse_declared_path(line).stem] = split
    return split_by_stem


def _read_class_lists(index: DirectoryIndex) -> dict[Path, ClassNameById]:
    """Return the class names, sorted by id, for each directory that declares them."""
    class_names_by_directory: dict[Path, ClassNameById] = {}
    for path in index.files:
        names = _read_declared_names(path)
        if isinstance(names, list):
            names = dict(enumerate(names))
        if not isinstance(names, dict):
            continue
        with translate_parse_errors(path):
            pairs = [(int(class_id), parse_class_name(name)) for class_id, name in names.items()]
        class_name_by_id = dict(sorted(pairs))
        if class_names_by_directory.setdefault(path.parent, class_name_by_id) != class_name_by_id:
            raise InputError(
                f"{path}: another file in its directory declares different class names. Remove the outdated file."
            )
    return class_names_by_directory


def _read_declared_names(path: Path) -> Any:
    """Return the lines of a class list or the unvalidated `names` of a YAML file, and None for any other file."""
    if path.name.lower() in CLASS_LIST_FILENAMES or path.suffix == ".names":
        return read_text(path).strip().splitlines()
    if path.suffix.lower() not in (".yaml", ".yml"):
        return None
    # All scalars are loaded as strings, which preserves class names such as `no` and `0.10`.
    content = read_untyped_yaml(path)
    if not isinstance(content, dict):
        return None
    if content.get("names") and "kpt_shape" in content:
        raise InputError(f"{path}: declares keypoint labels (kpt_shape), which would be misread as polygons.")
    return content.get("names")


def _select_class_list(label_path: Path, class_names_by_directory: dict[Path, ClassNameById]) -> ClassNameById:
    """Return the class list of the nearest ancestor of `label_path`, else the dataset's only one, else an empty one."""
    first_class_list = next(iter(class_names_by_directory.values()), {})
    for directory in label_path.parents:
        if directory in class_names_by_directory:
            return class_names_by_directory[directory] or first_class_list
    if any(class_list != first_class_list for class_list in class_names_by_directory.values()):
        raise InputError(f"{label_path}: several class lists could apply. Put the correct one in its directory.")
    return first_class_list


def _read_shapes(path: Path, class_name_by_id: ClassNameById) -> list[Shape]:
    shapes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            shapes.append(_parse_line(line, class_name_by_id))
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}.") from error
    return shapes


def _parse_line(line: str, class_name_by_id: ClassNameById) -> Shape:
    class_id, *values = map(float, line.split())
    class_name = _get_class_name(class_id, class_name_by_id)
    if len(values) < 4:
        raise ValueError(f"expected a class id and at least 4 coordinates, got {len(values)}")
    has_score = len(values) % 2 == 1
    score = values.pop() if has_score else 1.0
    points = parse_points(values)
    # Shapes may extend beyond the image by half its size.
    if np.abs(points - 0.5).max() > 1 or not 0 <= score <= 1:
        raise ValueError("coordinates and scores must be normalized to [0, 1], not in pixels")

    if len(points) > 2:
        return Shape(class_name, polygons=[points], score=score)
    center, size = points
    corners = np.array([center - size / 2, center + size / 2])
    return Shape(class_name, box=compute_bounding_box(corners), score=score)


def _get_class_name(class_id: float, class_name_by_id: ClassNameById) -> str:
    """Return the declared name of `class_id`, or the id as text if no names are declared."""
    if class_id.is_integer():
        if int(class_id) in class_name_by_id:
            return class_name_by_id[int(class_id)]
        if not class_name_by_id and class_id >= 0:
            return str(int(class_id))
    raise ValueError(f"class {class_id:g} is not among the {len(class_name_by_id)} declared classes")


def to_yolo(labels: Detections, as_polygons: bool) -> str:
    """Convert the instances of one image to the content of a YOLO label file.

    Args:
        as_polygons: whether to write every instance as one polygon, instead of as a box. YOLO trainers require the
            same choice for a whole dataset.
    """
    lines = []
    for class_index, box, mask in zip(labels.classes, labels.boxes, labels.masks, strict=True):
        if as_polygons:
            points = _to_single_polygon(box, mask)
        else:
            center = (box[:2] + box[2:]) / 2
            size = box[2:] - box[:2]
            points = np.array([center, size])
        normalized_points = (points / (labels.width, labels.height)).clip(0, 1)
        coordinates = " ".join(f"{value:.6f}" for value in normalized_points.ravel())
        lines.append(f"{class_index} {coordinates}\n")
    return "".join(lines)


def _to_single_polygon(box: np.ndarray, mask: Mask | None) -> np.ndarray:
    """Return one (K, 2) polygon that covers `mask`, or the corners of `box` if there is no mask."""
    if mask is None or not (mask.area or mask.polygons):
        return box_to_corners(box)
    if isinstance(mask, OrientedBoxMask):
        return mask.corners
    polygons, _ = mask_to_polygons(mask)
    # Each further component is connected to the first vertex by a zero-width bridge, traversed in both directions.
    anchor = polygons[0][:1]
    segments = [polygons[0]]
    for polygon in polygons[1:]:
        segments += [anchor, polygon, polygon[:1], anchor]
    return np.concatenate(segments)
