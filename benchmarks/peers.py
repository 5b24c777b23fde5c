"""Third-party baselines, configured to do the same work as a d2agri model. Only the benchmarks need Ultralytics.

The baselines have no trained weights for these objects, so each is configured to return a given number of detections.
"""

import importlib.metadata
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import torch
import torch.nn.functional as F
import torchvision
from detectron2.config import CfgNode, get_cfg
from torch import Tensor

from d2agri.modeling.box_selection import NMSConfig, NMSOutput

THREAD_COUNT = torch.get_num_threads()

# Ultralytics reads these when it is imported.
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_VERBOSE="false",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=tempfile.mkdtemp(),
    OMP_NUM_THREADS=str(THREAD_COUNT),  # Ultralytics would set it to 1, which affects d2agri too
)


def get_ultralytics_version() -> str:
    """Return the installed version without importing Ultralytics, which changes OpenCV's thread count."""
    return importlib.metadata.version("ultralytics")


def _restore_thread_counts(model: Any) -> None:
    """Undo Ultralytics' process-wide limits: one thread for OpenCV, and all cores but one for torch."""
    cv2.setNumThreads(THREAD_COUNT)
    model.add_callback("on_predict_start", lambda _: torch.set_num_threads(THREAD_COUNT))


@cache
def load_yolo(model_name: str) -> Any:
    """Build an Ultralytics model, such as "yolo26n-seg", with random weights."""
    from ultralytics import YOLO

    model = YOLO(f"{model_name}.yaml")
    _restore_thread_counts(model)
    return model


@cache
def load_exported_yolo(model_name: str, input_size: int, output_directory: Path) -> Any:
    """Export an Ultralytics model with random weights to ONNX in `output_directory`, and load that file.

    Its OpenVINO export requires `torch.jit.trace`, which the supported torch does not have.
    """
    from ultralytics import YOLO

    weights_path = output_directory / f"{model_name}.pt"
    YOLO(f"{model_name}.yaml").save(weights_path)
    onnx_path = YOLO(weights_path).export(format="onnx", imgsz=input_size, device="cpu", simplify=False, nms=False)
    model = YOLO(onnx_path)
    _restore_thread_counts(model)
    return model


def get_yolo_options(input_size: int, object_count: int, device: str) -> dict[str, Any]:
    """Return the arguments of `YOLO.predict` for `object_count` detections with full-resolution masks.

    They select the NMS-free head, since random weights would pass far more boxes to NMS than trained ones.
    """
    return {
        "imgsz": input_size,
        "conf": 1e-9,
        "max_det": max(object_count, 1),
        "retina_masks": True,
        "device": device,
        "half": device != "cpu",
        "nms": False,
        "verbose": False,
    }


def get_mask_rcnn_config(device: str, class_count: int) -> CfgNode:
    """Return the config of Detectron2's mask_rcnn_R_50_FPN_1x."""
    backbone_features = ["res2", "res3", "res4", "res5"]
    pyramid_features = ["p2", "p3", "p4", "p5", "p6"]
    model_overrides = {
        "DEVICE": device,
        "MASK_ON": True,
        # The model zoo's weights expect unscaled pixels, on which random weights overflow.
        "PIXEL_STD": [57.375, 57.12, 58.395],
        "BACKBONE": {"NAME": "build_resnet_fpn_backbone"},
        "RESNETS": {"OUT_FEATURES": backbone_features},
        "FPN": {"IN_FEATURES": backbone_features},
        "ANCHOR_GENERATOR": {"SIZES": [[32], [64], [128], [256], [512]]},
        "RPN": {
            "IN_FEATURES": pyramid_features,
            "PRE_NMS_TOPK_TRAIN": 2000,
            "PRE_NMS_TOPK_TEST": 1000,
            "POST_NMS_TOPK_TRAIN": 1000,
        },
        "ROI_HEADS": {"NAME": "StandardROIHeads", "IN_FEATURES": pyramid_features[:4], "NUM_CLASSES": class_count},
        "ROI_BOX_HEAD": {"NAME": "FastRCNNConvFCHead", "NUM_FC": 2, "POOLER_RESOLUTION": 7},
        "ROI_MASK_HEAD": {"NUM_CONV": 4},
    }
    cfg = get_cfg()
    cfg.merge_from_other_cfg(CfgNode({"MODEL": model_overrides}))
    return cfg


def _run_torchvision_nms(
    self: NMSConfig, boxes: Tensor, scores: Tensor, groups: Tensor | None, score_floor: float, max_detections: int
) -> NMSOutput:
    """`NMSConfig.__call__` for a batch of one image.

    torchvision has neither Fast NMS nor Soft-NMS. Greedy NMS replaces them, which favors this baseline.
    """
    (candidate_indices,) = (scores[0] > score_floor).nonzero(as_tuple=True)
    candidate_groups = torch.zeros_like(candidate_indices) if groups is None else groups[0, candidate_indices]
    keep = torchvision.ops.batched_nms(
        boxes[0, candidate_indices], scores[0, candidate_indices], candidate_groups, self.threshold
    )
    keep_indices = candidate_indices[keep[:max_detections]]
    keep_count = len(keep_indices)
    padded_indices = F.pad(keep_indices, (0, max_detections - keep_count))
    valid_mask = torch.arange(max_detections).to(keep_indices) < keep_count
    return NMSOutput(
        indices=padded_indices[None],
        scores=scores[:, padded_indices] * valid_mask,
        boxes=boxes[:, padded_indices],
        counts=keep_indices.new_tensor([keep_count]),
    )


@contextmanager
def use_torchvision_operators() -> Iterator[None]:
    """Replace the deformable convolution and the NMS of d2agri's models with torchvision's."""
    with (
        patch("d2agri.ops._deform_layer.deform_conv2d", torchvision.ops.deform_conv2d),
        patch.object(NMSConfig, "__call__", _run_torchvision_nms),
    ):
        yield
