import copy
import subprocess
import sys
from pathlib import Path

import pytest

from d2agri import InputError
from d2agri.checkpoint.migrations import (
    read_metadata,
    upgrade_calibration,
    upgrade_checkpoint,
    upgrade_config,
    upgrade_config_file,
)

FORMAT_2_METADATA = {
    "min_score": 0.37,
    "sizes": {"scale": 0.5, "median_object": 31},
    "relative_sizes": {"offsets": [0.1, -0.1], "spread": 0.02},
    "any_magnification": True,
}


def test_migrations_do_not_import_torch():
    script = "import sys, d2agri.checkpoint.migrations; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_read_metadata_moves_format_1_values_out_of_config():
    config = {
        "MODEL": {"MASK_GROWTH": 1.02, "RELATIVE_SIZES": {"LEARN": True, "OFFSETS": [0.1, -0.1], "SPREAD": 0.02}},
        "INPUT": {"ANY_SCALE": True, "SEEN": {"SCALE": 0.5, "MEDIAN_OBJECT": 31}},
        "TEST": {"WORKING_SCORE": 0.37},
    }
    assert read_metadata(1, config, None) == read_metadata(2, {}, FORMAT_2_METADATA)
    assert config == {"MODEL": {"RELATIVE_SIZES": {"LEARN": True}}, "INPUT": {}, "TEST": {}}


def test_read_metadata_ignores_mask_growth():
    expected = read_metadata(2, {}, FORMAT_2_METADATA)
    assert read_metadata(2, {}, FORMAT_2_METADATA | {"mask_growth": 1.02}) == expected


@pytest.mark.parametrize("greedy_first", [False, True])
def test_upgrade_config_removes_values_that_version_1_ignored(greedy_first):
    config = {
        "MODEL": {"BACKBONE": {"FREEZE_AT": 2}, "RPN": {"GREEDY_FIRST": greedy_first, "NMS_THRESH": 0.6}},
        "INPUT": {"CROP": {"ENABLED": True}, "CROP_SIZE": 64, "RANDOM_FLIP": "none"},
    }
    upgrade_config(config)
    assert config["INPUT"] == {"CROP_SIZE": 64}
    assert ("NMS_THRESH" in config["MODEL"]["RPN"]) == greedy_first
    assert config["MODEL"]["BACKBONE"] == {"FREEZE_AT": 0}
    assert config["DATALOADER"] == {"FILTER_EMPTY_ANNOTATIONS": False}


@pytest.mark.parametrize(
    ("marker_keys", "is_version_1"),
    [({}, False), ({"DERIVED": []}, True), ({"DERIVED": [], "SETTINGS_VERSION": 2}, False)],
)
def test_upgrade_config_file_changes_only_version_1_run_configs(marker_keys, is_version_1):
    original = {"INPUT": {"RANDOM_FLIP": "none"}} | marker_keys
    config = copy.deepcopy(original)
    upgrade_config_file(config)
    assert (config != original) == is_version_1


def test_upgrade_checkpoint_marks_best_metrics_as_used_for_selection():
    checkpoint = {"d2agri_format": 1, "history": {"best": {"f1": 90.0}}}
    upgrade_checkpoint(Path("checkpoint.pt"), checkpoint)
    assert checkpoint["history"]["best"] == {"f1": 90.0, "chose_the_model": True}


def test_upgrade_calibration_adds_unknown_camera_position():
    calibration = {"d2agri_format": 1, "height": 480}
    upgrade_calibration(Path("calibration.json"), calibration)
    assert calibration == {"height": 480, "camera_mm": None}


@pytest.mark.parametrize("upgrade", [upgrade_checkpoint, upgrade_calibration])
def test_upgrade_rejects_newer_format(upgrade):
    with pytest.raises(InputError, match=r"format 3.*Upgrade d2agri"):
        upgrade(Path("file"), {"d2agri_format": 3})
