"""Conversion of an `AnnotationRecord` to a `LabeledImage`, in pixels of the upright image."""

import numpy as np

from d2agri.data import warning_messages
from d2agri.data.formats.oriented_boxes import OrientedBoxShape, to_oriented_box
from d2agri.data.records import AnnotationRecord, DatasetWarnings, LabeledImage, Shape
from d2agri.errors import InputError
from d2agri.io.image_metadata import DEFAULT_ORIENTATION, TRANSPOSED_ORIENTATIONS
from d2agri.io.images import ImageGeometry, probe_image
from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import compute_bounding_box, compute_box_sizes
from d2agri.structures.oriented_boxes import OrientedBoxMask, is_rectangle
from d2agri.structures.polygons import apply_affine, box_to_corners

MAX_INSTANCES_PER_IMAGE = 100_000
# The deviation of an oriented box from a rectangle, if its corners are exact and if they are rounded to whole pixels.
EXACT_RECTANGLE_TOLERANCE_PX = 0.05
ROUNDED_RECTANGLE_TOLERANCE_PX = 1.5

# For each EXIF orientation, the (2, 3) affine matrix from normalized stored to normalized upright coordinates.
MATRIX_BY_ORIENTATION = {
    1: [[1, 0, 0], [0, 1, 0]],
    2: [[-1, 0, 1], [0, 1, 0]],
    3: [[-1, 0, 1], [0, -1, 1]],
    4: [[1, 0, 0], [0, -1, 1]],
    5: [[0, 1, 0], [1, 0, 0]],
    6: [[0, -1, 1], [1, 0, 0]],
    7: [[0, -1, 1], [-1, 0, 1]],
    8: [[0, 1, 0], [-1, 0, 1]],
}


def record_to_sample(
    record: AnnotationRecord, name: str, class_names: tuple[str, ...], warnings: DatasetWarnings
) -> LabeledImage:
    """Validate `record` against its image, and map its shapes to pixels of the upright image.

    Args:
        name: the name of the resulting sample.
        class_names: the dataset's classes, which must include those of `record`.
        warnings: receives a warning for each correction that is applied, and for each shape that is not an instance.

    Raises:
        UnreadableImageError: the image cannot be decoded.
        InputError: there are too many shapes, or the declared size is inconsistent with the image.
    """
    if len(record.shapes) > MAX_INSTANCES_PER_IMAGE:
        raise InputError(f"{record.label_path}: {name} exceeds the limit of {MAX_INSTANCES_PER_IMAGE:,} objects.")
    geometry = probe_image(record.image_source)
    matrix = _compute_annotation_transform(record, name, geometry, warnings)

    # Only YOLO has normalized coordinates, and it does not distinguish oriented boxes from polygons.
    shapes = _identify_oriented_boxes(record.shapes, matrix) if record.is_normalized else record.shapes

    boxes = []
    masks = []
    for shape in shapes:
        box, mask = _transform_shape(shape, matrix, geometry.height, geometry.width)
        boxes.append(box)
        masks.append(mask)
    classes = [class_names.index(shape.class_name) for shape in record.shapes]
    scores = [shape.score for shape in record.shapes]
    instances = Detections.from_arrays(boxes, classes, class_names, geometry.height, geometry.width, scores, masks)

    is_visible = (compute_box_sizes(instances.boxes) > 0).all(axis=1)
    is_crowd = np.array([shape.is_crowd for shape in record.shapes], bool)
    warnings.add(warning_messages.EMPTY_SHAPE, name, count=np.count_nonzero(~is_visible))
    warnings.add(warning_messages.CROWD_REGION, name, count=np.count_nonzero(is_crowd))
    labels = instances[is_visible & ~is_crowd]
    crowds = instances[is_visible & is_crowd]
    return LabeledImage(name, record.image_source, labels, crowds, record.split)


def _compute_annotation_transform(
    record: AnnotationRecord, name: str, geometry: ImageGeometry, warnings: DatasetWarnings
) -> np.ndarray:
    """Return the (2, 3) affine matrix from the coordinates of `record` to pixels of the upright image."""
    image_size = (geometry.height, geometry.width)
    orientation = DEFAULT_ORIENTATION
    if record.is_normalized:
        annotated_height, annotated_width = (1, 1)
        if record.ignore_exif:
            orientation = geometry.orientation
        elif geometry.orientation != DEFAULT_ORIENTATION and record.shapes:
            warnings.add(warning_messages.AMBIGUOUS_YOLO_ORIENTATION, name)
    else:
        annotated_size = record.size or image_size
        annotated_height, annotated_width = annotated_size
        is_transposed = geometry.orientation in TRANSPOSED_ORIENTATIONS
        if _have_equal_aspect_ratio(annotated_size, image_size):
            if annotated_size != image_size:
                warnings.add(warning_messages.LABELS_SCALED, name)
        elif is_transposed and _have_equal_aspect_ratio((annotated_width, annotated_height), image_size):
            warnings.add(warning_messages.LABELS_ROTATED, name)
            orientation = geometry.orientation
        else:
            raise InputError(
                f"{record.label_path}: declares an image size of {annotated_width} x {annotated_height} pixels, but "
                f"{name} is {geometry.width} x {geometry.height}. The image was cropped or rotated after annotation: "
                "restore it, or annotate it again."
            )

    output_scale = np.array([[geometry.width], [geometry.height]])
    input_scale = np.array([annotated_width, annotated_height, 1])
    return np.array(MATRIX_BY_ORIENTATION[orientation]) * output_scale / input_scale


def _have_equal_aspect_ratio(size1: tuple[int, int], size2: tuple[int, int]) -> bool:
    """Return whether one (height, width) is a scaled copy of the other, up to rounding to whole pixels."""
    height1, width1 = size1
    height2, width2 = size2
    return abs(height1 * width2 - width1 * height2) <= max(*size1, *size2)


def _identify_oriented_boxes(shapes: list[Shape], matrix: np.ndarray) -> list[Shape]:
    """Replace each polygon that is a rectangle in pixels, after the (2, 3) affine `matrix`, by an oriented box."""
    polygons = [polygon for shape in shapes for polygon in shape.polygons]
    # Among outlines, a rectangle that is not exact was drawn by hand around an object such as a ruler.
    has_only_quadrilaterals = all(_get_quadrilateral(polygon) is not None for polygon in polygons)
    tolerance_px = ROUNDED_RECTANGLE_TOLERANCE_PX if has_only_quadrilaterals else EXACT_RECTANGLE_TOLERANCE_PX

    identified_shapes = []
    for shape in shapes:
        corners = _get_quadrilateral(shape.polygons[0]) if shape.polygons else None
        is_box = corners is not None and is_rectangle(apply_affine(corners, matrix), tolerance_px)
        identified_shapes.append(to_oriented_box(shape, corners) if is_box else shape)
    return identified_shapes


def _get_quadrilateral(polygon: np.ndarray) -> np.ndarray | None:
    """Return the (4, 2) vertices of `polygon`, whose first may be repeated at its end, or None for any other count."""
    if len(polygon) == 4 or (len(polygon) == 5 and np.array_equal(polygon[0], polygon[-1])):
        return polygon[:4]
    return None


def _transform_shape(shape: Shape, matrix: np.ndarray, height: int, width: int) -> tuple[np.ndarray, Mask | None]:
    """Apply the (2, 3) affine `matrix` to `shape`, and clip it to an image of `height` x `width` pixels.

    Returns:
        The (4,) box as x1, y1, x2, y2, and the mask, which is None for a shape that is only an upright box.
    """
    max_coordinates = (width, height, width, height)
    if isinstance(shape, OrientedBoxShape):
        corners = apply_affine(shape.corners, matrix)
        return np.clip(compute_bounding_box(corners), 0, max_coordinates), OrientedBoxMask(corners, height, width)

    polygons = [apply_affine(polygon, matrix) for polygon in shape.polygons]
    warped_masks = [mask.warp_affine(matrix, height, width) for mask in shape.masks]
    masks = [mask for mask in warped_masks if mask.area]

    point_sets = polygons + [box_to_corners(mask.box) for mask in masks]
    if not point_sets:
        corners = box_to_corners(shape.box or (0, 0, 0, 0))
        point_sets = [apply_affine(corners, matrix)]
    box = np.clip(compute_bounding_box(np.concatenate(point_sets)), 0, max_coordinates)

    if polygons:
        masks.append(Mask.from_polygons(polygons, height, width))
    if not masks:
        return box, None
    if len(masks) == 1:
        return box, masks[0]
    return box, Mask.union(masks)
