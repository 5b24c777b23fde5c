"""Tests of the d2agri.config package."""

import re
from pathlib import Path

import detectron2
import pytest
from detectron2.config import get_cfg

import d2agri
from d2agri import InputError
from d2agri.checkpoint.model_file import build_detector, deserialize_config, serialize_config
from d2agri.config.loading import read_config
from d2agri.config.validation import find_unused_keys, validate_config
from tests.modeling.helpers import CONFIG_NAMES


def test_read_config_does_not_execute_code(tmp_path):
    marker_path = tmp_path / "executed"
    config_path = tmp_path / "unsafe.yaml"
    config_path.write_text(f"SEED: !!python/object/apply:os.mkdir ['{marker_path}']")
    with pytest.raises(InputError, match="invalid config file"):
        read_config(config_path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("key", "value", "replacement"),
    [
        ("INPUT.CROP.ENABLED", "true", "INPUT.CROP_SIZE"),
        ("TEST.AUG.ENABLED", "true", "INPUT.MIN_SIZE_TEST"),
        ("DATALOADER.SAMPLER_TRAIN", "Other", "RepeatFactorTrainingSampler"),
    ],
)
def test_validate_config_names_the_replacement_of_an_unsupported_key(key, value, replacement):
    cfg = read_config("rice", [key, value])
    with pytest.raises(InputError, match=f"{key}.*{replacement}"):
        validate_config(cfg)


@pytest.mark.parametrize(
    ("key", "value", "replacement"),
    [
        ("MODEL.RPN.POST_NMS_TOPK_TEST", "50", "TEST.DETECTIONS_PER_IMAGE"),
        ("MODEL.RESNETS.DEPTH", "101", "MODEL.TIMM.NAME"),
    ],
)
def test_build_detector_names_the_replacement_of_an_unsupported_key(key, value, replacement):
    cfg = read_config("rice", [key, value])
    with pytest.raises(InputError, match=f"{key}.*{replacement}"):
        build_detector(cfg)


def test_find_unused_keys_returns_none_for_the_bundled_configs():
    assert [name for name in CONFIG_NAMES if find_unused_keys(read_config(name))] == []


def test_find_unused_keys_returns_keys_of_other_architectures():
    cfg = read_config("tomato", ["MODEL.RPN.LOSS_WEIGHT", "2"])
    assert find_unused_keys(cfg) == ["MODEL.RPN.LOSS_WEIGHT"]


def test_every_detectron2_key_is_referenced_in_source_code():
    """Each key must occur in d2agri, or in the parts of Detectron2 that it builds. A key new to Detectron2 fails."""
    detectron2_directory = Path(detectron2.__file__).parent
    source_paths = [
        *Path(d2agri.__file__).parent.rglob("*.py"),
        *detectron2_directory.glob("modeling/**/*.py"),
        detectron2_directory / "solver/build.py",
    ]
    identifiers = {identifier for path in source_paths for identifier in re.findall(r"\w+", path.read_text())}
    cfg = get_cfg()
    sections = [cfg.INPUT, cfg.SOLVER, cfg.TEST, cfg.DATALOADER, cfg.DATASETS, cfg.MODEL.RPN, cfg.MODEL.ROI_HEADS]
    keys = {key for section in sections for key in section}
    # Annotations in either MASK_FORMAT are accepted, so that key need not be read.
    assert keys - identifiers <= {"MASK_FORMAT"}


def test_deserialize_config_resets_keys_that_version_1_ignored():
    cfg = read_config("rice", ["MODEL.BACKBONE.FREEZE_AT", "2", "MODEL.RPN.POST_NMS_TOPK_TEST", "5"])
    stored_config = serialize_config(cfg)
    assert deserialize_config(stored_config).MODEL.BACKBONE.FREEZE_AT == 2

    del stored_config["SETTINGS_VERSION"]
    model = build_detector(deserialize_config(stored_config))
    assert all(parameter.requires_grad for parameter in model.parameters())
