"""Renders docs/images/papers: trains each paper's network on synthetic images, and draws its output on an unseen one.

python scripts/render_paper_images.py WORK_DIRECTORY [PAPER ...] [--minutes N]
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

import d2agri
from d2agri.data.synthetic.scenes import (
    Color,
    SyntheticObject,
    draw_scene,
    generate_nut_scene,
    save_scene,
    scatter_objects,
)
from d2agri.io.images import write_image
from d2agri.reporting.overlays import build_detection_shapes, draw_overlay
from d2agri.structures import Detections
from d2agri.workflows.training import train

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs/images/papers"
IMAGE_HEIGHT = 300
IMAGE_WIDTH = 400
TRAIN_IMAGE_COUNT = 20
VALIDATION_IMAGE_COUNT = 2
# The seeds below this one generate the dataset.
TEST_SEED = TRAIN_IMAGE_COUNT + VALIDATION_IMAGE_COUNT
# The backbones of these papers are initialized randomly, so that the script needs no large download.
RANDOMLY_INITIALIZED_PAPERS = ("pecan", "seedling")

# BGR
LEAF_COLOR = (60, 170, 80)
STEEL_COLOR = (170, 180, 185)


class SceneConfig(NamedTuple):
    """A scene of `object_count` objects, each a random one of `templates` at a random position and angle."""

    background: Color
    object_count: int
    templates: list[SyntheticObject]


# The pecan scenes come from `generate_nut_scene`.
SCENE_CONFIGS = {
    "rice": SceneConfig(
        background=(45, 40, 40),
        object_count=90,
        templates=[SyntheticObject("grain", 0, 0, 38, 13, color=(190, 205, 210))],
    ),
    "seedling": SceneConfig(
        background=(40, 55, 70),
        object_count=12,
        templates=[SyntheticObject("leaf", 0, 0, length, 0.7 * length, color=LEAF_COLOR) for length in (45, 60, 75)],
    ),
    "tomato": SceneConfig(
        background=(50, 90, 50),
        object_count=9,
        templates=[
            SyntheticObject("ripe", 0, 0, 56, 52, color=(50, 50, 220)),
            SyntheticObject("green", 0, 0, 46, 42, color=(80, 190, 130)),
        ],
    ),
    "filter_bag": SceneConfig(
        background=(70, 70, 70),
        object_count=6,
        templates=[
            SyntheticObject("round", 0, 0, 70, 70, 0, STEEL_COLOR, "rim"),
            SyntheticObject("oval", 0, 0, 90, 50, 0, STEEL_COLOR, "rim"),
        ],
    ),
}
PAPERS = ["pecan", *SCENE_CONFIGS]


def generate_scene(paper: str, seed: int) -> tuple[np.ndarray, Detections]:
    """Return an (H, W, 3) BGR image of the paper's objects, and its labels."""
    if paper == "pecan":
        return generate_nut_scene(seed)
    config = SCENE_CONFIGS[paper]
    rng = np.random.default_rng(seed)
    template_indices = rng.integers(len(config.templates), size=config.object_count)
    objects = [config.templates[index] for index in template_indices]
    objects = scatter_objects(objects, IMAGE_HEIGHT, IMAGE_WIDTH, rng)
    return draw_scene(objects, IMAGE_HEIGHT, IMAGE_WIDTH, seed, config.background)


def train_model(paper: str, dataset_directory: Path, run_directory: Path, minutes: float) -> None:
    """Generate a dataset in `dataset_directory`, and train the paper's network on it for `minutes`."""
    for seed in range(TEST_SEED):
        split = "train" if seed < TRAIN_IMAGE_COUNT else "val"
        image, labels = generate_scene(paper, seed)
        save_scene(dataset_directory / split / f"{seed}.png", image, labels)

    overrides = ["TEST.VALIDATIONS", "1"]
    if paper in RANDOMLY_INITIALIZED_PAPERS:
        overrides += ["MODEL.TIMM.WEIGHTS", "random"]
    train(dataset_directory, run_directory, model=f"{paper}/paper", minutes=minutes, settings=overrides)


def draw_predictions(paper: str, run_directory: Path) -> np.ndarray:
    """Return the (H, W, 3) BGR overlay of a trained model's detections in the test scene."""
    model = d2agri.load(run_directory)
    image, _ = generate_scene(paper, TEST_SEED)
    input_scale = model.resize_transform.compute_scale(*image.shape[:2])
    shapes = build_detection_shapes(model(image, input_scale))
    if len(model.class_names) == 1:
        shapes = [shape._replace(caption="") for shape in shapes]
    return draw_overlay(image, shapes, IMAGE_WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="for the datasets and runs; a finished run is reused")
    parser.add_argument("papers", nargs="*", help=f"default: {' '.join(PAPERS)}")
    parser.add_argument("--minutes", type=float, default=3, help="the training time of each network")
    args = parser.parse_args()

    for paper in args.papers or PAPERS:
        run_directory = args.work_directory / paper / "run"
        if not (run_directory / "report.html").exists():
            train_model(paper, args.work_directory / paper / "images", run_directory, args.minutes)
        write_image(OUTPUT_DIRECTORY / f"{paper}.jpg", draw_predictions(paper, run_directory))


if __name__ == "__main__":
    main()
