import csv
import gc
import json
import os
import random
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock

import d2agri
from d2agri.checkpoint.metadata import ModelMetadata, TrainingSizes
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.inference.predictor import Predictor
from d2agri.io.images import resize_image
from d2agri.structures import Detections
from d2agri.structures.mask import extract_components

# Importing torch and tracing models create millions of objects, which the garbage collector would scan repeatedly.
gc.set_threshold(200_000)

TRAINED_RUN_OVERRIDES = """
SOLVER.MAX_ITER 400  SOLVER.BASE_LR 0.006  SOLVER.BACKBONE_LR_FACTOR 1  SOLVER.IMS_PER_BATCH 4
TEST.VALIDATIONS 1  INPUT.AUGMENT.SCALE [0.85,1.2]  INPUT.AUGMENT.PASTE 0
"""


def seed_global_rngs():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


# Seeding each fixture too makes a shared one independent of the test that requests it first.
@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    seed_global_rngs()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_global_rngs()


def get_small_model_overrides(config_name):
    """Return KEY VALUE pairs that keep a config's components, but make them small and randomly initialized."""
    overrides = {
        "MODEL.TIMM.WEIGHTS": "random",
        "MODEL.FPN.OUT_CHANNELS": 32,
        "MODEL.YOLACT.PROTOTYPES": 8,
        "MODEL.YOLACT.MASKS_PER_PHOTO": 12,
        "MODEL.YOLO.NECK_DIMS": [16, 24, 32],
        "MODEL.DARKNET.WIDTH": 4,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
        "MODEL.ROI_MASK_HEAD.MASKS_PER_PHOTO": 4,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": 64,
        "INPUT.MIN_SIZE_TEST": 128,
        "INPUT.MAX_SIZE_TEST": 128,
        "INPUT.CROP_SIZE": 128,
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.AMP.ENABLED": False,
    }
    if not config_name.startswith("rice"):
        overrides["MODEL.TIMM.ARGS"] = {"layers": [1, 1, 1, 1], "channels": [16, 16, 32, 32]}
        if "/" not in config_name:
            # The fast configs use a MobileNet, which does not take these arguments.
            overrides["MODEL.TIMM.NAME"] = "resnet18"
    if config_name.endswith("paper"):
        overrides["MODEL.YOLACT.PROTO_DIMS"] = [16, 0, 16]
    return [argument for key, value in overrides.items() for argument in (key, str(value))]


@pytest.fixture(scope="session")
def small_model_overrides():
    return get_small_model_overrides


@pytest.fixture(scope="session")
def create_shared_directory(tmp_path_factory):
    """Return a function that creates a named directory once, in the first pytest-xdist worker that asks for it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def create_directory(name, populate_directory):
        directory = root / name
        done_marker = root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done_marker.exists():
                directory.mkdir(exist_ok=True)
                populate_directory(directory)
                done_marker.touch()
        return directory

    return create_directory


@pytest.fixture(scope="session")
def two_image_dataset(tmp_path_factory):
    """A Labelme directory of two 128 x 128 images, with nuts and a coin that is 30 pixels in diameter."""
    directory = tmp_path_factory.mktemp("two_images")
    coin_appearance = {"length": 30, "width": 30, "color": (200, 200, 200), "texture": "rim"}
    scenes = [
        [
            SyntheticObject("nut", 35, 35, 48, 26, 20),
            SyntheticObject("nut", 90, 85, 44, 28, 110),
            SyntheticObject("coin", 95, 28, **coin_appearance),
        ],
        [
            SyntheticObject("nut", 80, 40, 52, 28, 150),
            SyntheticObject("coin", 36, 92, **coin_appearance),
        ],
    ]
    for index, objects in enumerate(scenes):
        image, labels = draw_scene(objects, 128, 128, seed=index)
        save_scene(directory / f"{index}.png", image, labels)
    return directory


@pytest.fixture(scope="session")
def trained_run_directory(create_shared_directory, two_image_dataset):
    """The run directory of a small pecan model that is overfitted to `two_image_dataset`. Do not modify it."""
    from d2agri.workflows.training import train

    def train_model(directory):
        overrides = get_small_model_overrides("pecan") + TRAINED_RUN_OVERRIDES.split()
        train(two_image_dataset, directory, two_image_dataset, "pecan", settings=overrides)

    return create_shared_directory("trained", train_model)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Return a function that runs `d2agri` in this process, and returns a `subprocess.CompletedProcess`."""
    from d2agri.cli.main import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["d2agri", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        exit_code = exit_info.value.code or 0
        if isinstance(exit_code, str):
            # The interpreter prints such a message and exits with status 1.
            stderr += f"{exit_code}\n"
            exit_code = 1
        return subprocess.CompletedProcess(arguments, exit_code, stdout, stderr)

    return run_command


@pytest.fixture(scope="session")
def read_output():
    """Return a function that parses a CSV, JSON Lines or JSON output file."""

    def read_file(path):
        if path.suffix == ".csv":
            with path.open(encoding="utf-8-sig", newline="") as file:
                return list(csv.DictReader(file))
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in text.splitlines()]
        return json.loads(text)

    return read_file


class ThresholdBackend:
    """A backend that detects each bright connected component of a plausible area as a grain."""

    class_names = ("grain",)

    def __init__(self, cfg, metadata):
        self.cfg = cfg
        self.metadata = metadata

    def describe_device(self):
        return "cpu, with a threshold"

    def __call__(self, image, input_size, *score_thresholds, **named_score_thresholds):
        height, width = image.shape[:2]
        input_height, input_width = input_size
        is_bright = resize_image(image, input_height, input_width)[:, :, 2] > 150
        components = extract_components(is_bright, connectivity=8, min_area=41)
        input_to_image = np.array([[width / input_width, 0, 0], [0, height / input_height, 0]])
        masks = [mask.warp_affine(input_to_image, height, width) for mask in components if mask.area < 3000]
        boxes = [mask.box for mask in masks]
        return Detections.from_arrays(boxes, [0] * len(masks), self.class_names, height, width, masks=masks)


@pytest.fixture(scope="session")
def make_threshold_predictor():
    """Return a function that makes a predictor with a `ThresholdBackend`, whose counts are known exactly."""
    from d2agri.config.loading import read_config

    @cache
    def read_sized_config(input_size):
        return read_config("rice", ["INPUT.MIN_SIZE_TEST", str(input_size), "INPUT.MAX_SIZE_TEST", str(input_size)])

    def make_predictor(input_size=256, **metadata_fields):
        metadata = ModelMetadata(sizes=TrainingSizes(median_object=22, largest_object=34), **metadata_fields)
        return Predictor(ThresholdBackend(read_sized_config(input_size).clone(), metadata))

    return make_predictor


@pytest.fixture(scope="session")
def grains_predictor():
    return d2agri.load("grains", "cpu")


@pytest.fixture
def run_job(run_cli, read_output, tmp_path):
    """Return a function that runs `d2agri measure` with a job's YAML text on named scenes.

    A scene is a list of `SyntheticObject`, or an (image, labels) tuple. The result has the attributes of a
    `subprocess.CompletedProcess`, and the content of each CSV and JSON output under its stem.
    """
    image_directory = tmp_path / "photos"
    job_path = tmp_path / "job.yaml"
    output_directory = tmp_path / "out"

    def run_measure(job_yaml, scenes, *options, size=(400, 600)):
        for name, scene in scenes.items():
            image, labels = draw_scene(scene, *size) if isinstance(scene, list) else scene
            save_scene(image_directory / f"{name}.png", image, labels)
        job_path.write_text(job_yaml)
        result = run_cli("measure", image_directory, "--job", job_path, "--out", output_directory, *options)
        outputs = {}
        for path in output_directory.glob("[!.]*"):
            if path.suffix in (".csv", ".json", ".jsonl"):
                outputs[path.stem] = read_output(path)
        return SimpleNamespace(**outputs, **vars(result))

    return run_measure
