import doctest

import numpy as np

from d2agri.inference.postprocessing import suppress_duplicates
from d2agri.structures import Detections, Mask
from d2agri.structures import detections as detections_module
from d2agri.structures.network_output import NetworkOutput


def test_detections_docstring_example_passes():
    assert doctest.testmod(detections_module) == (0, 3)


def test_suppress_duplicates_keeps_only_highest_scoring_class_of_an_instance():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 11], [4, 0, 14, 10], [20, 20, 30, 30]]
    detections = Detections.from_arrays(boxes, [0, 1, 1, 0], ("a", "b"), 40, 40, scores=[0.9, 0.8, 0.7, 0.2])

    assert suppress_duplicates(detections, 0.5).scores.tolist() == [0.9, 0.7]


def test_suppress_duplicates_removes_contained_mask_unless_its_class_differs():
    grain = Mask(np.ones((10, 40)))
    contained_grain = Mask(np.ones((10, 15)), x=27)
    adjacent_grain = Mask(np.ones((10, 20)), x=35)
    contained_spot = Mask(np.ones((4, 4)), x=3)
    masks = [grain, contained_grain, adjacent_grain, contained_spot]
    detections = Detections.from_masks(masks, [0, 0, 0, 1], ("grain", "spot"), 60, 60, [0.9, 0.8, 0.7, 0.6])

    assert suppress_duplicates(detections, 0.5).scores.tolist() == [0.9, 0.7, 0.6]


def test_to_detections_refines_box_with_largest_mask_component():
    boxes = np.array([[0.0, 0, 10, 10]] * 2)
    pixels = np.zeros((2, 20, 20), bool)  # the second mask stays empty
    pixels[0, 4:14, 4:14] = True
    pixels[0, 18:, 18:] = True
    output = NetworkOutput(
        boxes, np.ones(2), np.zeros(2), frames=boxes, regions=boxes, assemble=lambda frames, windows: pixels.ravel()
    )

    actual = output.to_detections((15, 15), (30, 30), refine_by_mask=True)

    assert actual.boxes.tolist() == [[2, 2, 17, 17], [0, 0, 20, 20]]
