import doctest

import numpy as np
import pytest
from scipy import ndimage

from d2agri.structures import mask as mask_module
from d2agri.structures.mask import Mask, extract_components, label_components


def test_mask_docstring_example_passes():
    assert doctest.testmod(mask_module) == (0, 2)


def test_mask_is_cropped_to_foreground_pixels():
    mask = Mask(np.pad(np.ones((2, 3)), ((4, 1), (5, 9))), 10, 20)

    assert mask.box == (15, 24, 18, 26)
    assert mask.area == 6
    assert mask.pixels.shape == (2, 3)


def test_warp_affine_is_exact_for_90_degree_rotation():
    pixels = np.random.default_rng(0).random((6, 9)) > 0.4
    rotation = np.array([[0.0, -1, 20], [1, 0, 0]])

    actual = Mask(pixels, 2, 3).warp_affine(rotation, 30, 20)

    assert actual.box == (11, 2, 17, 11)
    assert np.array_equal(actual.pixels, np.rot90(pixels, -1))


@pytest.mark.parametrize(("connectivity", "structure"), [(4, None), (8, np.ones((3, 3)))])
def test_label_components_matches_scipy_up_to_label_order(connectivity, structure):
    pixels = (np.random.default_rng(0).random((30, 80)) > 0.65)[:, ::2]  # not contiguous
    expected_labels, expected_count = ndimage.label(pixels, structure)

    actual_count, actual_labels = label_components(pixels, connectivity)

    assert actual_count == expected_count
    assert np.array_equal(actual_labels > 0, pixels)
    assert len(set(zip(actual_labels[pixels], expected_labels[pixels], strict=True))) == expected_count


def test_label_components_treats_any_nonzero_value_as_foreground():
    component_count, _ = label_components(np.array([[256, 0, 1, 2]]))

    assert component_count == 2


@pytest.mark.parametrize(
    ("options", "expected_boxes"),
    [
        ({}, [(10, 20, 12, 21), (12, 21, 13, 22)]),
        ({"connectivity": 8}, [(10, 20, 13, 22)]),
        ({"min_area": 2}, [(10, 20, 12, 21)]),
    ],
)
def test_extract_components_applies_offset_connectivity_and_min_area(options, expected_boxes):
    pixels = np.array([[1, 1, 0], [0, 0, 1]])

    components = extract_components(pixels, 10, 20, **options)

    assert [component.box for component in components] == expected_boxes


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (2, 3)])
def test_component_functions_return_nothing_for_empty_foreground(shape):
    pixels = np.zeros(shape, bool)

    assert label_components(pixels)[0] == 0
    assert extract_components(pixels) == []
    assert Mask(pixels).split_components() == []
