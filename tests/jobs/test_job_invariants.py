"""Properties that hold for several jobs."""

import copy
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from d2agri import Detections, Mask
from d2agri.calibration.scale import FixedScale, ReferenceScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import ImageWithMetadata
from d2agri.jobs import JOBS
from d2agri.jobs.base import SampleData
from d2agri.jobs.decisions import DecisionState, apply_decisions
from d2agri.pipeline.aggregation import aggregate_standalone_image
from d2agri.pipeline.inspector import LabelInspector


def make_elongated_objects(class_name):
    return [SyntheticObject(class_name, 60 + 110 * index, 60, 92, 44, 45) for index in range(4)]


def compute_verdict(job, result):
    _, decisions = job.make_decisions(DecisionState(), result)
    (result,) = apply_decisions([result], decisions)
    decisions_by_number = {decision.number: decision for decision in decisions}
    return job.aggregate_sample(SampleData(result.instances, [result], decisions_by_number))


@pytest.mark.parametrize(
    ("settings", "column", "expected_value"),
    [
        ("job: pecan", "grade", "recirculate"),
        ("job: rice\nlimits: {broken: 50}", "broken", ""),
        ("job: filter_bag\ndiameters_mm: {nut: 36}", "within_tolerance", ""),
    ],
)
def test_grade_instances_gives_no_grade_to_box_without_mask(run_job, settings, column, expected_value):
    image, labels = draw_scene(make_elongated_objects("nut"), 400, 600)

    outputs = run_job(settings, {"a": (image, replace(labels, masks=[None] * 4))}, "--mm-per-px", 0.5)

    assert {(row["flags"], row[column]) for row in outputs.objects} == {("box_only", expected_value)}
    assert not outputs.summary["passed"]


@pytest.mark.parametrize("job_name", JOBS)
def test_job_gives_finite_values_for_random_masks_and_images(job_name):
    rng = np.random.default_rng(0)
    inspector = LabelInspector(["ripe", "coin"], job_name, FixedScale(0.1))
    for trial in range(40):
        height, width = rng.integers(1, 40, 2)
        blur_size = trial % 9 + 1
        noise_maps = [cv2.blur(rng.random((height, width)), (blur_size, blur_size)) for _ in range(4)]
        masks = [Mask(noise > np.quantile(noise, rng.random())).translate(4, 4) for noise in noise_maps]
        boxes = [mask.box for mask in masks]
        labels = Detections.from_arrays(boxes, [0, 0, 0, 1], inspector.class_names, height + 9, width + 9, masks=masks)
        image = ImageWithMetadata(rng.integers(0, 255, (height + 9, width + 9, 3), np.uint8))
        scale = ReferenceScale("coin", 23) if trial % 2 else None

        result = inspector.inspect("a", None, image, labels, scale)

        rows = aggregate_standalone_image(result, inspector.job).rows
        figures = compute_verdict(inspector.job, result).figures
        assert json.dumps([rows, figures], allow_nan=False, default=np.generic.item)


@pytest.mark.parametrize("job_name", JOBS)
def test_aggregation_modifies_neither_job_nor_result(job_name):
    inspector = LabelInspector(["ripe"], job_name, FixedScale(0.5))
    job_attributes = copy.deepcopy(vars(inspector.job))
    image, labels = draw_scene(make_elongated_objects("ripe"), 120, 460)
    result = inspector.inspect("a.png", None, ImageWithMetadata(image), labels)
    original_instances = copy.deepcopy(result.instances)

    expected = aggregate_standalone_image(result, inspector.job)
    actual = aggregate_standalone_image(result, inspector.job)

    assert len(actual.rows) == 4
    assert actual.rows == expected.rows
    assert result.instances == original_instances
    assert vars(inspector.job) == job_attributes
