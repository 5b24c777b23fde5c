"""Duplicate suppression on the host, for any criterion that requires two boxes to intersect.

Shapes:
    N: number of instances, ordered by priority (usually by descending score)
    P: number of pairs of instances
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from d2agri.structures.boxes import compute_box_areas, find_intersections


@dataclass(frozen=True, eq=False)
class OverlappingPairs:
    """Pairs of instances whose boxes intersect, sorted by `first`.

    Attributes:
        instance_count: N.
        first: (P,) index of the instance with the higher priority.
        second: (P,) index of the other instance, which is greater than `first`.
        intersection_areas: (P,) area of the intersection of the two boxes, in square pixels.
        ious: (P,) IoU of the two boxes.
    """

    instance_count: int
    first: np.ndarray
    second: np.ndarray
    intersection_areas: np.ndarray
    ious: np.ndarray

    def __getitem__(self, selection: np.ndarray) -> OverlappingPairs:
        """Return the pairs that a boolean array of shape (P,), or an array of indices, selects."""
        return OverlappingPairs(
            self.instance_count,
            self.first[selection],
            self.second[selection],
            self.intersection_areas[selection],
            self.ious[selection],
        )


def find_overlapping_pairs(boxes: np.ndarray) -> OverlappingPairs:
    """Find each pair of boxes with a positive intersection area, once.

    Args:
        boxes: (N, 4) as x1, y1, x2, y2, ordered by priority.

    Returns:
        The candidates for `assign_representatives`. Index them to apply the vectorized part of a criterion.
    """
    first, second, intersection_areas = find_intersections(boxes, boxes)
    areas = compute_box_areas(boxes)
    ious = intersection_areas / (areas[first] + areas[second] - intersection_areas)
    pairs = OverlappingPairs(len(boxes), first, second, intersection_areas, ious)[first < second]
    return pairs[np.argsort(pairs.first, kind="stable")]


def assign_representatives(
    pairs: OverlappingPairs, is_duplicate: Callable[[int, int], bool] | None = None, *, greedy: bool
) -> np.ndarray:
    """Assign each instance to the instance of the highest priority that it duplicates.

    Args:
        pairs: the pairs that may be duplicates.
        is_duplicate: takes `first` and `second` of a pair, and decides whether they are the same object. It is called
            only where its result matters, so it may compare masks. By default, every pair is a duplicate.
        greedy: if True, a duplicate cannot suppress another instance, as in greedy NMS. If False it can, as in
            Fast NMS.

    Returns:
        (N,) index of each instance's representative, which is its own index unless it is a duplicate.
    """
    representatives = list(range(pairs.instance_count))
    for first, second in zip(pairs.first.tolist(), pairs.second.tolist(), strict=True):
        if representatives[second] != second:
            continue
        if greedy and representatives[first] != first:
            continue
        if is_duplicate is None or is_duplicate(first, second):
            representatives[second] = first
    return np.array(representatives, dtype=int)


def find_duplicates(
    pairs: OverlappingPairs, is_duplicate: Callable[[int, int], bool] | None = None, *, greedy: bool
) -> np.ndarray:
    """Find the instances that duplicate one of a higher priority. The arguments are those of `assign_representatives`.

    >>> pairs = find_overlapping_pairs(np.array([[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]]))
    >>> find_duplicates(pairs[pairs.ious > 0.5], greedy=True).tolist()
    [False, True, False]
    >>> find_duplicates(pairs[pairs.ious > 0.5], greedy=False).tolist()
    [False, True, True]

    Returns:
        (N,) booleans, True for the instances to suppress.
    """
    return assign_representatives(pairs, is_duplicate, greedy=greedy) != np.arange(pairs.instance_count)
