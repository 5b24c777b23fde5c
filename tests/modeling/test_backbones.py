"""Tests of the backbones and feature pyramids."""

import os

import pytest
import timm
import torch
from detectron2.modeling import build_backbone
from torch.testing import assert_close

from d2agri import InputError
from d2agri.checkpoint.model_file import build_detector
from d2agri.modeling import read_config
from d2agri.modeling.backbone.residual import add_cbam, get_stage_blocks, make_deformable
from d2agri.modeling.inference_optimization import cast_weights
from d2agri.ops import DeformConv2d
from tests.modeling.helpers import build_test_model


@pytest.mark.parametrize(
    ("model_name", "model_args"),
    [
        # With timm's default zero_init_last=True, every residual branch would output 0.
        ("resnet18", {"zero_init_last": False}),
        ("res2net50_26w_4s", {"zero_init_last": False}),
        ("mobilenetv3_large_100", {}),
    ],
)
def test_make_deformable_and_add_cbam_preserve_outputs_and_are_trainable(model_name, model_args):
    network = timm.create_model(model_name, features_only=True, **model_args).double().eval()
    images = torch.randn(1, 3, 64, 64).double()
    with torch.no_grad():
        expected = network(images)

    for block in get_stage_blocks(network, "res3"):
        make_deformable(block, modulated=True)
        add_cbam(block)
    actual = network.double().eval()(images)

    assert_close(actual, expected)
    actual[-1].sum().backward()
    added_parameters = [
        parameter for name, parameter in network.named_parameters() if "offset" in name or "channel.fc2" in name
    ]
    assert len(added_parameters) >= 3
    assert all(parameter.grad is not None for parameter in added_parameters)


def test_cast_weights_keeps_the_early_mobilenet_layers_in_float32():
    _, model = build_test_model("tomato")
    model.eval()
    images = torch.randn(1, 3, 64, 64)
    expected = model.backbone(images)

    cast_weights(model, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        actual = model.backbone(images)

    assert torch.equal(actual["res2"], expected["res2"])
    assert actual["res3"].dtype == torch.bfloat16


def test_build_backbone_matches_the_layout_of_the_pecan_paper():
    # Only shapes are compared, which the meta device computes without any arithmetic.
    with torch.device("meta"), torch.no_grad():
        backbone = build_backbone(read_config("pecan/paper", ["MODEL.TIMM.WEIGHTS", "random"]))
        features = backbone(torch.zeros(1, 3, 550, 550))

    deform_channels = [module.in_channels for module in backbone.modules() if isinstance(module, DeformConv2d)]
    assert deform_channels == [52] * 6 + [104] * 24 + [208] * 3
    assert [feature.shape[2] for feature in features.values()] == [69, 35, 18, 9, 5]


def test_timm_backbone_does_not_update_frozen_norms_in_training_mode():
    # With MODEL.WEIGHTS set, the backbone counts as pretrained, but downloads nothing.
    backbone = build_backbone(read_config("filter_bag/paper", ["MODEL.WEIGHTS", "model.safetensors"])).train()
    expected = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    backbone(torch.randn(2, 3, 64, 64))
    assert_close(backbone.state_dict(), expected)


def test_build_timm_backbone_suggests_alternatives_if_the_download_fails(monkeypatch):
    def raise_download_error(*args, **kwargs):
        raise FileNotFoundError

    monkeypatch.setattr("timm.create_model", raise_download_error)
    with pytest.raises(InputError, match=r"MODEL.TIMM.WEIGHTS FILE.*MODEL.TIMM.WEIGHTS random"):
        build_detector(read_config("pecan/paper"))


def test_build_timm_backbone_loads_weights_from_a_file(tmp_path):
    weights = timm.create_model("mobilenetv3_large_100").state_dict()
    torch.save(weights, tmp_path / "weights.pth")
    _, model = build_test_model("tomato", "MODEL.TIMM.WEIGHTS", str(tmp_path / "weights.pth"))
    assert torch.equal(model.backbone.branches[0].conv_stem[0].weight, weights["conv_stem.weight"])


def test_build_timm_backbone_does_not_execute_code_from_a_weights_file(tmp_path):
    marker_path = tmp_path / "executed"

    class UnsafeObject:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    torch.save({"conv1.weight": UnsafeObject()}, tmp_path / "unsafe.pth")
    with pytest.raises(InputError, match="could not be loaded"):
        build_test_model("tomato", "MODEL.TIMM.WEIGHTS", str(tmp_path / "unsafe.pth"))
    assert not marker_path.exists()


@pytest.mark.parametrize("first_stage", ["res2", "res4"])
@pytest.mark.parametrize("model_name", ["resnet18", "mobilenetv3_large_100"])
def test_recursive_fpn_equals_the_plain_fpn_until_its_feedback_is_nonzero(model_name, first_stage):
    overrides = ["MODEL.TIMM.WEIGHTS", "random", "MODEL.TIMM.NAME", model_name, "MODEL.FPN.FEEDBACK_FROM", first_stage]
    fpn = build_backbone(read_config("seedling", overrides))
    images = torch.randn(1, 3, 64, 64)
    plain_levels = fpn.forward_top_down(fpn.bottom_up(images))

    assert_close(fpn.compute_pyramid(images), plain_levels)

    torch.nn.init.normal_(fpn.feedback["res4"].weight)
    assert not torch.allclose(fpn.compute_pyramid(images)[-1], plain_levels[-1])
