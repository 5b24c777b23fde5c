"""Tests of complete models, built from the bundled configs."""

import math

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from d2agri import InputError
from d2agri.engine.solver import Solver
from d2agri.modeling import read_config
from d2agri.modeling.complexity import count_parameters
from tests.modeling.helpers import CONFIG_NAMES, FEW_DETECTIONS_OVERRIDES, build_test_model, make_dataset_dict

# The paper configs are tested at full size. Their ablations consist of the same blocks, so they use fewer or narrower
# ones. Two blocks in a stage cover both the downsampling block and the regular block.
SHALLOW_RESNET_OVERRIDES = ["MODEL.TIMM.ARGS", "{'layers': [1, 2, 2, 1]}"]
ABLATION_OVERRIDES = {
    "filter_bag/ablation": [*SHALLOW_RESNET_OVERRIDES, "MODEL.FPN.OUT_CHANNELS", "32"],
    "pecan/ablation": [*SHALLOW_RESNET_OVERRIDES, "MODEL.FPN.OUT_CHANNELS", "32"],
    "seedling/ablation": [*SHALLOW_RESNET_OVERRIDES, "MODEL.FPN.OUT_CHANNELS", "32"],
    "tomato/ablation": ["MODEL.DARKNET.WIDTH", "8", "MODEL.YOLO.NECK_DIMS", "[16, 24, 32]"],
}


def run_training_step(cfg, model, batched_inputs, step=0, progress_fraction=0.0):
    with EventStorage():
        return Solver(cfg, model).step(batched_inputs, step, progress_fraction)


def find_parameters_without_gradient(model):
    """Return the names of such trainable parameters, on which distributed training would hang."""
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None]


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_every_config_trains_on_a_batch_with_an_empty_image_and_predicts(config_name):
    size_overrides = ABLATION_OVERRIDES.get(config_name.rpartition("/")[0], [])
    cfg, model = build_test_model(config_name, *FEW_DETECTIONS_OVERRIDES, *size_overrides)
    batched_inputs = [make_dataset_dict([[8, 8, 50, 40], [40, 50, 90, 96]]), make_dataset_dict([])]

    losses = run_training_step(cfg, model, batched_inputs)

    assert losses
    assert all(math.isfinite(loss) for loss in losses.values())
    assert find_parameters_without_gradient(model) == []

    (output,) = model.eval()([{"image": make_dataset_dict([])["image"], "height": 120, "width": 150}])

    instances = output["instances"]
    assert 0 < len(instances) <= 5
    assert instances.pred_boxes.inside_box((121, 151)).all()
    if cfg.MODEL.MASK_ON:
        assert instances.pred_masks.shape[1:] == (120, 150)
    else:
        assert not instances.has("pred_masks")


@pytest.mark.parametrize("config_name", ["pecan/paper", "rice", "seedling", "tomato", "filter_bag"])
def test_compute_losses_reaches_all_parameters_without_objects(config_name, small_model_overrides):
    cfg, model = build_test_model(config_name, *small_model_overrides(config_name))

    losses = run_training_step(cfg, model, [make_dataset_dict([]), make_dataset_dict([])])

    assert sum(losses.values()) > 0
    assert find_parameters_without_gradient(model) == []


@pytest.mark.parametrize("config_name", ["pecan", "rice", "seedling", "tomato", "filter_bag"])
def test_predict_returns_different_boxes_for_each_nms_method(config_name, small_model_overrides):
    image = make_dataset_dict([])["image"]
    thresholds = ["MODEL.SCORE_FLOOR", "0", "MODEL.NMS.THRESHOLD", "0.2", "MODEL.NMS.FUSE_THRESHOLD", "0.2"]
    overrides = [*small_model_overrides(config_name), *thresholds]

    distinct_outputs = set()
    for method in ("greedy", "fast", "soft", "fusion"):
        _, model = build_test_model(config_name, *overrides, "MODEL.NMS.METHOD", method)
        (detections,) = model.eval().predict([image], [(96, 96)])
        assert len(detections) > 0
        assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
        distinct_outputs.add(detections.boxes.tobytes())
    assert len(distinct_outputs) == 4


@pytest.mark.parametrize("config_name", ["rice", "tomato/paper", "pecan"])
def test_training_step_applies_freeze_at_and_gradient_clipping(config_name, small_model_overrides):
    cfg, model = build_test_model(
        config_name,
        *small_model_overrides(config_name),
        *("MODEL.BACKBONE.FREEZE_AT", "2"),
        *("SOLVER.CLIP_GRADIENTS.ENABLED", "true"),
        *("SOLVER.CLIP_GRADIENTS.CLIP_VALUE", "1e-5"),
    )
    backbone = getattr(model.backbone, "bottom_up", model.backbone)
    images = torch.rand(1, 3, 64, 64)
    features_before = backbone.eval()(images)
    batched_inputs = [make_dataset_dict([[8, 8, 50, 40]]), make_dataset_dict([])]

    run_training_step(cfg, model.train(), batched_inputs, step=1, progress_fraction=0.5)

    features_after = backbone.eval()(images)
    assert torch.equal(features_after["res2"], features_before["res2"])
    assert not torch.equal(features_after["res3"], features_before["res3"])
    max_gradient = max(parameter.grad.abs().max() for parameter in model.parameters() if parameter.requires_grad)
    assert max_gradient == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("config_name", "num_classes", "expected"),
    [
        ("rice/paper", 1, 3_921_591),
        ("rice/ablation/no_boundary", 1, 3_749_046),
        ("tomato/paper", 1, 25_449_750),
        ("tomato/ablation/yolov3", 1, 61_523_734),
        ("pecan/ablation/resnet_smooth_l1_iou", 3, 50_572_439),
        ("pecan/paper", 3, 56_126_651 + 2 * 33),  # timm's CBAM has a one-channel norm in each of the 33 blocks
    ],
)
def test_count_parameters_equals_the_count_from_the_layer_tables(config_name, num_classes, expected):
    cfg = read_config(config_name, ["MODEL.TIMM.WEIGHTS", "random", "MODEL.DEVICE", "meta"])
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = num_classes
    # The meta device skips allocation and initialization.
    with torch.device("meta"):
        model = build_model(cfg)
    assert count_parameters(model) == expected


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("MODEL.TIMM.NAME", "hf-hub:owner/model", "timm has no model"),
        ("MODEL.TIMM.ARGS", "{'checkpoint_path':'x'}", "supports only .* got checkpoint_path"),
        ("MODEL.TIMM.ARGS", "{'channel_multiplier':2}", "invalid for mobilenetv3"),
        ("MODEL.TIMM.WEIGHTS", "missing.safetensors", "pretrained, random or an existing file"),
        ("MODEL.NMS.METHOD", "matrix", "greedy, fast, soft, fusion"),
        ("MODEL.BACKBONE.NAME", "nothing", "no model that can be built"),
        ("MODEL.DEVICE", "gpu", "device must be"),
    ],
)
def test_build_detector_rejects_invalid_values(key, value, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_test_model("pecan", key, value)
