"""The rice job's rates are correct at any magnification and exposure, or are not given."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import d2agri
from d2agri import Mask
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.jobs.rice_rates import compute_wilson_interval

# Lengths in pixels.
WHOLE = 60
HALF = 30
# Colors in BGR.
TRANSLUCENT = (170, 175, 175)
CHALKY = (245, 245, 245)
YELLOW = (90, 180, 200)
DARK_BACKGROUND = (40, 40, 40)


def draw_grains(lengths, magnification=1.0, color=TRANSLUCENT, background=DARK_BACKGROUND):
    """Return an image with rows of ten grains, and its labels."""
    grains = []
    for index, length in enumerate(lengths):
        row, column = divmod(index, 10)
        geometry = magnification * np.array([40 + column * 70, 40 + row * 70, length, 20])
        grains.append(SyntheticObject("grain", *geometry, 23 * index, color, "plain"))
    height = round(magnification * 70 * (len(lengths) // 10 + 1.2))
    return draw_scene(grains, height, round(magnification * 720), background=background)


def draw_chalky_cores(image, masks, area_fraction):
    for mask in masks:
        (polygon,) = mask.polygons
        center = polygon.mean(0)
        core = center + (polygon - center) * area_fraction**0.5 - 0.5
        cv2.fillPoly(image, [(core * 16).astype(np.int32)], (212, 215, 215), shift=4)


@pytest.mark.parametrize(
    ("limit", "expected_passed", "expected_certain"), [(5, False, True), (15, True, False), (60, True, True)]
)
def test_aggregate_sample_gives_exact_rates_with_intervals(run_job, limit, expected_passed, expected_certain):
    lengths_and_colors = [(50, TRANSLUCENT)] * 25 + [(30, TRANSLUCENT)] * 8 + [(50, YELLOW)] * 4 + [(50, CHALKY)] * 3
    grains = [
        SyntheticObject("grain", 40 + index % 8 * 65, 40 + index // 8 * 65, length, 18, 9 * index, color, "plain")
        for index, (length, color) in enumerate(lengths_and_colors)
    ]
    truncated_grain = SyntheticObject("grain", 598, 380, 50, 18)

    outputs = run_job(f"job: rice\nlimits: {{broken: {limit}}}", {"a": [*grains, truncated_grain]}, "--mm-per-px", 0.12)

    summary = outputs.summary
    rates = summary["rates"]
    assert (summary["grains"], summary["measured"]) == (41, 40)
    assert summary["whole_length_mm"] == pytest.approx(6, abs=0.01)
    assert [rates[name]["percent"] for name in ("broken", "yellow", "chalky")] == [20, 10, 7.5]
    # This rate is no count, but a ratio of segmented areas: 3 grains of length 50, in a total length of 1840.
    assert rates["chalkiness_degree"]["percent"] == pytest.approx(100 * 150 / 1840, abs=0.5)
    assert all(rate["low_95"] < rate["percent"] < rate["high_95"] for rate in rates.values())
    assert (rates["broken"]["low_95"], rates["broken"]["high_95"]) == pytest.approx((10.5, 34.757), abs=0.01)
    assert summary["passed"] is expected_passed
    assert rates["broken"]["certain"] is expected_certain


def test_compute_wilson_interval_is_not_empty_at_zero():
    assert compute_wilson_interval(0, 100) == pytest.approx((0, 0.037), abs=1e-3)


@pytest.mark.parametrize("magnifications", [(1, 1, 1), (1, 1.7, 0.8)])
@pytest.mark.parametrize(
    "lengths_by_image",
    [
        [[WHOLE] * 15 + [HALF] * 5] * 3,
        [[WHOLE] * 20, [WHOLE] * 25, [HALF] * 15],
        [[WHOLE] * 40 + [HALF] * 12, [WHOLE, WHOLE, HALF], [WHOLE] * 3 + [HALF] * 2],
    ],
)
def test_broken_rate_is_invariant_to_magnification_and_split(run_job, lengths_by_image, magnifications):
    scenes = dict(enumerate(map(draw_grains, lengths_by_image, magnifications, strict=True)))

    broken_rate = run_job("job: rice", scenes).summary["rates"]["broken"]

    assert broken_rate["percent"] == 25
    assert broken_rate["percent_by_area"] == pytest.approx(100 / 7, abs=0.05)


@pytest.mark.parametrize("whole_count", [1, 2, 5, 9, 10, 11, 15])
def test_broken_rate_of_mostly_broken_lot_is_exact_or_absent(run_job, whole_count):
    scene = draw_grains([WHOLE] * whole_count + [HALF] * (100 - whole_count))

    summary = run_job("job: rice\nlimits: {broken: 20}", {"a": scene}, "--mm-per-px", 0.1).summary

    actual_percent = summary["rates"]["broken"]["percent"]
    if actual_percent is None:
        assert whole_count <= 10
        assert "too few" in summary["verdict"]
    else:
        assert actual_percent == 100 - whole_count
    assert summary["passed"] is False


def test_broken_rate_of_only_halves_requires_whole_length(run_job):
    image, labels = draw_grains([WHOLE] * 20)
    halves = [Mask.from_polygons([mask.polygons[0][24:73]], *image.shape[:2]) for mask in labels.masks]
    scenes = {"a": (image, replace(labels, masks=halves))}

    assert "blunt end" in run_job("job: rice", scenes, "--mm-per-px", 0.1).summary["verdict"]
    assert "100.0% broken" in run_job("job: rice\nwhole_length: 6", scenes, "--mm-per-px", 0.1).summary["verdict"]
    # Without a scale, the length is 6 px.
    assert "does not fit" in run_job("job: rice\nwhole_length: 6", scenes).summary["verdict"]


def test_limit_applies_to_rate_by_area(run_job):
    """The rate is 25% by count, and 14% by area."""
    outputs = run_job("job: rice\nlimits: {broken: 20}", {"a": draw_grains([WHOLE] * 15 + [HALF] * 5)})

    assert outputs.summary["passed"] is True


@pytest.mark.parametrize(("stride", "area_fraction"), [(4, 0.6), (1, 0.55), (2, 0.3), (4, 1.0)])
def test_grade_colors_is_invariant_to_exposure(grains_predictor, stride, area_fraction):
    image, labels = draw_grains([WHOLE] * 20, color=(150, 168, 172))
    draw_chalky_cores(image, labels.masks[::stride], area_fraction)
    inspector = d2agri.Inspector(grains_predictor, "rice")

    mean_yellowness = []
    for gain in (0.6, 1.15):
        rows = inspector((image * gain).astype(np.uint8)).rows
        assert np.mean([row["chalky_share"] for row in rows]) == pytest.approx(area_fraction / stride, rel=0.15)
        mean_yellowness.append(np.mean([row["yellowness"] for row in rows]))
    assert mean_yellowness[0] == pytest.approx(mean_yellowness[1], abs=1.2)


def test_grade_colors_finds_no_chalk_under_uneven_lighting(run_job):
    image, labels = draw_grains([WHOLE] * 50)
    gains = np.linspace(0.7, 1.2, image.shape[1])[:, None]

    outputs = run_job("job: rice", {"a": ((image * gains).astype(np.uint8), labels)})

    assert outputs.summary["rates"]["chalkiness_degree"]["percent"] == 0


@pytest.mark.parametrize(
    ("color", "background", "expected_flag", "rate"),
    [
        ((248, 250, 252), DARK_BACKGROUND, "overexposed", "chalky"),
        ((16, 20, 22), (0, 0, 0), "too_dark", "chalky"),
        ((110, 120, 125), (245, 245, 245), "light_ground", "chalky"),
        ((90, 160, 190), (45, 80, 95), "colour_cast", "yellow"),
        ((200, 160, 130), DARK_BACKGROUND, "colour_cast", "yellow"),
        ((170, 170, 170), DARK_BACKGROUND, "no_colour", "yellow"),
    ],
)
def test_aggregate_sample_does_not_pass_on_unreliable_color(run_job, color, background, expected_flag, rate):
    image, labels = draw_grains([WHOLE] * 10, color=color, background=background)
    if expected_flag == "no_colour":
        image = image[:, :, [1, 1, 1]]  # the noise differs between the channels
    scenes = {"a": (image, labels)}

    outputs = run_job(f"job: rice\nlimits: {{{rate}: 50}}", scenes)

    assert all(expected_flag in row["flags"] and not row[rate] for row in outputs.objects)
    assert outputs.summary["passed"] is False
    assert expected_flag in outputs.summary["verdict"]
    assert run_job("job: rice\nlimits: {broken: 50}", scenes).summary["passed"] is True
