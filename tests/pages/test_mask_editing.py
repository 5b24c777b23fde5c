"""Splitting and merging of masks in the review."""

import numpy as np

from d2agri import Mask
from d2agri.review.mask_editing import merge_masks, split_mask

RECTANGLE = Mask(np.ones((20, 60)), 10, 10)  # x from 10 to 70, y from 10 to 30


def test_split_mask_and_merge_masks_preserve_area():
    parts = split_mask(RECTANGLE, np.array([[25, 0], [45, 40]]))

    assert len(parts) == 2
    assert sum(part.area for part in parts) == RECTANGLE.area
    assert merge_masks(parts).area == RECTANGLE.area


def test_merge_masks_closes_narrow_gap():
    merged = merge_masks([RECTANGLE, RECTANGLE.translate(62, 0)])

    assert len(merged.split_components()) == 1


def test_split_mask_separates_distant_components_only_if_line_passes_between_them():
    merged = merge_masks([RECTANGLE, RECTANGLE.translate(90, 0)])

    parts = split_mask(merged, np.array([[85, 0], [85, 40]]))
    assert [part.area for part in parts] == [RECTANGLE.area, RECTANGLE.area]
    assert split_mask(merged, np.array([[85, 0], [85, 5]])) == [merged]
