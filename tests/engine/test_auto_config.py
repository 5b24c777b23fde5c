import shutil
from dataclasses import replace

import numpy as np
import pytest

import d2agri
from d2agri.config.loading import read_config
from d2agri.data.dataset import read_dataset
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene, scatter_objects
from d2agri.engine.auto_config import configure_from_labels
from d2agri.workflows.training import choose_model

SEEDS_PER_IMAGE = 25


@pytest.fixture(scope="module")
def mask_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seeds")
    objects = [SyntheticObject("seed", 0, 0, 44, 22, 0, (190, 215, 225))] * SEEDS_PER_IMAGE
    for index in range(2):
        scattered_objects = scatter_objects(objects, 300, 400, np.random.default_rng(index))
        save_scene(directory / f"{index}.png", *draw_scene(scattered_objects, 300, 400))
    return read_dataset(directory)


@pytest.fixture(scope="module")
def box_dataset(mask_dataset):
    samples = []
    for sample in mask_dataset.samples:
        labels = replace(sample.labels, masks=[None] * SEEDS_PER_IMAGE)
        samples.append(replace(sample, labels=labels))
    return replace(mask_dataset, samples=samples)


@pytest.mark.parametrize(
    ("overrides", "expected_for_masks"),
    [(["MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", "9"], "grains"), (["MODEL.FPN.OUT_CHANNELS", "16"], "pecan")],
)
def test_choose_model_depends_on_labels_and_model_overrides(mask_dataset, box_dataset, overrides, expected_for_masks):
    five_class_dataset = mask_dataset.with_classes(["seed", "a", "b", "c", "d"])
    actual = [choose_model(dataset, overrides)[0] for dataset in (mask_dataset, box_dataset, five_class_dataset)]
    assert actual == [expected_for_masks, "tomato", "filter_bag"]


def test_train_on_one_image_initializes_new_classes_as_foreground(two_image_dataset, tmp_path, run_cli):
    one_image_dataset = shutil.copytree(two_image_dataset, tmp_path / "one", ignore=shutil.ignore_patterns("1.*"))
    result = run_cli("train", one_image_dataset, "--model", "grains", "--out", tmp_path / "run", "SOLVER.MAX_ITER", 1)
    assert "those of the training images" in result.stderr
    assert len(d2agri.load(tmp_path / "run")(two_image_dataset / "1.png")) == 2


def test_train_without_options_reports_derived_settings(mask_dataset, tmp_path, run_cli):
    image_path = mask_dataset.samples[0].image_source
    result = run_cli("train", image_path.parent, "--out", tmp_path, "SOLVER.MAX_ITER", 3)
    assert "Model: grains" in result.stderr
    assert "6 crops of 192 px" in result.stderr
    assert "These chose the weights and the score threshold" in result.stdout
    assert "These chose the weights" in (tmp_path / "report.html").read_text()

    predictor = d2agri.load(tmp_path)
    assert predictor.class_names == ("seed",)
    assert not predictor.metadata.any_magnification
    assert len(predictor(image_path)) == SEEDS_PER_IMAGE


def test_configure_from_labels_records_box_only_labels(box_dataset):
    assert configure_from_labels(read_config("filter_bag"), box_dataset, box_dataset).from_boxes


@pytest.mark.parametrize(
    ("device", "image_count", "expected_minutes", "expected_batch_size"),
    [("cpu", 2, 5, 6), ("cpu", 400, 30, 6), ("cuda", 2, 3, 24)],
)
def test_configure_from_labels_derives_minutes_and_batch_size(
    mask_dataset, device, image_count, expected_minutes, expected_batch_size
):
    cfg = read_config("pecan", ["MODEL.DEVICE", device])
    train_dataset = replace(mask_dataset, samples=mask_dataset.samples[:1] * image_count)
    configure_from_labels(cfg, train_dataset, mask_dataset)
    assert expected_minutes == cfg.SOLVER.MINUTES
    assert expected_batch_size == cfg.SOLVER.IMS_PER_BATCH
