"""A smoke test of training on a device."""

import torch
from detectron2.utils.events import EventStorage

from d2agri.checkpoint.model_file import load_model
from d2agri.data.loader import BatchDataset
from d2agri.data.records import LabeledImage
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.engine.solver import Solver
from d2agri.io.images import EmbeddedImage, encode_image
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

IMAGE_SIZE = 64


def run_test_step(device: str) -> None:
    """Run one training step of the bundled model on a synthetic image, which also runs the compiled operators.

    Raises:
        ArithmeticError: if the loss is not finite. Exceptions from torch and the operators propagate.
    """
    model, cfg, _ = load_model(BUNDLED_MODEL_DIRECTORY / "grains.safetensors", device)
    cfg.INPUT.MIN_SIZE_TEST = IMAGE_SIZE
    cfg.INPUT.MAX_SIZE_TEST = IMAGE_SIZE
    cfg.INPUT.CROP_SIZE = IMAGE_SIZE
    cfg.SEED = 0
    cfg.SOLVER.IMS_PER_BATCH = 2

    grain = SyntheticObject("grain", IMAGE_SIZE / 2, IMAGE_SIZE / 2, length=30, width=16)
    image, labels = draw_scene([grain], IMAGE_SIZE, IMAGE_SIZE)
    image_source = EmbeddedImage(BUNDLED_MODEL_DIRECTORY, encode_image(image))
    sample = LabeledImage("test", image_source, labels, crowds=labels[:0])
    with EventStorage(), torch.enable_grad():
        solver = Solver(cfg, model.train())
        batch = BatchDataset(cfg, [sample])[0]
        losses = solver.step(batch, step=0, completed_fraction=0)
    if losses is None:
        raise ArithmeticError("the loss is not finite")
