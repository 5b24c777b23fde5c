"""d2agri's models, as a Detectron2 project.

Importing this package registers its meta-architectures, backbones, proposal generator and heads in Detectron2's
registries. `add_config` adds their keys to a Detectron2 config.
"""

import warnings

from d2agri import compat as compat
from d2agri.config.defaults import add_config
from d2agri.config.loading import read_config
from d2agri.modeling import detectron2_patches
from d2agri.modeling.backbone import darknet, timm_backbone
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.modeling.meta_arch.rcnn import ProduceRCNN
from d2agri.modeling.meta_arch.yolact import YOLACT
from d2agri.modeling.meta_arch.yolov3 import YOLOv3
from d2agri.modeling.necks import fpn, recursive_fpn
from d2agri.modeling.proposal_generator import rpn
from d2agri.modeling.roi_heads import boundary_mask_head, roi_heads

# Detectron2's anchor generator calls torch.meshgrid without the `indexing` argument.
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")

__all__ = [
    "YOLACT",
    "Detector",
    "ProduceRCNN",
    "YOLOv3",
    "add_config",
    "boundary_mask_head",
    "darknet",
    "detectron2_patches",
    "fpn",
    "read_config",
    "recursive_fpn",
    "roi_heads",
    "rpn",
    "timm_backbone",
]
