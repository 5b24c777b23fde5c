"""Training runs that are killed, exhaust a resource, diverge, or would overwrite another run."""

import errno
import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import d2agri
from d2agri import InputError
from d2agri.data.dataset import LabelOptions, read_dataset
from d2agri.engine.run_directory import RunDirectory
from d2agri.modeling import YOLACT
from d2agri.workflows.training import train
from tests.engine.preloaded_process import start_script

RUN_CLI_SCRIPT = "from d2agri.cli.main import main; main()"


@pytest.fixture
def train_small_model(two_image_dataset, small_model_overrides):
    def run_training(output_directory, extra_overrides="", dataset_directory=two_image_dataset, **options):
        overrides = [*small_model_overrides("pecan"), "SOLVER.MAX_ITER", "12", *extra_overrides.split()]
        return train(dataset_directory, output_directory, dataset_directory, "pecan", settings=overrides, **options)

    return run_training


@pytest.fixture
def inject_fault(monkeypatch):
    """Return a function that makes YOLACT call `fault(images)` at one training step (from 0), or at every step."""

    def patch_model(fault, at_step=None):
        original_compute_losses = YOLACT.compute_losses
        steps = itertools.count()

        def compute_losses(model, images, inputs):
            if at_step in (next(steps), None):
                fault(images.tensor)
            return original_compute_losses(model, images, inputs)

        monkeypatch.setattr(YOLACT, "compute_losses", compute_losses)

    return patch_model


def fill_with_nan(images):
    images.fill_(torch.nan)


def read_trainer_state(directory):
    _, _, state = RunDirectory(directory).read_checkpoint()
    return state


def test_train_resumes_killed_run_to_identical_model(two_image_dataset, small_model_overrides, tmp_path):
    overrides = small_model_overrides("pecan")
    overrides += ["SOLVER.MAX_ITER", "60", "SOLVER.CHECKPOINT_PERIOD", "7", "TEST.VALIDATIONS", "3"]
    reference_directory = tmp_path / "reference"
    train(two_image_dataset, reference_directory, two_image_dataset, "pecan", settings=overrides)

    killed_directory = tmp_path / "killed"
    arguments = ["train", two_image_dataset, "--val", two_image_dataset, "--out", killed_directory]
    with start_script(RUN_CLI_SCRIPT, [*arguments, "--model", "pecan", *overrides]) as process:
        while process.is_alive() and not (killed_directory / "model.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert 0 < read_trainer_state(killed_directory)["history"]["step"] < 60
    assert d2agri.load(killed_directory).class_names == ("coin", "nut")

    # The installed command, in a new interpreter, also shows the warnings of its imports.
    command = [Path(sys.executable).with_name("d2agri"), *arguments, "--resume"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resuming" in result.stderr
    assert "Warning" not in result.stderr

    expected_state = read_trainer_state(reference_directory)
    actual_state = read_trainer_state(killed_directory)
    torch.testing.assert_close(actual_state["solver"]["model"], expected_state["solver"]["model"], rtol=0, atol=0)
    assert actual_state["history"]["validations"] == expected_state["history"]["validations"]
    expected_weights = load_file(reference_directory / "model.safetensors")
    actual_weights = load_file(killed_directory / "model.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=0)


def test_train_keeps_previous_files_intact_when_disk_is_full(train_small_model, tmp_path, monkeypatch):
    original_write_bytes = Path.write_bytes
    write_indices = itertools.count()

    def fail_after_two_writes(path, content):
        if next(write_indices) < 2:
            return original_write_bytes(path, content)
        original_write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", fail_after_two_writes)
        train_small_model(tmp_path)
    assert d2agri.load(tmp_path).class_names
    assert not list(tmp_path.glob(".partial*"))
    assert train_small_model(tmp_path, resume=True)["photos"] == 2


def test_train_does_not_overwrite_other_run(train_small_model, trained_run_directory, two_image_dataset, tmp_path):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    expected_bytes = (run_directory / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="holds another run"):
        train_small_model(run_directory)

    one_image_dataset = shutil.copytree(two_image_dataset, tmp_path / "one", ignore=shutil.ignore_patterns("1.*"))
    with pytest.raises(InputError, match="labels differ"):
        train_small_model(run_directory, dataset_directory=one_image_dataset, resume=True)
    assert (run_directory / "model.safetensors").read_bytes() == expected_bytes


def test_train_rejects_locked_directory(train_small_model, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(resume=False), pytest.raises(InputError, match="Another d2agri command"):
        train_small_model(tmp_path)


def test_train_does_not_overwrite_user_config(train_small_model, tmp_path):
    (tmp_path / "config.yaml").write_text("SEED: 1")
    with pytest.raises(InputError, match=r"config\.yaml would be overwritten"):
        train_small_model(tmp_path)


def test_train_rejects_resume_without_checkpoint(train_small_model, tmp_path):
    with pytest.raises(InputError, match="no checkpoint for --resume"):
        train_small_model(tmp_path / "mistyped", resume=True)
    assert not (tmp_path / "mistyped").exists()


@pytest.mark.parametrize(
    ("step", "has_checkpoint", "message"), [(0, False, "No checkpoint has been saved"), (2, True, "--resume continues")]
)
def test_train_interrupt_mentions_resume_only_with_checkpoint(
    step, has_checkpoint, message, run_cli, two_image_dataset, small_model_overrides, tmp_path, inject_fault
):
    inject_fault(lambda images: signal.raise_signal(signal.SIGINT), at_step=step)
    options = ["--val", two_image_dataset, "--model", "pecan", "--out", tmp_path]
    overrides = [*small_model_overrides("pecan"), "SOLVER.MAX_ITER", 100, "SOLVER.CHECKPOINT_PERIOD", 2]
    result = run_cli("train", two_image_dataset, *options, *overrides)
    assert result.returncode == 130
    assert message in result.stderr
    assert (tmp_path / "checkpoint.pt").exists() == has_checkpoint


def test_train_keeps_weights_finite_after_non_finite_step(train_small_model, tmp_path, inject_fault):
    inject_fault(fill_with_nan, at_step=2)
    train_small_model(tmp_path, "TEST.VALIDATIONS 1")
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "model.safetensors").values())


def test_train_stops_after_repeated_non_finite_steps_and_names_images(train_small_model, tmp_path, inject_fault):
    inject_fault(fill_with_nan)
    with pytest.raises(InputError, match=r"10 consecutive steps, on [01]\.png, [01]\.png"):
        train_small_model(tmp_path, "TEST.VALIDATIONS 1")


def test_train_names_keys_to_lower_when_out_of_memory(train_small_model, tmp_path, inject_fault):
    inject_fault(lambda images: torch.empty(2**50))
    with pytest.raises(InputError, match=r"Lower SOLVER.IMS_PER_BATCH \(currently 2\)"):
        train_small_model(tmp_path)


def test_train_minutes_take_precedence_over_max_iter(train_small_model, tmp_path):
    train_small_model(tmp_path, "SOLVER.MAX_ITER 1000000", minutes=0.02)
    history = json.loads((tmp_path / "metrics.json").read_text())
    assert history["share"] == 1
    assert history["step"] < 1000000


def test_train_fine_tuning_keeps_weights_and_accepts_new_classes(trained_run_directory, two_image_dataset, tmp_path):
    initial_model_path = trained_run_directory / "model.safetensors"
    train(
        two_image_dataset,
        tmp_path,
        two_image_dataset,
        str(initial_model_path),
        settings=["SOLVER.MAX_ITER", "1"],
        labels=LabelOptions({"coin": None}),
    )
    assert d2agri.load(tmp_path).class_names == ("nut",)
    expected = load_file(initial_model_path)["head.deltas.weight"]
    actual = load_file(tmp_path / "model.safetensors")["head.deltas.weight"]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def indent_first_polygon(dataset_directory):
    """Move a vertex that does not touch the bounding box to the polygon's center."""
    label_path = dataset_directory / "0.json"
    labels = json.loads(label_path.read_text())
    points = np.array(labels["shapes"][0]["points"])
    is_interior = ((points > points.min(0) + 2) & (points < points.max(0) - 2)).all(1)
    points[np.flatnonzero(is_interior)[:3]] = points.mean(0)
    labels["shapes"][0]["points"] = points.tolist()
    label_path.write_text(json.dumps(labels))


def replace_first_image(dataset_directory):
    shutil.copy(dataset_directory / "1.png", dataset_directory / "0.png")


@pytest.mark.parametrize("edit_dataset", [indent_first_polygon, replace_first_image])
def test_train_rejects_resume_after_edit_that_keeps_boxes(train_small_model, two_image_dataset, tmp_path, edit_dataset):
    dataset_directory = shutil.copytree(two_image_dataset, tmp_path / "dataset")
    train_small_model(tmp_path / "run", "SOLVER.MAX_ITER 1", dataset_directory)
    edit_dataset(dataset_directory)
    assert (
        read_dataset(dataset_directory).compute_fingerprint() == read_dataset(two_image_dataset).compute_fingerprint()
    )
    with pytest.raises(InputError, match="images or labels differ"):
        train_small_model(tmp_path / "run", "SOLVER.MAX_ITER 1", dataset_directory, resume=True)


@pytest.mark.parametrize(
    ("directory_name", "model", "expected_architecture"),
    [
        ("tomato", "tomato", "YOLOv3"),
        ("tomato/paper", "tomato/paper", "YOLOv3"),
        ("grains", "grains", "ProduceRCNN"),
        ("grains", None, "ProduceRCNN"),
        ("tomato", "./tomato", "YOLACT"),
    ],
)
def test_train_does_not_take_model_name_for_run_directory(
    two_image_dataset, tmp_path, monkeypatch, directory_name, model, expected_architecture
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("d2agri.workflows.training.train_from_config", lambda cfg, *_: cfg)
    Path(directory_name).mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "stored/format1/pecan.safetensors", f"{directory_name}/model.safetensors")
    cfg = train(two_image_dataset, tmp_path / "out", model=model)
    assert expected_architecture == cfg.MODEL.META_ARCHITECTURE
