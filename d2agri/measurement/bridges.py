"""Decomposition of a polygon whose holes and components are joined by bridges.

Formats with one polygon per instance, such as YOLO, join them by a segment that is traversed in both directions. It
encloses no area, and is not part of the perimeter.
"""

import cv2
import numpy as np


def split_bridged_polygon(polygon: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Split (K, 2) `polygon` at its repeated vertices.

    Returns:
        The external contours and the holes. A polygon without bridges is returned as the only external contour.
    """
    loops = _find_loops(polygon)
    if len(loops) < 2:
        return [polygon], []

    external_contours = []
    holes = []
    for loop in loops:
        nesting_depth = sum(_is_inside(loop, other_loop) for other_loop in loops if other_loop is not loop)
        if nesting_depth % 2:
            holes.append(loop)
        else:
            external_contours.append(loop)
    return external_contours, holes


def compute_polygon_area(polygon: np.ndarray) -> float:
    """Return the unsigned area of (K, 2) `polygon`."""
    return cv2.contourArea(polygon.astype(np.float32))


def _find_loops(polygon: np.ndarray) -> list[np.ndarray]:
    """Remove a loop from the path whenever it returns to a vertex, and return the loops that enclose an area."""
    # Complex numbers are the fastest hashable form of points.
    vertices = np.ascontiguousarray(polygon, float).view(complex).ravel().tolist()
    if len(set(vertices)) == len(vertices):
        return [polygon]

    loop_indices = []
    path: list[int] = []  # indices of `vertices`
    path_index_by_vertex: dict[complex, int] = {}
    for index, vertex in enumerate(vertices):
        if vertex not in path_index_by_vertex:
            path_index_by_vertex[vertex] = len(path)
            path.append(index)
            continue
        loop_start = path_index_by_vertex[vertex]
        loop_indices.append(path[loop_start:])
        while len(path) > loop_start + 1:
            del path_index_by_vertex[vertices[path.pop()]]
    loops = [polygon[indices] for indices in [*loop_indices, path]]
    return [loop for loop in loops if compute_polygon_area(loop) > 0]


def _is_inside(loop: np.ndarray, other_loop: np.ndarray) -> bool:
    """Test the first vertex of `loop` that is not on `other_loop`, as loops may touch but do not cross."""
    if compute_polygon_area(loop) >= compute_polygon_area(other_loop):
        return False
    other_contour = other_loop.astype(np.float32)
    for vertex in loop.astype(np.float32).tolist():
        side = cv2.pointPolygonTest(other_contour, vertex, measureDist=False)
        if side:
            return side > 0
    return True
