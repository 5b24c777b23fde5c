"""Run Detectron2's stock RetinaNet on d2agri's deformable backbone, and filter its boxes with d2agri's Soft-NMS."""

import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

import d2agri
from d2agri.modeling import add_config

cfg = get_cfg()
add_config(cfg)
cfg.MODEL.DEVICE = "cpu"
cfg.MODEL.META_ARCHITECTURE = "RetinaNet"
cfg.MODEL.BACKBONE.NAME = "build_timm_fpn_backbone"
cfg.MODEL.TIMM.NAME = "resnet18"
cfg.MODEL.TIMM.WEIGHTS = "random"
cfg.MODEL.TIMM.DEFORM_STAGES = ["res4", "res5"]
cfg.MODEL.FPN.IN_FEATURES = ["res3", "res4", "res5"]
cfg.MODEL.RETINANET.IN_FEATURES = ["p3", "p4", "p5"]
cfg.MODEL.RETINANET.NUM_CLASSES = 1
# The model is untrained, so keep boxes of any score. An IoU threshold of 1 disables RetinaNet's own NMS.
cfg.MODEL.RETINANET.SCORE_THRESH_TEST = 0.0
cfg.MODEL.RETINANET.NMS_THRESH_TEST = 1.0

torch.manual_seed(0)
model = build_model(cfg).eval()
image = torch.rand(3, 128, 160) * 255
with torch.no_grad():
    instances = model([{"image": image}])[0]["instances"]

keep, scores, boxes = d2agri.ops.soft_nms(instances.pred_boxes.tensor, instances.scores, score_floor=0, max_out=10)
detections = d2agri.from_instances(instances[keep], ["object"])
print(f"{len(detections)} of {len(instances)} boxes kept")
