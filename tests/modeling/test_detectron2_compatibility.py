"""Tests of d2agri with Detectron2's classes, configs, command line and weight files."""

import ast
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer, default_argument_parser
from detectron2.modeling import build_model
from detectron2.structures import BoxMode

import d2agri
import train_net
from d2agri import InputError
from d2agri.checkpoint.model_file import load_model, read_model
from d2agri.checkpoint.model_zoo import read_weights
from d2agri.data.dataset import read_dataset
from d2agri.data.loader import BatchDataset
from d2agri.engine.initial_weights import build_initial_model
from d2agri.modeling import add_config, read_config
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY, CONFIG_DIRECTORY
from d2agri.utils.progress import NULL_PROGRESS
from tests.modeling.helpers import CONFIG_NAMES

ZOO_MASK_RCNN_CONFIG = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
ZOO_RETINANET_CONFIG = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
SMALL_HEAD_OVERRIDES = [
    *("MODEL.DEVICE", "cpu"),
    *("MODEL.FPN.OUT_CHANNELS", "16"),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", "16"),
    *("MODEL.ROI_MASK_HEAD.CONV_DIM", "8"),
]


def load_with_detectron2(config_path):
    """Read a config with Detectron2's API, as a user's script would."""
    cfg = get_cfg()
    add_config(cfg)
    cfg.merge_from_file(str(config_path))
    cfg.MODEL.DEVICE = "cpu"
    return cfg


def run_train_net(*arguments):
    train_net.main(default_argument_parser().parse_args([str(argument) for argument in arguments]))


def test_default_predictor_loads_a_run_and_matches_d2agri(trained_run_directory, two_image_dataset):
    cfg = load_with_detectron2(trained_run_directory / "config.yaml")
    cfg.MODEL.WEIGHTS = str(trained_run_directory / "model.safetensors")
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.5
    image = cv2.imread(str(two_image_dataset / "0.png"))

    actual = DefaultPredictor(cfg)(image)["instances"]

    expected = d2agri.load(trained_run_directory, exact=True)(image)
    assert len(actual) == 3
    assert actual.scores.min() > 0.5
    np.testing.assert_allclose(np.sort(actual.pred_boxes.tensor, axis=0), np.sort(expected.boxes, axis=0), atol=0.1)


def test_produce_rcnn_inference_predicts_masks_for_given_boxes(two_image_dataset):
    model, _, _ = load_model(BUNDLED_MODEL_DIRECTORY / "grains.safetensors", "cpu")
    image = cv2.imread(str(two_image_dataset / "0.png"), cv2.IMREAD_COLOR_RGB)
    batched_inputs = [{"image": torch.from_numpy(image).permute(2, 0, 1), "height": 256, "width": 256}]

    instances = model.inference(batched_inputs)[0]["instances"]
    assert (instances.scores > 0.5).sum() == 3
    (raw_instances,) = model.inference(batched_inputs, do_postprocess=False)
    assert raw_instances.pred_masks.shape[1:] == (1, 28, 28)

    expected_masks = instances.pred_masks[:3]
    actual_masks = model.inference(batched_inputs, [raw_instances[:3]])[0]["instances"].pred_masks
    mask_iou = (actual_masks & expected_masks).sum(dim=(1, 2)) / (actual_masks | expected_masks).sum(dim=(1, 2))
    assert (mask_iou > 0.93).all()
    assert len(model.inference(batched_inputs, [raw_instances[:0]])[0]["instances"]) == 0


@pytest.fixture(scope="module")
def registered_dataset_name(two_image_dataset):
    """The name of a dataset in `DatasetCatalog`, with one image and one object."""
    name = "one_triangle"
    annotation = {
        "bbox": [20, 20, 60, 50],
        "bbox_mode": BoxMode.XYXY_ABS,
        "category_id": 0,
        "segmentation": [[20, 20, 60, 20, 40, 50]],
    }
    DatasetCatalog.register(
        name, lambda: [{"file_name": str(two_image_dataset / "0.png"), "annotations": [annotation]}]
    )
    yield name
    DatasetCatalog.remove(name)


def apply_model_overrides(cfg, overrides):
    """Apply only the overrides that resize the network, so that the config's derived keys remain 0."""
    prefixes = ("MODEL.TIMM", "MODEL.FPN", "MODEL.DARKNET", "MODEL.YOL", "MODEL.ROI")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        if key == "MODEL.TIMM.ARGS":
            cfg.MODEL.TIMM.ARGS.update(ast.literal_eval(value))
        elif key.startswith(prefixes):
            cfg.merge_from_list([key, value])


# An ablation differs from its paper's config only in the model, which test_configs.py trains on the same input format.
@pytest.mark.parametrize("config_name", [*(name for name in CONFIG_NAMES if "ablation" not in name), "stock/mask_rcnn"])
def test_default_trainer_updates_the_weights(config_name, registered_dataset_name, small_model_overrides, tmp_path):
    cfg = load_with_detectron2(CONFIG_DIRECTORY / f"{config_name}.yaml")
    apply_model_overrides(cfg, small_model_overrides(config_name.removesuffix("/fast")))
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 1
    cfg.DATASETS.TRAIN = (registered_dataset_name,)
    cfg.DATALOADER.NUM_WORKERS = 0
    cfg.INPUT.MIN_SIZE_TRAIN = (64,)
    cfg.SOLVER.MAX_ITER = 2
    cfg.SOLVER.IMS_PER_BATCH = min(cfg.SOLVER.IMS_PER_BATCH, 2)
    cfg.OUTPUT_DIR = str(tmp_path)
    trainer = DefaultTrainer(cfg)
    initial_weights = {name: parameter.clone() for name, parameter in trainer.model.named_parameters()}

    trainer.train()

    assert type(trainer.optimizer).__name__.lower() == cfg.SOLVER.OPTIMIZER
    final_weights = read_weights(tmp_path / "model_final.pth")
    assert any(not torch.equal(final_weights[name], weight) for name, weight in initial_weights.items())


@pytest.mark.parametrize("config_name", [ZOO_MASK_RCNN_CONFIG, ZOO_RETINANET_CONFIG])
def test_train_net_trains_and_evaluates_a_model_zoo_config(config_name, two_image_dataset, tmp_path, capsys):
    run_train_net(
        *("--config-file", config_name),
        *SMALL_HEAD_OVERRIDES,
        *("MODEL.WEIGHTS", ""),
        *("MODEL.RESNETS.WIDTH_PER_GROUP", 4),
        *("MODEL.RESNETS.RES2_OUT_CHANNELS", 16),
        *("MODEL.RESNETS.NORM", "BN"),
        *("MODEL.SCORE_FLOOR", 0),
        *("INPUT.MIN_SIZE_TRAIN", "(96,128)"),
        *("INPUT.MIN_SIZE_TEST", 128),
        *("INPUT.CROP_SIZE", 128),
        *("SOLVER.IMS_PER_BATCH", 2),
        *("SOLVER.MAX_ITER", 2),
        *("TEST.VALIDATIONS", 1),
        *("TEST.SEARCH_SCALE", "false"),
        *("TEST.DETECTIONS_PER_IMAGE", 5),
        *("DATASETS.TRAIN", two_image_dataset),
        *("DATASETS.TEST", two_image_dataset),
        *("OUTPUT_DIR", tmp_path),
    )

    # The weights load into Detectron2's own class, without the adapter.
    cfg, _, weights = read_model(tmp_path / "model.safetensors")
    cfg.MODEL.DEVICE = "cpu"
    build_model(cfg).load_state_dict(weights)

    torch.save({"model": weights}, tmp_path / "model_final.pth")
    for file_name in ("model.safetensors", "model_final.pth"):
        run_train_net(
            *("--config-file", tmp_path / "config.yaml"),
            "--eval-only",
            *("MODEL.WEIGHTS", tmp_path / file_name),
            *("MODEL.SCORE_FLOOR", 0.99),
        )
        metrics = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert "bbox" in metrics


def test_build_initial_model_reproduces_the_features_of_model_zoo_weights(tmp_path):
    stock_model = build_model(read_config(ZOO_MASK_RCNN_CONFIG, SMALL_HEAD_OVERRIDES)).eval()
    # The buffers belong to frozen batch norms. Random values reveal any that are mapped to the wrong layer.
    for name, buffer in stock_model.backbone.named_buffers():
        if name.endswith("weight"):
            buffer.uniform_(0.3, 0.7)
        else:
            buffer.add_(0.1 * torch.rand_like(buffer))
    arrays = {name: tensor.numpy() for name, tensor in stock_model.state_dict().items()}
    weights_path = tmp_path / "zoo.pkl"
    weights_path.write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}, protocol=2))
    overrides = [*SMALL_HEAD_OVERRIDES, "MODEL.WEIGHTS", str(weights_path)]
    cfg = read_config("filter_bag/paper", overrides)
    cfg.MODEL.CLASS_NAMES = ["a", "b"]

    model = build_initial_model(cfg, NULL_PROGRESS).eval()

    image = torch.rand(3, 64, 64) * 255
    with torch.no_grad():
        expected = stock_model.backbone(stock_model.preprocess_image([{"image": image}]).tensor)["p2"]
        actual = model.backbone(model.preprocess_images([image]).tensor)["p2"]
    assert (actual - expected).abs().max() < 1e-3 * expected.abs().max()
    assert cfg.INPUT.FORMAT == "BGR"
    assert torch.equal(model.roi_heads.box_head.fc1.weight, stock_model.roi_heads.box_head.fc1.weight)
    with pytest.raises(InputError, match="none of this model's backbone"):
        build_initial_model(read_config("rice/paper", overrides), NULL_PROGRESS)


def test_read_weights_converts_caffe2_names(tmp_path):
    blobs = {"conv1_w": np.ones(2, np.float32), "res2_0_branch2a_bn_s": np.zeros(2, np.float32)}
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs))
    assert set(read_weights(tmp_path / "R-50.pkl")) == {"stem.conv1.weight", "res2.0.conv1.norm.weight"}


@pytest.mark.parametrize(
    ("file_name", "save"), [("model.pkl", pickle.dump), ("model.pth", torch.save)], ids=["pkl", "pth"]
)
def test_read_weights_does_not_execute_code(file_name, save, tmp_path):
    marker_path = tmp_path / "executed"

    class UnsafeObject:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    with (tmp_path / file_name).open("wb") as file:
        save({"model": {"weight": UnsafeObject()}}, file)
    with pytest.raises(InputError, match="more than arrays"):
        read_weights(tmp_path / file_name)
    assert not marker_path.exists()


def load_first_batch(samples, *overrides):
    """Return a batch of 7 images, each of which fits in its crop, without random scaling or rotation."""
    base_overrides = [
        *("INPUT.MIN_SIZE_TEST", "128"),
        *("INPUT.MAX_SIZE_TEST", "128"),
        *("INPUT.CROP_SIZE", "256"),
        *("INPUT.AUGMENT.SCALE", "[1.0,1.0]"),
        *("INPUT.AUGMENT.ROTATION", "0"),
        *("SOLVER.IMS_PER_BATCH", "7"),
    ]
    return BatchDataset(read_config("rice", [*base_overrides, *overrides]), samples)[0]


def test_batch_dataset_applies_min_size_train(two_image_dataset):
    samples = read_dataset(two_image_dataset).samples
    batch = load_first_batch(samples[1:], "INPUT.MIN_SIZE_TRAIN", "(64,96)")
    coin_boxes = batch.targets.boxes[:, 1]
    coin_widths = coin_boxes[:, 2] - coin_boxes[:, 0]
    # The coin is 30 pixels wide in an image of 128 pixels. Sizes of 64 and 96 make that 2 and 3 times 7.5 pixels.
    assert set((coin_widths / 7.5).round().tolist()) == {2, 3}


def test_batch_dataset_applies_the_repeat_factor_sampler(two_image_dataset):
    first_sample, sample_with_coin = read_dataset(two_image_dataset).samples
    sample_without_coin = replace(first_sample, labels=first_sample.labels[:2])
    batch = load_first_batch(
        [sample_without_coin] * 5 + [sample_with_coin],
        *("DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"),
        *("DATALOADER.REPEAT_THRESHOLD", "1"),
    )
    assert batch.names.count("1.png") == 2


def test_workflows_exports_a_function_for_each_command_and_imports_torch_lazily():
    script = """
import sys
from d2agri import workflows

for name in ("predict", "measure", "check", "convert", "evaluate", "compose", "calibrate"):
    assert callable(getattr(workflows, name))
from d2agri.workflows.dataset_check import check
assert workflows.check is check
assert not hasattr(workflows, "nonexistent")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for name in ("train", "export", "explain", "demo", "table"):
        assert callable(getattr(d2agri.workflows, name))
