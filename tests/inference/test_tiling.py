"""Tiling and the scale search, with a thresholding backend whose correct output is known exactly."""

from dataclasses import replace

import numpy as np
import pytest

from d2agri import Detections, Mask
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.evaluation.matching import match_detections
from d2agri.inference.postprocess_config import TilingConfig
from d2agri.inference.tiling import detect_tiled
from d2agri.measurement.contours import extract_contours

WHITE = (230, 230, 230)


def draw_grain_grid(column_count, row_count, magnification=1.0):
    rng = np.random.default_rng(0)
    spacing = 47 * magnification
    grains = []
    for row in range(1, row_count + 1):
        for column in range(1, column_count + 1):
            x, y = column * spacing, row * spacing
            angle = rng.uniform(0, 180)
            grains.append(SyntheticObject("grain", x, y, 30 * magnification, 16 * magnification, angle, WHITE, "plain"))
    return draw_scene(grains, round((row_count + 1) * spacing), round((column_count + 1) * spacing))


def test_detect_tiled_detects_each_grain_once_and_untruncated(make_threshold_predictor):
    image, labels = draw_grain_grid(60, 45)

    actual = make_threshold_predictor()(image)

    matches = match_detections(actual, labels)
    assert sorted(matches) == list(range(2700))
    expected_areas = [labels.masks[index].area for index in matches]
    assert [mask.area for mask in actual.masks] == pytest.approx(expected_areas, rel=0.12)


def test_detect_tiled_widens_the_margin_for_a_large_object_on_a_cell_border(make_threshold_predictor):
    predictor = make_threshold_predictor()
    tiling = replace(predictor.postprocess_config.tiling, max_object_size=150)
    predictor.postprocess_config = replace(predictor.postprocess_config, tiling=tiling)
    bars = [SyntheticObject("a", 200 + 37 * index, 100 + 60 * index, 140, 16, 0, WHITE, "plain") for index in range(24)]
    image, _ = draw_scene(bars, 1600, 1600)

    actual = [instance.pixel_sizes.length for instance in extract_contours(predictor(image, scale=1))]

    assert actual == pytest.approx([140] * 24, abs=1.5)


def test_detect_tiled_keeps_diagonal_neighbors_on_a_cell_border():
    needles = [SyntheticObject("a", 742, 408, 200, 12, 45), SyntheticObject("a", 758, 392, 200, 12, 45)]
    _, labels = draw_scene(needles, 1500, 1500)
    label_image = np.zeros((1500, 1500, 3), np.uint8)
    for label, mask in enumerate(labels.masks, start=1):
        label_image[mask.window][mask.pixels] = label

    def detect(tile, input_size):
        masks = [Mask(tile[:, :, 0] == label) for label in (1, 2) if (tile == label).any()]
        boxes = [mask.box for mask in masks]
        return Detections.from_arrays(boxes, [0] * len(masks), ["a"], *tile.shape[:2], masks=masks)

    assert len(detect_tiled(detect, label_image, 1, TilingConfig(median_object_size=40, max_object_size=100))) == 2


def test_choose_scale_downscales_a_high_resolution_image_of_the_same_scene(make_threshold_predictor):
    predictor = make_threshold_predictor()
    image, _ = draw_grain_grid(4, 4, magnification=8)
    assert predictor.choose_scale(image) == pytest.approx(256 / 1880)
    assert len(predictor(image)) == 16


def test_choose_scale_does_not_upscale_a_crop_of_a_training_image(make_threshold_predictor):
    predictor = make_threshold_predictor(1024)
    image, _ = draw_grain_grid(3, 3)
    assert len(predictor(image)) == 9
