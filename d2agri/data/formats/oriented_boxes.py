"""Oriented boxes, which several label formats have."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from d2agri.data.formats.fields import parse_points
from d2agri.data.records import Shape
from d2agri.structures.oriented_boxes import compute_inscribed_ellipse, rotate_corners
from d2agri.structures.polygons import box_to_corners


@dataclass
class OrientedBoxShape(Shape):
    """An instance of which only an oriented box is known. `polygons` holds the inscribed ellipse.

    Attributes:
        corners: (4, 2) corners, in order around the box.
    """

    corners: np.ndarray = field(kw_only=True)


def to_oriented_box(shape: Shape, corners: Any) -> OrientedBoxShape:
    """Return `shape` with the four `corners` as its only geometry."""
    points = parse_points(corners)
    if len(points) != 4:
        raise ValueError(f"an oriented box must have 4 corners, got {len(points)}")
    polygons = [compute_inscribed_ellipse(points)]
    return OrientedBoxShape(
        shape.class_name, polygons=polygons, is_crowd=shape.is_crowd, score=shape.score, corners=points
    )


def apply_cvat_rotation(shape: Shape, rotation_degrees: Any) -> Shape:
    """CVAT exports a rotated box as the box before its rotation, with the clockwise angle as an attribute."""
    angle_radians = math.radians(float(rotation_degrees or 0))
    if shape.box is None or not angle_radians:
        return shape
    return to_oriented_box(shape, rotate_corners(box_to_corners(shape.box), angle_radians))
