import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks
from PIL import ExifTags, Image

from d2agri.data.dataset import read_dataset
from d2agri.data.loader import BatchDataset
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene, scatter_objects
from d2agri.engine.anchor_fitting import cluster_anchors
from d2agri.engine.auto_config import configure_from_labels
from d2agri.engine.solver import compute_lr_factor
from d2agri.modeling import read_config

FOREGROUND_THRESHOLD = 165


@pytest.fixture
def grain_dataset(tmp_path):
    """One image of 70 white grains on black, stored rotated with an EXIF orientation."""
    grain = SyntheticObject("grain", 0, 0, 60, 24, 0, (255, 255, 255), "plain")
    objects = scatter_objects([grain] * 70, 600, 900, np.random.default_rng(0))
    image, labels = draw_scene(objects, 600, 900, background=(0, 0, 0))
    save_scene(tmp_path / "a.png", image, labels)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(image)).save(tmp_path / "a.png", exif=exif)
    return read_dataset(tmp_path)


@pytest.mark.parametrize(
    "overrides", ["INPUT.AUGMENT.PASTE 0", "INPUT.AUGMENT.PASTE 1", "INPUT.STRETCH true INPUT.AUGMENT.PASTE 0"]
)
def test_batch_dataset_keeps_masks_and_boxes_aligned_with_augmented_image(grain_dataset, overrides):
    cfg = read_config("pecan", overrides.split())
    configure_from_labels(cfg, grain_dataset, grain_dataset)

    _, images, targets = BatchDataset(cfg, grain_dataset.samples)[3]

    pixel_indices = torch.arange(cfg.INPUT.CROP_SIZE)
    for image_index, image in enumerate(images):
        instance_indices = targets.valid_mask[image_index].nonzero()[:, 0]
        gt_masks = BitMasks(targets.masks.gather_pixels(image_index, instance_indices, pixel_indices, pixel_indices))
        gt_boxes = targets.boxes[image_index, instance_indices]
        expected_foreground = image[..., 0] > FOREGROUND_THRESHOLD
        actual_foreground = gt_masks.tensor.any(dim=0)
        intersection_area = (expected_foreground & actual_foreground).sum()
        union_area = (expected_foreground | actual_foreground).sum()

        assert union_area > 0
        assert intersection_area >= 0.85 * union_area
        assert (gt_masks.get_bounding_boxes().tensor - gt_boxes).abs().max() <= 1


def test_configure_from_labels_derives_sizes_limit_and_anchors(grain_dataset):
    cfg = read_config("tomato", ["INPUT.CROP_SIZE", "256"])

    metadata = configure_from_labels(cfg, grain_dataset, grain_dataset)

    assert metadata.sizes.median_object == pytest.approx(cfg.INPUT.TARGET_OBJECT_SIZE, abs=1)
    assert not metadata.from_boxes
    assert cfg.TEST.DETECTIONS_PER_IMAGE == 140
    assert cfg.INPUT.CROP_SIZE == 256
    assert len(cfg.MODEL.YOLO.ANCHORS) == 9


def test_cluster_anchors_recovers_cluster_centers():
    expected = np.array([[10, 20], [60, 30], [100, 150]])
    box_sizes = expected.repeat(50, axis=0) * np.random.default_rng(0).normal(1, 0.03, (150, 2))

    assert cluster_anchors(box_sizes, 3) == pytest.approx(expected, rel=0.02)


def test_compute_lr_factor_scales_warmup_and_decay_steps_to_short_run():
    solver_cfg = read_config("pecan/paper").SOLVER
    progress_fractions = (0, 0.1, 0.34, 0.36, 0.99)

    actual = [compute_lr_factor(solver_cfg, round(100 * fraction), fraction) for fraction in progress_fractions]

    assert actual == pytest.approx([0.1, 1, 1, 0.1, 1e-4])
