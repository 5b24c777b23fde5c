"""The whole pipeline: its arguments, the issues that it reports, and its invariance to changes of the input."""

import doctest
from dataclasses import FrozenInstanceError, replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

import d2agri
from d2agri import Detections, InputError
from d2agri.calibration.scale import FixedScale
from d2agri.checkpoint.metadata import RelativeSizes
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, scatter_objects
from d2agri.io.images import write_image
from d2agri.issues import Issue, IssueCode
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.pipeline import inspector as inspector_module
from d2agri.workflows import inspection

GRAIN = SyntheticObject("grain", 0, 0, 30, 14, 0, (170, 180, 185), "plain")
GRAIN_SPACING = 6


def draw_rice_image(seed, whole_count=12, broken_count=4, magnification=1, image_size=256):
    """Scatter enlarged grains, and draw them at their true size, so that none touch."""
    lengths = [40] * whole_count + [22] * broken_count
    padded_grains = [
        replace(GRAIN, length=magnification * length + GRAIN_SPACING, width=magnification * 14 + GRAIN_SPACING)
        for length in lengths
    ]
    padded_grains = scatter_objects(padded_grains, image_size, image_size, np.random.default_rng(seed))
    grains = [
        replace(grain, length=grain.length - GRAIN_SPACING, width=grain.width - GRAIN_SPACING)
        for grain in padded_grains
    ]
    image, _ = draw_scene(grains, image_size, image_size)
    return image


@pytest.fixture
def predict_rice(monkeypatch, make_threshold_predictor, tmp_path, read_output):
    """Run `predict` with the rice job on files, each given as an image or as bytes."""
    run_numbers = count()

    def run(files, predictor=None):
        monkeypatch.setattr(inspection, "load", Mock(return_value=predictor or make_threshold_predictor()))
        directory = tmp_path / str(next(run_numbers))
        (directory / "in").mkdir(parents=True)
        for name, content in files.items():
            if isinstance(content, bytes):
                (directory / "in" / name).write_bytes(content)
            else:
                write_image(directory / "in" / name, content)
        settings_path = directory / "job.yaml"
        settings_path.write_text("job: rice\nlimits: {broken: 50}")
        summary = inspection.predict("grains", [directory / "in"], directory / "out", str(settings_path))
        return SimpleNamespace(
            summary=summary,
            objects=read_output(directory / "out/objects.csv"),
            photos=read_output(directory / "out/photos.csv"),
        )

    return run


def test_inspector_docstring_example_passes():
    assert doctest.testmod(inspector_module) == (0, 3)


def test_inspector_returns_rows_of_objects_csv(predict_rice, make_threshold_predictor):
    outputs = predict_rice({"photo.png": draw_rice_image(0)})

    result = d2agri.Inspector(make_threshold_predictor(), "rice")(draw_rice_image(0))

    assert result.problem is None
    assert result.issue_codes is None
    assert len(result.detections) == 16
    assert result.rows[0].keys() == outputs.objects[0].keys()
    assert [str(row["broken"]).lower() for row in result.rows] == [row["broken"] for row in outputs.objects]
    expected_mean = np.mean([row["length_px"] for row in result.rows])
    (image_row,) = outputs.photos
    assert float(image_row["length_px_mean"]) == pytest.approx(expected_mean, abs=1e-3)
    assert outputs.summary["passed"] is True
    assert outputs.summary["learned"]["min_score"] == 0.5
    assert outputs.summary["scale_by_photo"] == {"photo.png": {"mm_per_px": None, "input_scale": 1}}


def test_inspector_returns_immutable_result(make_threshold_predictor):
    result = d2agri.Inspector(make_threshold_predictor())(draw_rice_image(0))

    with pytest.raises(FrozenInstanceError):
        result.issues = ()
    with pytest.raises(FrozenInstanceError):
        result.instances[0].class_name = "other"


@pytest.mark.parametrize(
    "option", [{"min_score": 0.9}, {"min_score": 0}, {"device": "cpu"}, {"exact": True}, {"refine": False}]
)
def test_inspector_rejects_load_option_with_loaded_model(make_threshold_predictor, option):
    (name,) = option
    with pytest.raises(InputError, match=f"{name} cannot be combined with a loaded model"):
        d2agri.Inspector(make_threshold_predictor(), **option)


def test_inspector_passes_load_options_to_load(monkeypatch, make_threshold_predictor):
    load = Mock(return_value=make_threshold_predictor())
    monkeypatch.setattr(inspector_module, "load", load)

    d2agri.Inspector("model.onnx", device="cpu", min_score=0.9, exact=True, refine=False)

    load.assert_called_once_with("model.onnx", "cpu", 0.9, True, refine=False)


@pytest.mark.parametrize(
    "option",
    [
        {"mm_per_px": 0.1},
        {"reference": "coin=23"},
        {"calibration": "calibration.json"},
        {"ignore_dpi": True},
        {"dpi": 300},
        {"sheet": True},
    ],
)
def test_inspector_rejects_scale_option_with_scale(make_threshold_predictor, option):
    (name,) = option
    with pytest.raises(InputError, match=f"{name} cannot be combined with scale"):
        d2agri.Inspector(make_threshold_predictor(), scale=FixedScale(1), **option)


@pytest.mark.parametrize(
    ("name", "content", "expected_verdict", "expected_codes"),
    [
        ("b.jpg", b"not an image", "1 of 2 inputs could not be read", "unreadable"),
        ("b.mp4", b"", "1 of 2 inputs could not be read", "unreadable"),
        ("b.CR2", b"II*", "1 of 2 inputs could not be read", "unreadable"),
        ("b.png", np.full((256, 256, 3), 40, np.uint8), "1 of 2 inputs gave no objects", ""),
    ],
)
def test_predict_does_not_pass_with_unreadable_or_empty_input(
    predict_rice, name, content, expected_verdict, expected_codes
):
    outputs = predict_rice({"a.png": draw_rice_image(0), name: content})

    assert outputs.summary["passed"] is False
    assert outputs.summary["verdict"].startswith(expected_verdict)
    assert [row["issue_codes"] for row in outputs.photos] == ["", expected_codes]
    assert len(outputs.objects) == 16


def test_predict_lists_skipped_files(predict_rice):
    summary = predict_rice({"a.png": draw_rice_image(0), "a.CR2": b"II*", "scan.pdf": b"%PDF"}).summary

    assert summary["skipped"] == ["a.CR2", "scan.pdf"]
    assert "scan.pdf" in summary["notes"][0]
    assert summary["passed"] is True


def test_inspector_reports_nothing_found_only_if_image_has_content(make_threshold_predictor):
    inspector = d2agri.Inspector(make_threshold_predictor())
    blank_image, _ = draw_scene([], 256, 256)
    # The threshold predictor detects only objects with a bright red channel.
    blue_object_image, _ = draw_scene([SyntheticObject("nut", 128, 128, 60, 40, 0, (200, 60, 60))], 256, 256)

    assert inspector(blank_image).problem is None
    assert inspector(blank_image // 4).problem is None
    result = inspector(blue_object_image)
    assert result.issues == (Issue(IssueCode.NOTHING_FOUND),)
    assert "nothing was found" in result.problem


def test_inspector_does_not_reclassify_undersized_part_if_job_checks_sizes(make_threshold_predictor, tmp_path):
    """The third bag is a dn160 with the size of a dn130. It is detected under both classes."""
    bags = [SyntheticObject("", x, 100, size, size) for x, size in [(100, 160), (300, 160), (500, 131), (500, 131)]]
    image, labels = draw_scene(bags, 200, 600)
    predictor = make_threshold_predictor(relative_sizes=RelativeSizes(tuple(np.log([130, 160])), 0.01))
    predictor.class_names = ("dn130", "dn160")
    scores = [0.99, 0.99, 0.9, 0.05]
    candidates = Detections.from_arrays(
        labels.boxes, [1, 1, 1, 0], predictor.class_names, 200, 600, scores, labels.masks
    )
    predictor.detect_candidates = Mock(return_value=candidates)
    settings_path = tmp_path / "job.yaml"
    settings_path.write_text("job: filter_bag\ndiameters_mm: {dn130: 130, dn160: 160}")

    checked_rows = d2agri.Inspector(predictor, settings_path, mm_per_px=1)(image).rows
    counted_rows = d2agri.Inspector(predictor)(image).rows

    expected = [("dn160", True), ("dn160", True), ("dn160", False)]
    assert [(row["type"], row["within_tolerance"]) for row in checked_rows] == expected
    assert [row["flags"] for row in counted_rows] == ["", "", "class_from_size"]


def test_inspector_flags_sizes_of_model_trained_on_boxes(make_threshold_predictor):
    result = d2agri.Inspector(make_threshold_predictor(from_boxes=True))(draw_rice_image(0))

    assert {row["flags"] for row in result.rows} == {"box_only"}


def rotate_by_30_degrees(image):
    matrix = cv2.getRotationMatrix2D((192, 192), 30, 1) + np.array([[0, 0, 80], [0, 0, 80]])
    return cv2.warpAffine(image, matrix, (544, 544), borderValue=np.median(image, (0, 1)).tolist())


def generate_transformed_images(image):
    """Yield each transform's name, its output, and its magnification."""
    yield "rotated by 90 degrees", np.rot90(image), 1
    yield "rotated by 30 degrees", rotate_by_30_degrees(image), 1
    yield "flipped", image[:, ::-1], 1
    yield "upscaled", cv2.resize(image, None, fx=1.7, fy=1.7, interpolation=cv2.INTER_CUBIC), 1.7
    yield "downscaled", cv2.resize(image, None, fx=0.625, fy=0.625, interpolation=cv2.INTER_AREA), 0.625
    yield "darkened", (image * 0.7).astype(np.uint8), 1
    yield "brightened", (image * 1.15).astype(np.uint8), 1


@pytest.mark.parametrize("seed", range(2))
def test_inspector_is_invariant_to_rotation_flip_scale_and_exposure(grains_predictor, seed):
    def inspect_rice(image, magnification):
        return d2agri.Inspector(grains_predictor, "rice", mm_per_px=0.1 / magnification)(image).rows

    def compute_mean(rows, column):
        return np.mean([row[column] for row in rows])

    image = draw_rice_image(seed, magnification=1.5, image_size=384)
    expected = inspect_rice(image, 1)
    for name, transformed_image, magnification in generate_transformed_images(image):
        actual = inspect_rice(transformed_image, magnification)

        assert len(actual) == 16, name
        assert sum(row["broken"] for row in actual) == 4, name
        assert sum(row["yellow"] for row in actual) == 0, name
        for column in ("length_mm", "width_mm"):
            assert compute_mean(actual, column) == pytest.approx(compute_mean(expected, column), rel=0.03), name
        expected_chalk = compute_mean(expected, "chalky_share")
        assert compute_mean(actual, "chalky_share") == pytest.approx(expected_chalk, abs=0.02), name


@pytest.mark.parametrize("seed", range(3))
def test_predict_is_invariant_to_order_and_split_of_images(predict_rice, make_threshold_predictor, seed):
    images = [draw_rice_image(10 * seed + index, 10 - 2 * index, 2 + index) for index in range(3)]
    names = ["0.png", "1.png", "2.png"]

    expected = predict_rice(dict(zip(names, images, strict=True))).summary
    reversed_summary = predict_rice(dict(zip(names, reversed(images), strict=True))).summary
    concatenated_summary = predict_rice({"all.png": np.hstack(images)}, make_threshold_predictor(768)).summary

    for actual in (expected, reversed_summary, concatenated_summary):
        assert actual["objects"] == 33
        assert actual["passed"] is True
        assert actual["rates"]["broken"] == pytest.approx(expected["rates"]["broken"], abs=0.1)
        assert actual["sizes"]["length_px"]["mean"] == pytest.approx(expected["sizes"]["length_px"]["mean"], rel=1e-3)


def test_manual_lists_each_quality_flag(request):
    manual = (request.config.rootpath / "docs/measuring.md").read_text()

    assert [flag for flag in QualityFlag if f"| `{flag}` |" not in manual] == []


def test_inspector_with_one_setup_reuses_input_scale_until_objects_change(make_threshold_predictor):
    predictor = make_threshold_predictor()
    predictor.choose_scale = Mock(wraps=predictor.choose_scale)
    inspector = d2agri.Inspector(predictor, one_setup=True)

    assert [len(inspector(draw_rice_image(seed)).rows) for seed in range(3)] == [16, 16, 16]
    assert predictor.choose_scale.call_count == 1

    large_object_image, _ = draw_scene([replace(GRAIN, x=128, y=128, length=90, width=70)], 256, 256)
    assert len(inspector(large_object_image).rows) == 1
    assert predictor.choose_scale.call_count == 2
