import json
import pickle
import re
from pathlib import Path

import pytest
import safetensors
import safetensors.torch

import d2agri
from d2agri import InputError

BIAS_NAME = "head.deltas.bias"


@pytest.fixture
def model_path(trained_run_directory):
    return trained_run_directory / "model.safetensors"


def read_header(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture
def save_modified_model(model_path, tmp_path):
    """Return a function that saves a copy of the model file after calling `modify(weights, header)`."""

    def save_copy(modify, keep_checksum=False):
        header = read_header(model_path)
        weights = safetensors.torch.load_file(model_path)
        if not keep_checksum:
            del header["sha256"]
        modify(weights, header)
        modified_path = tmp_path / "modified.safetensors"
        safetensors.torch.save_file(weights, modified_path, header)
        return modified_path

    return save_copy


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda weights, header: header.update(d2agri_format="3"), "format 3.*Upgrade"),
        (lambda weights, header: header.clear(), "not a complete d2agri model"),
        (lambda weights, header: header.update(class_names=json.dumps(["a", "b", "c"])), "its classes need"),
        (lambda weights, header: weights.pop(BIAS_NAME), f"lacks the weight {BIAS_NAME}"),
        (lambda weights, header: weights.update(extra=weights[BIAS_NAME] + 1), "unknown weight extra"),
    ],
    ids=["newer format", "no header", "other class count", "missing weight", "unknown weight"],
)
def test_load_rejects_inconsistent_model_file(save_modified_model, modify, message):
    with pytest.raises(InputError, match=message):
        d2agri.load(save_modified_model(modify))


@pytest.mark.parametrize(("value", "keep_checksum"), [(0.0, True), (float("nan"), False), (1e30, False)])
def test_load_rejects_corrupt_weights(save_modified_model, value, keep_checksum):
    path = save_modified_model(lambda weights, header: weights[BIAS_NAME][:1].fill_(value), keep_checksum)
    with pytest.raises(InputError, match="weights are damaged"):
        d2agri.load(path)


def test_load_rejects_pickle_without_executing_it(tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return Path.mkdir, (marker_path,)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps(CreatesDirectoryWhenUnpickled()))
    with pytest.raises(InputError, match="not a complete d2agri model"):
        d2agri.load(tmp_path / "model.pkl")
    assert not marker_path.exists()


def test_load_rejects_truncated_file(model_path, tmp_path):
    (tmp_path / "truncated.safetensors").write_bytes(model_path.read_bytes()[:-10])
    with pytest.raises(InputError, match="not a complete d2agri model"):
        d2agri.load(tmp_path / "truncated.safetensors")


def test_save_model_stores_metadata_outside_config(model_path):
    header = read_header(model_path)
    assert json.loads(header["learned"])["min_score"] == d2agri.load(model_path).min_score
    assert not re.search("WORKING_SCORE|SEEN|OFFSETS|MASK_GROWTH", header["config"])


def test_save_model_stores_no_local_path(model_path, trained_run_directory):
    assert str(trained_run_directory.parent).encode() not in model_path.read_bytes()
