"""Which components of a mask are measured as part of an instance."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from d2agri import Detections, Mask
from d2agri.data.records import LabeledImage
from d2agri.data.synthetic.scenes import SyntheticObject
from d2agri.evaluation.metrics import compute_metrics
from d2agri.measurement.contours import extract_contours
from d2agri.measurement.quality_flags import QualityFlag

IMAGE_SIZE = 400


def remove_polygons(mask):
    return Mask(mask.pixels, mask.x, mask.y)


def make_ellipse_mask(x, y, length, width, angle=0):
    """Return a mask of pixels only, as a network predicts it."""
    polygon = SyntheticObject("a", x, y, length, width, angle).polygon
    return remove_polygons(Mask.from_polygons([polygon], IMAGE_SIZE, IMAGE_SIZE))


def make_detections(*masks):
    scores = np.linspace(0.9, 0.8, len(masks))
    return Detections.from_masks(masks, [0] * len(masks), ("a", "b"), IMAGE_SIZE, IMAGE_SIZE, scores)


@pytest.mark.parametrize("occluder_x", [200, 240, 268])
def test_extract_contours_measures_full_length_of_occluded_grain(occluder_x):
    occluder = make_ellipse_mask(occluder_x, 200, 200, 40, angle=90)
    occluded_grain = make_ellipse_mask(200, 200, 200, 50).subtract(occluder)

    instance, _ = extract_contours(make_detections(occluded_grain, occluder))

    assert instance.pixel_sizes.length == pytest.approx(200, abs=1)
    assert instance.pixel_sizes.area == pytest.approx(occluded_grain.area, rel=0.01)
    assert instance.flags == {"in_pieces"}


@pytest.mark.parametrize("has_polygons", [False, True])
def test_extract_contours_measures_disjoint_leaves_as_one_instance(has_polygons):
    left_leaf = SyntheticObject("a", 140, 150, 100, 60).polygon
    right_leaf = SyntheticObject("a", 260, 150, 100, 60).polygon[::-1]  # with the opposite orientation
    mask = Mask.from_polygons([left_leaf, right_leaf], IMAGE_SIZE, IMAGE_SIZE)

    (instance,) = extract_contours(make_detections(mask if has_polygons else remove_polygons(mask)))

    sizes = instance.pixel_sizes
    assert (sizes.area, sizes.length, sizes.perimeter, sizes.x) == pytest.approx((9425, 220, 510.5, 200), rel=0.005)


def test_extract_contours_excludes_hole_from_area_but_not_from_diameter():
    annulus = make_ellipse_mask(200, 200, 100, 100).subtract(make_ellipse_mask(200, 200, 60, 60))

    (instance,) = extract_contours(make_detections(annulus))

    assert instance.pixel_sizes.area == pytest.approx(np.pi * (50**2 - 30**2), rel=0.01)
    assert instance.pixel_sizes.major_axis == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("location", ["on_neighbor", "outside_box"])
def test_extract_contours_removes_leaked_component(location):
    main_component = make_ellipse_mask(100, 100, 100, 50)
    leaked_component = make_ellipse_mask(180, 100, 24, 24)
    mask = Mask.union([main_component, leaked_component])
    if location == "on_neighbor":
        detections = make_detections(mask, make_ellipse_mask(190, 100, 60, 60))
    else:
        detections = replace(make_detections(mask), boxes=np.array([main_component.box], float))

    instance = extract_contours(detections)[0]

    assert instance.pixel_sizes.length == pytest.approx(100, abs=0.5)
    assert not instance.flags


def test_with_flags_returns_copy_of_immutable_instance():
    (instance,) = extract_contours(make_detections(make_ellipse_mask(200, 200, 100, 50)))

    flagged_instance = instance.with_flags(QualityFlag.CUT_BY_EDGE)

    assert flagged_instance.is_truncated
    assert not instance.flags
    assert isinstance(flagged_instance.flags, frozenset)
    with pytest.raises(FrozenInstanceError):
        instance.sizes = None


def test_compute_metrics_keeps_small_components_of_ground_truth():
    # With its small component, the mask is 125 px long, and without it 100 px.
    small_component = Mask(np.ones((4, 4)), 171, 98)
    detections = make_detections(Mask.union([make_ellipse_mask(100, 100, 100, 50), small_component]))
    sample = LabeledImage("a", None, detections, detections[:0])

    metrics = compute_metrics([sample], [detections], 0.5, masks=True)

    assert metrics["length_error_percent"]["bias"] == pytest.approx(-20, abs=0.5)
