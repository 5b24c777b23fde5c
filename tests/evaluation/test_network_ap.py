"""`train_net.py --eval-only` and `d2agri table` score a network without d2agri's post-processing."""

import json

import numpy as np
import pytest
from detectron2.engine import DefaultPredictor, default_argument_parser

import d2agri
import train_net
from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.model_file import build_detector, save_model
from d2agri.data.dataset import read_dataset
from d2agri.data.rle import decode_rle
from d2agri.evaluation.metrics import compute_box_and_mask_ap
from d2agri.io.images import read_image
from d2agri.modeling import read_config
from d2agri.workflows.model_comparison import measure_network_accuracy

# Few detections, from random weights on the CPU.
STOCK_OVERRIDES = [
    *("MODEL.DEVICE", "cpu"),
    *("MODEL.ROI_HEADS.NUM_CLASSES", "2"),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", "20"),
    *("TEST.DETECTIONS_PER_IMAGE", "5"),
]


@pytest.fixture(autouse=True)
def forbid_postprocessing(trained_run_directory, monkeypatch):
    """Fail if a step runs. The trained model's AP is 100 with or without them, so its AP would not show that."""

    def fail_test(*arguments):
        pytest.fail("A post-processing step ran.")

    for step in ("search_input_scale", "detect_tiled", "refine_contours"):
        monkeypatch.setattr(f"d2agri.inference.predictor.{step}", fail_test)
    for step in ("pool_class_scores", "suppress_duplicates"):
        monkeypatch.setattr(f"d2agri.inference.postprocessing.{step}", fail_test)


def run_eval_only(config_file, overrides, dataset_directory, output_directory):
    overrides = [*overrides, "DATASETS.TEST", dataset_directory, "OUTPUT_DIR", output_directory]
    arguments = ["--config-file", config_file, "--eval-only", *overrides]
    train_net.main(default_argument_parser().parse_args(map(str, arguments)))


def compute_network_ap(model_path, dataset, exact):
    """Score the backend's output directly."""
    backend = d2agri.load(model_path, "cpu", exact=exact).backend
    samples = dataset.with_classes(backend.class_names).samples
    predictions = [backend(read_image(sample.image_source), (128, 128), 0, 1) for sample in samples]
    return compute_box_and_mask_ap(samples, predictions, masks=True)


def test_eval_only_scores_the_predictions_of_stock_detectron2(two_image_dataset, small_model_overrides, tmp_path):
    overrides = small_model_overrides("pecan") + STOCK_OVERRIDES
    cfg = read_config("stock/mask_rcnn", overrides)
    cfg.MODEL.CLASS_NAMES = ["coin", "nut"]
    cfg.MODEL.WEIGHTS = ""
    model_path = tmp_path / "model.safetensors"
    save_model(model_path, cfg, ModelMetadata(pools_classes=True), build_detector(cfg).state_dict())
    cfg.MODEL.WEIGHTS = str(model_path)
    expected = DefaultPredictor(cfg)(read_image(two_image_dataset / "0.png"))["instances"]

    run_eval_only("stock/mask_rcnn", [*overrides, "MODEL.WEIGHTS", model_path], two_image_dataset, tmp_path)

    results = json.loads((tmp_path / "inference/coco_instances_results.json").read_text())
    actual = [result for result in results if result["image_id"] == 1]
    assert len(actual) == len(expected) == 5
    assert [result["score"] for result in actual] == pytest.approx(expected.scores.tolist(), abs=1e-5)
    expected_areas = expected.pred_masks.sum(dim=(1, 2)).numpy()
    actual_areas = np.array([decode_rle(result["segmentation"]).area for result in actual])
    assert expected_areas.any()
    assert actual_areas == pytest.approx(expected_areas, abs=1)


def test_eval_only_reports_the_ap_of_the_network(trained_run_directory, two_image_dataset, tmp_path, capsys):
    model_path = trained_run_directory / "model.safetensors"
    expected = compute_network_ap(model_path, read_dataset(two_image_dataset), exact=True)

    overrides = ["MODEL.WEIGHTS", model_path, "MODEL.DEVICE", "cpu"]
    run_eval_only(trained_run_directory / "config.yaml", overrides, two_image_dataset, tmp_path)

    actual = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert actual["bbox"]["AP"] == pytest.approx(expected["box"]["ap"])
    assert actual["segm"]["AP"] == pytest.approx(expected["mask"]["ap"])


def test_measure_network_accuracy_reports_the_ap_of_the_network(trained_run_directory, two_image_dataset):
    dataset = read_dataset(two_image_dataset)
    expected = compute_network_ap(trained_run_directory, dataset, exact=False)

    actual = measure_network_accuracy(trained_run_directory, "cpu", dataset)

    assert actual["box_ap"] == expected["box"]["ap"]
    assert actual["mask_ap"] == expected["mask"]["ap"]
