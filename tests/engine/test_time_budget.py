import copy
import json

import pytest
import torch
from detectron2.utils.events import EventStorage

from d2agri.config.keys import flatten_config
from d2agri.config.loading import read_config
from d2agri.data.dataset import read_dataset
from d2agri.engine import time_budget
from d2agri.engine.auto_config import configure_from_labels
from d2agri.engine.solver import Solver
from d2agri.engine.trainer import format_duration
from tests.modeling.helpers import CONFIG_NAMES, build_test_model, make_dataset_dict

# These control what a step samples and how the backbone is trained. The other MODEL keys define the network, its losses
# and its NMS.
TRAINING_ONLY_KEY_SUFFIXES = (
    "BATCH_SIZE_PER_IMAGE",
    "FIRST_OBJECTNESS",
    "FREEZE_AT",
    "MASKS_PER_PHOTO",
    "POSITIVE_FRACTION",
    "PROPOSAL_GENERATOR.MIN_SIZE",
    "RPN.SCORE_FLOOR",
    "SKIP_BLOCKS",
    "TOPK_TRAIN",
)


@pytest.mark.parametrize("config_name", [name for name in CONFIG_NAMES if "paper" in name or "ablation" in name])
def test_apply_short_recipe_keeps_network_losses_and_nms(config_name):
    original_cfg = read_config(config_name)
    for backbone_weights in ("pretrained", "random"):
        cfg = original_cfg.clone()
        cfg.MODEL.TIMM.WEIGHTS = backbone_weights
        original_values = flatten_config(cfg.MODEL)
        time_budget.apply_short_recipe(cfg)
        assert cfg.SOLVER.OPTIMIZER == "adamw"
        for key, value in flatten_config(cfg.MODEL).items():
            assert value == original_values[key] or key.endswith(TRAINING_ONLY_KEY_SUFFIXES)


@pytest.mark.parametrize(
    ("minutes", "step_seconds", "overrides", "expected_batch_size", "expected_object_size"),
    [
        (0, 1, [], 8, 40),
        (5, 1, [], 4, 26),
        (540, 1, [], 8, 37),
        (5.4, 0.01, [], 8, 37),
        (540, 1, ["INPUT.TARGET_OBJECT_SIZE", "50"], 8, 50),
    ],
)
def test_fit_to_time_budget_grows_steps_with_time_and_speed(
    minutes, step_seconds, overrides, expected_batch_size, expected_object_size, two_image_dataset, monkeypatch
):
    monkeypatch.setattr(time_budget, "_measure_step_seconds", lambda cfg, train_dataset: step_seconds)
    dataset = read_dataset(two_image_dataset)
    cfg = read_config("rice/paper", ["SOLVER.MINUTES", str(minutes), *overrides])
    changes = time_budget.fit_to_time_budget(cfg, dataset, dataset, overrides)
    configure_from_labels(cfg, dataset, dataset)
    assert expected_batch_size == cfg.SOLVER.IMS_PER_BATCH
    assert expected_object_size == cfg.INPUT.TARGET_OBJECT_SIZE
    assert bool(changes) == (minutes > 0)


@pytest.fixture
def train_rice_paper(run_cli, two_image_dataset, tmp_path):
    def run_training(arguments):
        options = ["--val", two_image_dataset, "--model", "rice/paper", "--out", tmp_path]
        # High score floors keep the validation of an untrained model short.
        score_floors = ["MODEL.SCORE_FLOOR", 0.9, "MODEL.RPN.SCORE_FLOOR", 0.9]
        return run_cli("train", two_image_dataset, *options, *score_floors, *arguments.split())

    return run_training


def test_train_with_minutes_lists_recipe_changes_and_keeps_overrides(train_rice_paper, tmp_path):
    result = train_rice_paper("--minutes 0.01 SOLVER.BASE_LR 0.003")
    assert "OPTIMIZER sgd to adamw" in result.stderr
    assert "IMS_PER_BATCH 8 to 4" in result.stderr
    assert "BASE_LR" not in result.stderr
    cfg = read_config(tmp_path / "config.yaml")
    assert cfg.SOLVER.BASE_LR == 0.003
    assert not any(cfg.SHORT_RECIPE.values())


def test_train_with_max_iter_estimates_duration_and_validates_at_eval_period(train_rice_paper, tmp_path):
    result = train_rice_paper(
        "INPUT.CROP_SIZE 64 INPUT.MAX_SIZE_TEST 64 SOLVER.IMS_PER_BATCH 2 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8 "
        "TEST.SEARCH_SCALE false SOLVER.MAX_ITER 5 TEST.EVAL_PERIOD 3"
    )
    assert "so 5 steps will take about" in result.stderr
    assert "recipe is changed" not in result.stderr
    validations = json.loads((tmp_path / "metrics.json").read_text())["validations"]
    assert [validation["step"] for validation in validations] == [3, 5]


@pytest.mark.parametrize(("seconds", "expected"), [(90, "90 seconds"), (600, "10 minutes"), (350_000, "4 days")])
def test_format_duration_uses_largest_unit_that_fits_twice(seconds, expected):
    assert format_duration(seconds) == expected


def test_stochastic_depth_skips_blocks_only_in_training(small_model_overrides):
    overrides = small_model_overrides("pecan/paper")
    overrides += ["MODEL.TIMM.ARGS", "{layers: [1, 1, 9, 1]}", "SOLVER.CLIP_GRADIENTS.ENABLED", "true"]
    cfg, model = build_test_model("pecan/paper", *overrides, "MODEL.TIMM.SKIP_BLOCKS", "0.5")
    _, reference_model = build_test_model("pecan/paper", *overrides)
    # The solver copies models, so skipping must work in a copy.
    model = copy.deepcopy(model)
    batch = [make_dataset_dict([[8, 8, 50, 40]]), make_dataset_dict([])]
    with EventStorage():
        assert Solver(cfg, model).step(batch, step=1, completed_fraction=0.5)
    has_gradient = [block.conv1.weight.grad is not None for block in model.backbone.bottom_up.branches[0].layer3]
    assert has_gradient[0]
    assert 1 < sum(has_gradient) < 9

    reference_model.load_state_dict(model.state_dict())
    images = torch.rand(1, 3, 64, 64)
    actual = model.eval().backbone(images)
    expected = reference_model.eval().backbone(images)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
