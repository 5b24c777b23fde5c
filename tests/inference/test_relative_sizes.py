"""Fitting the relative sizes of classes, and rescoring by them."""

import numpy as np
import pytest

from d2agri import Detections
from d2agri.checkpoint.metadata import RelativeSizes
from d2agri.inference.postprocessing import rescore_by_size, suppress_duplicates

CLASS_NAMES = ("small", "medium", "large")
DIAMETERS = np.array([20.0, 25, 32])
EXACT_SIZES = RelativeSizes(tuple(np.log(DIAMETERS)), 0.02)


def make_coins(classes, diameters, scores=None, columns=None):
    """Return detections in one row. Those in the same column are candidates of one object."""
    columns = range(len(classes)) if columns is None else columns
    boxes = []
    for column, diameter in zip(columns, diameters, strict=True):
        left = 10 + 200 * column
        boxes.append([left, 10, left + diameter, 10 + diameter])
    return Detections.from_arrays(boxes, classes, CLASS_NAMES, 400, 2000, scores)


def generate_labels(log_size_std, mix_classes=True):
    """Return the labels of 30 images of five coins, each image at a random magnification."""
    rng = np.random.default_rng(0)
    if mix_classes:
        image_classes = [rng.integers(3, size=5) for _ in range(30)]
    else:
        image_classes = [[index % 3] * 5 for index in range(30)]
    image_labels = []
    for classes in image_classes:
        magnification = rng.uniform(1, 3)
        noise = np.exp(rng.normal(0, log_size_std, 5))
        image_labels.append(make_coins(classes, DIAMETERS[classes] * magnification * noise))
    return image_labels


@pytest.fixture
def candidates():
    """A confident large coin, and a small coin that the network prefers to classify as medium."""
    return make_coins([2, 1, 0], [96, 60, 60], [0.99, 0.6, 0.3], columns=[0, 1, 1])


def test_learn_recovers_the_size_ratios_at_any_magnification():
    actual = RelativeSizes.learn(generate_labels(0.02))
    assert np.diff(actual.offsets) == pytest.approx(np.diff(np.log(DIAMETERS)), abs=0.015)
    assert actual.spread == pytest.approx(0.02, rel=0.3)


def test_learn_returns_none_if_sizes_vary_within_a_class():
    assert RelativeSizes.learn(generate_labels(0.25)) is None


def test_learn_returns_none_if_classes_never_share_an_image():
    assert RelativeSizes.learn(generate_labels(0.02, mix_classes=False)) is None


def test_rescore_by_size_corrects_a_class_from_a_confident_neighbor(candidates):
    actual = rescore_by_size(candidates, EXACT_SIZES)
    assert suppress_duplicates(actual, 0.5).names == ["large", "small"]
    assert actual.scores.sum() == pytest.approx(1.89)


def test_rescore_by_size_keeps_the_scores_of_fewer_than_two_objects(candidates):
    assert rescore_by_size(candidates[1:], EXACT_SIZES).scores.tolist() == [0.6, 0.3]
    assert len(rescore_by_size(candidates[:0], EXACT_SIZES)) == 0
