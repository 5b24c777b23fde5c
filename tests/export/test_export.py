import json
import shutil

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import d2agri
from d2agri import InputError
from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.model_file import build_detector, save_model
from d2agri.config.loading import apply_overrides, read_config
from d2agri.export.verification import generate_test_images, verify_export
from d2agri.inference.backends.onnx_backend import OnnxBackend
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY
from d2agri.workflows import onnx_export

# `pecan` is exported with trained weights, and `rice` is the architecture of the bundled model.
UNTRAINED_CONFIG_NAMES = [
    "seedling",
    "tomato",
    "filter_bag",
    "pecan/paper",
    "rice/paper",
    "seedling/paper",
    "tomato/paper",
    "filter_bag/paper",
]
# Tracing time grows with the number of layers, so these reduce the pyramid levels and the repeated blocks. The test of
# the tutorial exports a model with all levels.
SHALLOW_MODEL_OVERRIDES = {
    "ProduceRCNN": "MODEL.RPN.IN_FEATURES ['p3','p4'] MODEL.ROI_HEADS.IN_FEATURES ['p3','p4']",
    "YOLACT": "MODEL.YOLACT.IN_FEATURES ['p3','p4']",
    "YOLOv3": "MODEL.DARKNET.BLOCKS [1,2,1,1,1]",
}


@pytest.fixture(scope="module")
def export_directory(create_shared_directory, trained_run_directory, two_image_dataset):
    """A directory with the trained model's `model.onnx`, and the result of `export` as `report.json`."""

    def export_model(directory):
        report = onnx_export.export(trained_run_directory, directory / "model.onnx", two_image_dataset)
        (directory / "report.json").write_text(json.dumps(report))

    return create_shared_directory("exported", export_model)


@pytest.fixture
def onnx_path(export_directory):
    return export_directory / "model.onnx"


def generate_perturbed_weights(cfg):
    """Add noise to the initial weights, whose zero offsets and nearly tied scores would hide export errors."""
    torch.manual_seed(0)
    weights = {}
    for name, weight in build_detector(cfg).state_dict().items():
        if weight.ndim > 1:
            weight = weight + 0.03 * torch.randn_like(weight)
        weights[name] = weight
    return weights


@pytest.mark.parametrize("config_name", UNTRAINED_CONFIG_NAMES)
def test_export_uses_only_standard_operators(config_name, small_model_overrides, tmp_path):
    overrides = [*small_model_overrides(config_name), "TEST.DETECTIONS_PER_IMAGE", "40", "MODEL.DEVICE", "cpu"]
    cfg = read_config(config_name, overrides)
    cfg.MODEL.CLASS_NAMES = ["a", "b"]
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = cfg.MODEL.ANCHOR_GENERATOR.SIZES[:2]
    apply_overrides(cfg, SHALLOW_MODEL_OVERRIDES[cfg.MODEL.META_ARCHITECTURE].split())
    if config_name == "filter_bag":
        # Trace the real backbone once. `seedling` and `tomato` use the same MobileNet, without the deformable layer.
        cfg.MODEL.TIMM.NAME = read_config(config_name).MODEL.TIMM.NAME
        cfg.MODEL.TIMM.ARGS.clear()
    save_model(tmp_path / "model.safetensors", cfg, ModelMetadata(), generate_perturbed_weights(cfg))

    compared_counts = onnx_export.export(tmp_path, tmp_path / "model.onnx")["compared"]
    assert compared_counts["none"] == 0
    assert compared_counts["one"] == 1
    assert compared_counts["many"] >= 10
    onnx_model = onnx.load(tmp_path / "model.onnx")
    assert [opset.domain for opset in onnx_model.opset_import] == [""]
    assert not onnx_model.functions


def test_export_preserves_ap(export_directory):
    report = json.loads((export_directory / "report.json").read_text())
    expected_ap, actual_ap = (version["AP"] for version in report["versions"])
    assert expected_ap > 60
    assert actual_ap == pytest.approx(expected_ap, abs=0.3)


def test_export_stores_no_source_path(onnx_path):
    content = onnx_path.read_bytes()
    assert b"site-packages" not in content
    assert b".py" not in content


def test_exported_model_runs_in_plain_onnx_runtime(onnx_path, two_image_dataset):
    session = onnxruntime.InferenceSession(onnx_path)
    classes, masks = session.run(["classes", "masks"], {"photo": cv2.imread(str(two_image_dataset / "0.png"))})
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    assert sorted(class_names[index] for index in classes) == ["coin", "nut", "nut"]
    assert len(masks) == 3


def test_exported_model_retries_with_higher_detection_limit(onnx_path, two_image_dataset):
    predictor = d2agri.load(onnx_path)
    predictor.backend.max_detections = 1
    detections = predictor(two_image_dataset / "0.png")
    assert len(detections) == 3
    assert detections.reached_limit
    assert len(predictor(np.zeros((1, 1, 3), np.uint8))) == 0


def test_export_int8_reports_ap_on_unlabeled_images(
    trained_run_directory, two_image_dataset, onnx_path, tmp_path, run_cli, monkeypatch
):
    # Reuse the graph that was traced from the same model, without the checksum that `export` appended.
    float_model = onnx.load(onnx_path)
    assert float_model.metadata_props.pop().key == "sha256"
    monkeypatch.setattr(onnx_export, "convert_to_onnx", lambda model, cfg, metadata: float_model)

    image_directory = shutil.copytree(two_image_dataset, tmp_path / "images", ignore=shutil.ignore_patterns("*.json"))
    int8_path = tmp_path / "int8.onnx"
    result = run_cli("export", trained_run_directory, "--int8", "--photos", image_directory, "--out", int8_path)
    assert "original's results" in result.stdout
    assert "ONNX, int8: AP" in result.stdout
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(int8_path).graph.node}
    assert len(d2agri.load(int8_path)(image_directory / "0.png")) == 3


def test_export_does_not_overwrite_other_file(trained_run_directory, onnx_path, tmp_path):
    other_path = tmp_path / "other.onnx"
    other_path.write_bytes(onnx_path.read_bytes()[:5000])
    with pytest.raises(InputError, match="would be overwritten"):
        onnx_export.export(trained_run_directory, other_path)


def test_verify_export_rejects_different_masks(trained_run_directory, onnx_path, two_image_dataset):
    original = d2agri.load(trained_run_directory, "cpu", min_score=0, exact=True)
    backend = OnnxBackend(onnx_path)
    backend.score_floor = 0
    backend.mask_threshold = 3.0
    with pytest.raises(InputError, match="differs from the original"):
        verify_export(original, backend, [cv2.imread(str(two_image_dataset / "0.png"))])


def test_bundled_onnx_file_matches_bundled_model_file():
    original = d2agri.load(BUNDLED_MODEL_DIRECTORY / "grains.safetensors", "cpu", min_score=0, exact=True)
    exported = d2agri.load("grains", "cpu", min_score=0)
    assert verify_export(original, exported.backend, generate_test_images())["many"] >= 30


def test_bundled_files_take_at_most_30_mb():
    assert sum(path.stat().st_size for path in BUNDLED_MODEL_DIRECTORY.iterdir()) <= 30e6


def test_load_rejects_onnx_file_with_flipped_bit(onnx_path, tmp_path):
    for source_path in (onnx_path, BUNDLED_MODEL_DIRECTORY / "grains.onnx"):
        initializers = onnx.load(source_path).graph.initializer
        largest_weight_bytes = max((initializer.raw_data for initializer in initializers), key=len)
        content = bytearray(source_path.read_bytes())
        content[content.index(largest_weight_bytes)] ^= 1
        (tmp_path / "corrupt.onnx").write_bytes(content)
        with pytest.raises(InputError, match="weights are damaged"):
            d2agri.load(tmp_path / "corrupt.onnx")


def test_load_rejects_invalid_onnx_file(onnx_path, tmp_path):
    for content in (b"", b"text", onnx_path.read_bytes()[:5000]):
        (tmp_path / "invalid.onnx").write_bytes(content)
        with pytest.raises(InputError, match="not a valid model"):
            d2agri.load(tmp_path / "invalid.onnx")
