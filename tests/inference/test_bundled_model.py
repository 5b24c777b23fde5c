"""The bundled model `grains`, with its post-processing, on objects of many sizes, shapes and colors."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import d2agri
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, scatter_objects
from d2agri.measurement.contours import extract_contours

# In BGR order.
STRAW = (110, 170, 210)
WHITE = (240, 240, 240)
YELLOW = (20, 235, 250)
DARK_GRAY = (50, 45, 40)


def arrange_in_rows(length, width, count, color=STRAW, texture="grain"):
    spacing = 1.4 * length
    objects = []
    for index in range(count):
        row, column = divmod(index, 4)
        x, y = spacing * (1 + column), spacing * (1 + row)
        objects.append(SyntheticObject("", x, y, length, width, 37 * index, color, texture))
    return objects


def measure_lengths(detections):
    return sorted(instance.pixel_sizes.length for instance in extract_contours(detections))


LARGE_OBJECTS = [SyntheticObject("", 480, 200, 290, 190, 70, STRAW), SyntheticObject("", 150, 370, 108, 66, 0, STRAW)]
# The objects, the image's height and width, and its background color.
SCENES = {
    "mixed sizes": (arrange_in_rows(36, 22, 20) + LARGE_OBJECTS, (450, 680), DARK_GRAY),
    "slender": (arrange_in_rows(100, 12, 8), (460, 770), DARK_GRAY),
    "needles": (arrange_in_rows(110, 7, 8), (460, 770), DARK_GRAY),
    "close-up": ([SyntheticObject("", 400, 300, 720, 500, 0, STRAW)], (600, 800), DARK_GRAY),
    "back-lit": (arrange_in_rows(60, 22, 8, (200, 50, 30), "plain"), (250, 420), (250, 245, 130)),
    "translucent on cyan": (arrange_in_rows(70, 26, 8, (255, 160, 10), "plain"), (300, 490), (253, 222, 24)),
    "white on yellow": (arrange_in_rows(70, 26, 8, WHITE), (300, 490), YELLOW),
}


@pytest.mark.parametrize("scene_name", SCENES)
def test_grains_measures_objects_of_any_size_shape_and_color(grains_predictor, scene_name):
    objects, image_size, background_color = SCENES[scene_name]
    image, _ = draw_scene(objects, *image_size, background=background_color)
    expected = sorted(synthetic_object.length for synthetic_object in objects)
    assert measure_lengths(grains_predictor(image)) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("outlier_color", [(20, 130, 160), (20, 40, 70)])
def test_remove_color_cast_preserves_an_object_of_another_color(grains_predictor, outlier_color):
    objects = arrange_in_rows(70, 26, 12, WHITE, "plain")
    objects[5] = replace(objects[5], color=outlier_color)
    image, _ = draw_scene(objects, 400, 490, background=YELLOW)
    assert len(grains_predictor(image)) == 12


@pytest.mark.parametrize(("length", "image_size"), [(16, 300), (45, 700), (45, 3000), (260, 1400)])
def test_search_input_scale_finds_objects_at_any_magnification(length, image_size):
    seeds = []
    for index, grid_position in enumerate(product((-1.5, -0.5, 0.5, 1.5), (-1, 0, 1))):
        x, y = image_size / 2 + 1.25 * length * np.array(grid_position)
        seeds.append(SyntheticObject("seed", x, y, length, length / 2, 40 * index, (170, 205, 225)))
    image, _ = draw_scene(seeds, image_size, image_size)
    expected_area = np.pi * length**2 / 8

    actual = d2agri.load("grains")(image)

    assert [mask.area for mask in actual.masks] == pytest.approx([expected_area] * 12, rel=0.15)


def test_search_input_scale_finds_many_small_objects_beside_a_few_large_ones(grains_predictor):
    color = (120, 170, 200)
    grains = scatter_objects([SyntheticObject("a", 0, 0, 44, 14, 0, color)] * 60, 700, 700, np.random.default_rng(0))
    grains = [replace(grain, x=grain.x + 900, y=grain.y + 900) for grain in grains]
    nuts = [SyntheticObject("a", x, 300, 200, 140, 30, color) for x in (500, 2000)]
    image, _ = draw_scene(grains + nuts, 2400, 3200, background=(40, 40, 40))
    assert len(grains_predictor(image)) == 62
