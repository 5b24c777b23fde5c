"""Models and inputs for tests that build a network from a bundled config."""

import torch
from detectron2.structures import BitMasks, Boxes, Instances

from d2agri.checkpoint.model_file import build_detector
from d2agri.modeling import read_config
from d2agri.utils.filesystem import CONFIG_DIRECTORY

# Every config of d2agri's own models, such as "rice/fast" or "pecan/ablation/resnet_ciou_iou".
CONFIG_NAMES = sorted(
    path.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix()
    for path in CONFIG_DIRECTORY.rglob("*.yaml")
    if path.parent.name not in ("base", "jobs", "stock")
)
# Keep the heads cheap, and make an untrained model return between 1 and 5 detections.
FEW_DETECTIONS_OVERRIDES = [
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "16"),
    *("TEST.DETECTIONS_PER_IMAGE", "5"),
    *("MODEL.SCORE_FLOOR", "0"),
]


def make_dataset_dict(boxes, image_size=96):
    """Return a Detectron2 training input: a random square image whose masks fill `boxes`, with alternating classes."""
    gt_boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    gt_masks = torch.zeros(len(gt_boxes), image_size, image_size, dtype=torch.bool)
    for mask, (x1, y1, x2, y2) in zip(gt_masks, gt_boxes.int(), strict=True):
        mask[y1:y2, x1:x2] = True
    instances = Instances((image_size, image_size))
    instances.gt_boxes = Boxes(gt_boxes)
    instances.gt_classes = torch.arange(len(gt_boxes)) % 2
    instances.gt_masks = BitMasks(gt_masks)
    return {"image": torch.randint(255, (3, image_size, image_size), dtype=torch.uint8), "instances": instances}


def build_test_model(config_name, *overrides):
    """Return a config with two classes, and its model on the CPU with seeded random weights."""
    cfg = read_config(config_name, ["MODEL.TIMM.WEIGHTS", "random", "MODEL.DEVICE", "cpu", *overrides])
    cfg.MODEL.CLASS_NAMES = ["a", "b"]
    torch.manual_seed(0)
    return cfg, build_detector(cfg)
