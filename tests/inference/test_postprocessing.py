"""Duplicate suppression and the pooling of class scores."""

import numpy as np
import pytest

import d2agri
from d2agri import Detections, Mask
from d2agri.checkpoint.metadata import RelativeSizes
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.inference.postprocessing import rescore_by_size, suppress_duplicates
from d2agri.structures.duplicates import assign_representatives, find_duplicates, find_overlapping_pairs


def make_detections(masks, classes, scores):
    return Detections.from_arrays([mask.box for mask in masks], classes, ("a", "b", "c"), 400, 400, scores, masks)


@pytest.mark.parametrize(("greedy", "expected"), [(True, [0, 0, 2, 3]), (False, [0, 0, 1, 3])])
def test_assign_representatives_lets_duplicates_suppress_only_if_not_greedy(greedy, expected):
    boxes = np.array([[6, 0, 16, 10], [3, 0, 13, 10], [0, 0, 10, 10], [50, 50, 60, 60]])
    pairs = find_overlapping_pairs(boxes)
    assert assign_representatives(pairs[pairs.ious > 0.5], greedy=greedy).tolist() == expected


def test_assign_representatives_selects_the_highest_priority_that_the_criterion_accepts():
    pairs = find_overlapping_pairs(np.array([[3, 0, 13, 10], [2, 0, 12, 10], [1, 0, 11, 10], [0, 0, 10, 10]]))
    actual = assign_representatives(pairs, lambda first, second: first > 0 and second == 3, greedy=True)
    assert actual.tolist() == [0, 1, 2, 1]


def test_find_duplicates_accepts_no_boxes():
    assert find_duplicates(find_overlapping_pairs(np.zeros((0, 4))), greedy=True).tolist() == []


def test_suppress_duplicates_keeps_the_best_class_of_each_object():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 11], [4, 0, 14, 10], [20, 20, 30, 30]]
    candidates = Detections.from_arrays(boxes, [0, 1, 1, 0], ("a", "b"), 40, 40, scores=[0.9, 0.8, 0.7, 0.2])
    assert suppress_duplicates(candidates, 0.5).scores.tolist() == [0.9, 0.7]


def test_suppress_duplicates_removes_a_part_of_an_object_unless_its_class_differs():
    grain = Mask(np.ones((10, 40)))
    grain_part = Mask(np.ones((10, 15)), 27)
    neighbor = Mask(np.ones((10, 20)), 35)
    spot = Mask(np.ones((4, 4)), 3)
    candidates = make_detections([grain, grain_part, neighbor, spot], [0, 0, 0, 1], [0.9, 0.8, 0.7, 0.6])
    assert suppress_duplicates(candidates, 0.5).scores.tolist() == [0.9, 0.7, 0.6]


def test_suppress_duplicates_and_rescore_by_size_keep_diagonal_neighbors_separate():
    needles = [SyntheticObject("a", 200, 200, 200, 12, 45), SyntheticObject("a", 212, 190, 200, 12, 45)]
    _, labels = draw_scene([*needles, SyntheticObject("a", 50, 50, 40, 40)], 400, 400)
    candidates = make_detections(labels.masks, [0, 1, 0], [0.9, 0.8, 0.9])
    assert labels.masks[0].compute_intersection_area(labels.masks[1]) == 0

    assert len(suppress_duplicates(candidates[:2], 0.5)) == 2
    rescored = rescore_by_size(candidates, RelativeSizes((0, 1), 0.02))
    assert rescored.scores.tolist() == pytest.approx([0.9, 0.9, 0.8])


def test_pool_class_scores_counts_and_flags_an_object_with_a_divided_score(make_threshold_predictor):
    predictor = make_threshold_predictor(pools_classes=True)
    predictor.class_names = ("a", "b", "c")
    corners = [(60, 10), (10, 10), (10, 10), (10, 10), (10, 60)]
    masks = [Mask(np.ones((30, 30)), x, y) for x, y in corners]
    candidates = make_detections(masks, [0, 1, 0, 2, 2], [0.9, 0.35, 0.3, 0.3, 0.3])
    predictor.detect_candidates = lambda *arguments: candidates

    rows = d2agri.Inspector(predictor)(np.zeros((400, 400, 3), np.uint8)).rows

    assert [(row["class"], row["flags"]) for row in rows] == [("a", ""), ("b", "unsure_class")]
