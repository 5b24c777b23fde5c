"""Pascal VOC: one XML file of boxes per image. roLabelImg and CVAT extend it with rotated boxes."""

import re
from pathlib import Path
from xml.etree import ElementTree

from d2agri.data import warning_messages
from d2agri.data.directory_index import DirectoryIndex, infer_split
from d2agri.data.formats.fields import parse_class_name, parse_image_size, parse_points, translate_parse_errors
from d2agri.data.formats.oriented_boxes import apply_cvat_rotation, to_oriented_box
from d2agri.data.records import AnnotationRecord, Shape
from d2agri.errors import InputError
from d2agri.structures.boxes import compute_bounding_box
from d2agri.structures.oriented_boxes import rotate_corners
from d2agri.structures.polygons import box_to_corners
from d2agri.utils.filesystem import read_bytes, read_text

XML_DECLARATION_PATTERN = re.compile(rb"<\?xml[^>]*encoding=[\"'](?P<encoding>[\w.-]+)")


def read_records(index: DirectoryIndex) -> list[AnnotationRecord]:
    """Return one record per VOC file in `index`.

    Raises:
        InputError: an XML file is malformed, or its image cannot be resolved.
    """
    split_by_image = _read_image_sets(index)
    records = []
    for path in index.find_files(".xml"):
        root_element = _parse_xml(path)
        if root_element.tag != "annotation":
            index.add_warning(warning_messages.UNKNOWN_LABEL_FORMAT, path)
            continue
        with translate_parse_errors(path):
            shapes = [_parse_object(element) for element in root_element.findall("object")]
            size = parse_image_size(root_element.findtext("size/height"), root_element.findtext("size/width"))
        image_path = index.resolve_image(path, root_element.findtext("filename"))
        dataset_root = path.parent.parent
        split = split_by_image.get((dataset_root, path.stem))
        records.append(AnnotationRecord(path, image_path, shapes, size, split=split))
    return records


def _read_image_sets(index: DirectoryIndex) -> dict[tuple[Path, str], str]:
    """Read the lists ROOT/ImageSets/Main/SPLIT.txt, and return the splits by (ROOT, image stem)."""
    split_by_image = {}
    for path in index.find_files(".txt"):
        split = infer_split([path.stem])
        if not split or path.parent.parts[-2:] != ("ImageSets", "Main"):
            continue
        dataset_root = path.parents[2]
        for line in read_text(path).splitlines():
            split_by_image[dataset_root, line.strip()] = split
    return split_by_image


def _parse_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path)
    declaration = XML_DECLARATION_PATTERN.match(content)
    try:
        if declaration:
            # ElementTree rejects multi-byte encodings such as GB2312, so the text is decoded first.
            encoding = declaration["encoding"].decode()
            return ElementTree.fromstring(content.decode(encoding))
        return ElementTree.fromstring(content)
    except (UnicodeDecodeError, LookupError, ElementTree.ParseError) as error:
        raise InputError(
            f"{path}: malformed XML, or not in its declared encoding ({error}). Save it as UTF-8."
        ) from error


def _parse_object(element: ElementTree.Element) -> Shape:
    shape = Shape(parse_class_name(element.findtext("name")))
    if element.find("robndbox") is not None:
        *coordinates, angle_radians = _read_fields(element, "robndbox", ("cx", "cy", "w", "h", "angle"))
        center, size = parse_points(coordinates)
        corners = center + size * box_to_corners((-0.5, -0.5, 0.5, 0.5))
        return to_oriented_box(shape, rotate_corners(corners, float(angle_radians)))

    coordinates = _read_fields(element, "bndbox", ("xmin", "ymin", "xmax", "ymax"))
    shape.box = compute_bounding_box(parse_points(coordinates))
    return apply_cvat_rotation(shape, element.findtext("attributes/attribute[name='rotation']/value"))


def _read_fields(element: ElementTree.Element, parent_tag: str, tags: tuple[str, ...]) -> list[str]:
    values = [element.findtext(f"{parent_tag}/{tag}", "") for tag in tags]
    if not all(values):
        raise ValueError(f"an <object> has no <{parent_tag}> with {', '.join(tags)}")
    return values
