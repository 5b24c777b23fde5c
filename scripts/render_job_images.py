"""Renders docs/images: the overlay of each job, from the labels of a synthetic scene.

python scripts/render_job_images.py
"""

import shutil
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from d2agri.calibration.scale import PIXEL_SCALE, FixedScale, ReferenceScale, Scale
from d2agri.data.synthetic.scenes import (
    COIN_DIAMETER_MM,
    SyntheticObject,
    draw_scene,
    generate_nut_scene,
    save_scene,
    scatter_objects,
)
from d2agri.structures import Detections
from d2agri.workflows.inspection import measure

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs/images"
IMAGE_HEIGHT = 420
IMAGE_WIDTH = 640

# BGR
GRAIN_COLOR = (190, 205, 210)
LEAF_COLOR = (60, 170, 80)
RIPE_TOMATO_COLOR = (50, 50, 220)
GREEN_TOMATO_COLOR = (80, 190, 130)
STEEL_COLOR = (170, 180, 185)

FOCAL_LENGTH_PX = 570
TOMATO_DIAMETER_MM = 70
BACKGROUND_DEPTH_MM = 2000


class JobExample(NamedTuple):
    """The inputs of one job.

    Attributes:
        image: (H, W, 3) BGR.
        settings: YAML lines for the job file.
        depth_map: (H, W) uint16, in millimeters.
    """

    image: np.ndarray
    labels: Detections
    scale: Scale = PIXEL_SCALE
    settings: str = ""
    depth_map: np.ndarray | None = None


def create_grains(rng: np.random.Generator) -> list[SyntheticObject]:
    """Return rice grains without positions, of which about a quarter are broken."""
    lengths = rng.choice([52, 50, 54, 28], size=110)
    return [SyntheticObject("grain", 0, 0, length, 16, color=GRAIN_COLOR) for length in lengths]


def create_seedlings(rng: np.random.Generator) -> list[SyntheticObject]:
    """Return seedlings in about 80% of the cells of a 3 x 5 tray."""
    stages = [("cotyledon", 36), ("true_leaf", 62)]
    seedlings = []
    for row, column in product(range(3), range(5)):
        stage, length = stages[rng.integers(len(stages))]
        if rng.random() < 0.8:
            x = 105 + 110 * column
            y = 100 + 110 * row
            angle = rng.uniform(0, 180)
            seedlings.append(SyntheticObject(stage, x, y, length, 0.8 * length, angle, LEAF_COLOR))
    return seedlings


def build_pecan_example() -> JobExample:
    image, labels = generate_nut_scene(seed=203)
    return JobExample(image, labels, ReferenceScale("reference", COIN_DIAMETER_MM))


def build_rice_example(grains: list[SyntheticObject], rng: np.random.Generator) -> JobExample:
    scattered_grains = scatter_objects(grains, IMAGE_HEIGHT, IMAGE_WIDTH, rng)
    image, labels = draw_scene(scattered_grains, IMAGE_HEIGHT, IMAGE_WIDTH, background=(45, 40, 40))
    return JobExample(image, labels, FixedScale(0.12))


def build_seedling_example(seedlings: list[SyntheticObject]) -> JobExample:
    image, labels = draw_scene(seedlings, IMAGE_HEIGHT, IMAGE_WIDTH, background=(40, 55, 70))
    settings = "tray: {rows: 3, columns: 5, corners: [[60, 40], [580, 40], [620, 380], [20, 380]]}"
    return JobExample(image, labels, settings=settings)


def build_tomato_example() -> JobExample:
    """The tomatoes have one diameter, so their apparent sizes determine their depths."""
    tomatoes = [
        SyntheticObject("ripe", 130, 150, 110, 110, color=RIPE_TOMATO_COLOR),
        SyntheticObject("green", 300, 120, 80, 80, color=GREEN_TOMATO_COLOR),
        SyntheticObject("ripe", 470, 190, 70, 70, color=RIPE_TOMATO_COLOR),
        SyntheticObject("ripe", 330, 310, 90, 90, color=RIPE_TOMATO_COLOR),
    ]
    image, labels = draw_scene(tomatoes, IMAGE_HEIGHT, IMAGE_WIDTH, background=(50, 90, 50))

    depth_map = np.full((IMAGE_HEIGHT, IMAGE_WIDTH), BACKGROUND_DEPTH_MM, np.uint16)
    y, x = np.mgrid[:IMAGE_HEIGHT, :IMAGE_WIDTH]
    for tomato in tomatoes:
        is_inside = np.hypot(y - tomato.y, x - tomato.x) < tomato.length / 2
        depth_map[is_inside] = TOMATO_DIAMETER_MM * FOCAL_LENGTH_PX / tomato.length

    settings = f"camera: {{fx: {FOCAL_LENGTH_PX}, fy: {FOCAL_LENGTH_PX}, cx: 320, cy: 210}}"
    return JobExample(image, labels, settings=settings, depth_map=depth_map)


def build_filter_bag_example() -> JobExample:
    openings = [
        SyntheticObject("dn130", 110, 210, 130, 130, 30, STEEL_COLOR, "rim"),
        SyntheticObject("dn160", 300, 210, 160, 159, 30, STEEL_COLOR, "rim"),
        SyntheticObject("oval", 510, 210, 180, 100, 30, STEEL_COLOR, "rim"),
    ]
    image, labels = draw_scene(openings, IMAGE_HEIGHT, IMAGE_WIDTH, background=(70, 70, 70))
    return JobExample(image, labels, FixedScale(1))


def build_examples() -> dict[str, JobExample]:
    """Return the example of each job, by its name."""
    # The scenes share one generator, so the order of these calls determines the images.
    rng = np.random.default_rng(0)
    grains = create_grains(rng)
    seedlings = create_seedlings(rng)
    return {
        "pecan": build_pecan_example(),
        "rice": build_rice_example(grains, rng),
        "seedling": build_seedling_example(seedlings),
        "tomato": build_tomato_example(),
        "filter_bag": build_filter_bag_example(),
    }


def write_overlay(path: Path, job_name: str, example: JobExample) -> None:
    """Run `measure` on an example, and copy its overlay to `path`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_directory = Path(temporary_directory, "input")
        output_directory = Path(temporary_directory, "output")
        job_path = Path(temporary_directory, "job.yaml")

        save_scene(input_directory / "scene.jpg", example.image, example.labels)
        if example.depth_map is not None:
            Image.fromarray(example.depth_map).save(input_directory / "scene_depth.png")
        job_path.write_text(f"job: {job_name}\n{example.settings}")

        measure(input_directory, output_directory, str(job_path), example.scale)
        shutil.copy(output_directory / "overlays/scene.jpg", path)


def main() -> None:
    for job_name, example in build_examples().items():
        write_overlay(OUTPUT_DIRECTORY / f"{job_name}.jpg", job_name, example)


if __name__ == "__main__":
    main()
