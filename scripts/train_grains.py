"""Reproduces the bundled `grains` model: generates its procedural scenes, trains on them, and writes d2agri/shipped/.

    python scripts/train_grains.py RUN_DIRECTORY [KEY VALUE ...]

Scene generation and training are seeded. If RUN_DIRECTORY has a checkpoint, training resumes from it.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from d2agri.checkpoint.model_file import read_model, save_model
from d2agri.cli.terminal import terminal_session
from d2agri.config.loading import read_config
from d2agri.data.records import Dataset, LabeledImage
from d2agri.data.synthetic.procedural_scenes import generate_procedural_scene
from d2agri.io.images import EmbeddedImage, encode_image
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY
from d2agri.workflows.onnx_export import export
from d2agri.workflows.training import train_from_config

SCENE_COUNT = 7000
VALIDATION_SCENE_COUNT = 50
SEED = 0

# The scale search starts at INITIAL_INPUT_SIZE, and then resizes the image so that instances have TARGET_OBJECT_SIZE.
INITIAL_INPUT_SIZE = 640
TARGET_OBJECT_SIZE = 34.0
# Validation selects 0.48, which gives more false positives on real clutter. This value and TARGET_OBJECT_SIZE were
# tuned on the field datasets.
MIN_SCORE = 0.6

# The sample counts that fine-tuning takes from the `rice` config, which trains on small crops. Keys under MODEL.
SAMPLING_KEYS = {
    "RPN": ("BATCH_SIZE_PER_IMAGE", "PRE_NMS_TOPK_TRAIN", "POST_NMS_TOPK_TRAIN"),
    "ROI_HEADS": ("BATCH_SIZE_PER_IMAGE",),
    "ROI_MASK_HEAD": ("MASKS_PER_PHOTO",),
}
# The keys that fine-tuning derives from its labels.
DERIVED_KEYS = (
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "INPUT.CROP_SIZE",
    "INPUT.TARGET_OBJECT_SIZE",
    "TEST.DETECTIONS_PER_IMAGE",
)


def generate_sample(index: int) -> LabeledImage:
    """Generate the scene with this index, with its image encoded in memory."""
    image, labels = generate_procedural_scene(np.random.default_rng([SEED, index]))
    name = f"{index}.jpg"
    split = "val" if index < VALIDATION_SCENE_COUNT else "train"
    return LabeledImage(name, EmbeddedImage(Path(name), encode_image(image)), labels, labels[:0], split)


def generate_dataset(scene_count: int) -> Dataset:
    """Generate `scene_count` scenes, with one process per core."""
    with ProcessPoolExecutor(initializer=cv2.setNumThreads, initargs=(0,)) as executor:
        samples = list(executor.map(generate_sample, range(scene_count), chunksize=25))
    return Dataset(samples, ("grain",))


def write_bundled_model(trained_model_path: Path) -> None:
    """Configure the trained model for any magnification and for fine-tuning, and save it in both formats."""
    cfg, metadata, weights = read_model(trained_model_path)

    sizes = replace(metadata.sizes, median_object=TARGET_OBJECT_SIZE)
    metadata = replace(metadata, min_score=MIN_SCORE, sizes=sizes, any_magnification=True)
    cfg.INPUT.MIN_SIZE_TEST = INITIAL_INPUT_SIZE
    cfg.INPUT.MAX_SIZE_TEST = INITIAL_INPUT_SIZE

    # Fine-tuning uses the schedule and the augmentation of `pecan`.
    pecan_cfg = read_config("pecan")
    cfg.SOLVER = pecan_cfg.SOLVER
    cfg.TEST.VALIDATIONS = pecan_cfg.TEST.VALIDATIONS
    cfg.INPUT.AUGMENT = pecan_cfg.INPUT.AUGMENT
    cfg.INPUT.AUGMENT.PASTE = 0.0
    # Color jitter is weak, since classes often differ only in color.
    cfg.INPUT.AUGMENT.SATURATION = 0.1
    cfg.INPUT.AUGMENT.HUE = 1.0

    rice_cfg = read_config("rice")
    for section, keys in SAMPLING_KEYS.items():
        for key in keys:
            cfg.MODEL[section][key] = rice_cfg.MODEL[section][key]
    cfg.DERIVED = list(DERIVED_KEYS)

    model_path = BUNDLED_MODEL_DIRECTORY / "grains.safetensors"
    save_model(model_path, cfg, metadata, weights)
    export(model_path, BUNDLED_MODEL_DIRECTORY / "grains.onnx")


def main() -> None:
    run_directory = Path(sys.argv[1])
    overrides = sys.argv[2:]
    with terminal_session() as progress:
        cfg = read_config("rice/grains", overrides)
        dataset = generate_dataset(SCENE_COUNT)
        resume = (run_directory / "checkpoint.pt").exists()
        train_from_config(cfg, dataset, None, run_directory, resume, overrides, progress, time.monotonic())
        write_bundled_model(run_directory / "model.safetensors")


if __name__ == "__main__":
    main()
