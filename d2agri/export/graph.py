"""Export of a model, with its preprocessing and NMS, as one ONNX graph for any image size and detection limit.

Shape legend:
    H, W: height and width of the input image, in pixels
    R: number of returned detections
    P: number of mask prototypes
    Hm, Wm: height and width of each detection's mask logits
"""

import hashlib
import json
import logging
import warnings
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.export import Dim

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.migrations import ONNX_FORMAT_VERSION
from d2agri.checkpoint.model_file import serialize_config
from d2agri.errors import InputError
from d2agri.export.lowering import OPSET_VERSION, get_onnx_translations, inline_helper_functions
from d2agri.modeling.box_selection import to_data_dependent_size
from d2agri.modeling.inference_optimization import fold_norms
from d2agri.modeling.meta_arch.detector import Detector, MaskMaps
from d2agri.modeling.meta_arch.detectron2_adapter import Detectron2Adapter

# The input names, the output names and the metadata are part of the file format.
BOX_OUTPUT_NAMES = ("cutoff", "boxes", "scores", "classes")
MASK_OUTPUT_NAMES = ("mask_scores", "frames", "regions", "masks")
PREPROCESSING_DESCRIPTION = (
    "`photo` is (height, width, 3) bytes in BGR order, upright, and resized by config.INPUT: by the largest factor "
    "that keeps its short side within MIN_SIZE_TEST and its long side within MAX_SIZE_TEST; with STRETCH, to a square "
    "of the latter. Normalising and padding are inside."
)
# The number of prototype cells that are kept around each detection's region.
PROTOTYPE_MARGIN = 2


def _assemble_instance_masks(mask_maps: MaskMaps) -> tuple[Tensor, Tensor]:
    """Return one map of mask logits for each detection. Prototypes are combined only in a window around it.

    Returns:
        The logits (R, Hm, Wm), and the XYXY box (R, 4) that each map spans, in input pixels.
    """
    if mask_maps.coefficients is None:
        return mask_maps.maps, mask_maps.frames
    _, grid_height, grid_width = mask_maps.maps.shape
    grid_size = torch.stack([torch.full((), grid_width), torch.full((), grid_height)])
    cell_size = mask_maps.frames[:, 2:] / grid_size  # (R, 2)

    # All windows have the size of the largest one. Their coordinates are (x, y), in cells.
    window_start = (mask_maps.regions[:, :2] / cell_size).floor() - PROTOTYPE_MARGIN  # (R, 2)
    window_end = (mask_maps.regions[:, 2:] / cell_size).ceil() + PROTOTYPE_MARGIN
    window_size = (window_end - window_start).amax(dim=0).long()  # (2,)
    x = window_start[:, 0, None].long() + torch.arange(to_data_dependent_size(window_size[0]))  # (R, Wm)
    y = window_start[:, 1, None].long() + torch.arange(to_data_dependent_size(window_size[1]))  # (R, Hm)
    cell_indices = y.clamp(0, grid_height - 1)[:, :, None] * grid_width + x.clamp(0, grid_width - 1)[:, None]

    prototypes = F.embedding(cell_indices, mask_maps.maps.flatten(1).T)  # (R, Hm, Wm, P)
    logits = prototypes @ mask_maps.coefficients[:, None, :, None]  # (R, Hm, Wm, 1)
    window_boxes = torch.cat([window_start * cell_size, (window_start + window_size) * cell_size], dim=1)
    return logits[..., 0], window_boxes


class SigmoidMish(nn.Module):
    """Mish in terms of the sigmoid, because ONNX Runtime vectorizes Sigmoid and not Mish."""

    def forward(self, x: Tensor) -> Tensor:
        sigmoid = x.sigmoid()
        numerator = sigmoid * (2 - sigmoid)
        tanh_softplus = numerator / (2 - numerator)
        return x * tanh_softplus


class ExportWrapper(nn.Module):
    """Wraps a detector so that it maps one uint8 image to a flat tuple of tensors."""

    def __init__(self, model: Detector, input_format: str) -> None:
        """
        Args:
            model: the detector, on the CPU.
            input_format: the channel order that `model` expects, "RGB" or "BGR".
        """
        super().__init__()
        self.model = model
        self.input_format = input_format
        self.pixel_mean = model.pixel_mean.flatten().tolist()
        self.pixel_std = model.pixel_std.flatten().tolist()

    def _preprocess_image(self, image: Tensor, padded_size: tuple[int, int]) -> Tensor:
        """Convert a BGR image (H, W, 3) to a normalized tensor (3, padded height, padded width)."""
        height, width = image.shape[:2]
        channels = image.permute(2, 0, 1).split(1)
        if self.input_format == "RGB":
            channels = channels[::-1]
        # ONNX Runtime normalizes separate channels several times faster than it broadcasts three means.
        normalized_channels = [
            (channel.float() - mean) * (1 / std)
            for channel, mean, std in zip(channels, self.pixel_mean, self.pixel_std, strict=True)
        ]
        padded_height, padded_width = padded_size
        return F.pad(torch.cat(normalized_channels), (0, padded_width - width, 0, padded_height - height))

    def forward(self, image: Tensor, min_score: Tensor, detection_slots: Tensor) -> tuple[Tensor, ...]:
        """
        Args:
            image: (H, W, 3) uint8, in BGR order.
            min_score: a scalar. Detections with lower scores are dropped.
            detection_slots: (max_detections,). Only its length is used, because the exporter can keep the limit
                variable only as a tensor dimension.

        Returns:
            The tensors of `BOX_OUTPUT_NAMES` and, if the model has masks, of `MASK_OUTPUT_NAMES`. "cutoff" is a scalar,
            and the others have R rows.
        """
        model = self.model
        height, width = image.shape[:2]
        max_detections = detection_slots.shape[0]
        padded_size = model.get_padded_size((height, width))
        images = self._preprocess_image(image, padded_size)[None]
        image_sizes = torch.stack([torch.full((), height), torch.full((), width)])[None]

        original_selector = model.selector
        if not original_selector.nms_config.is_soft:
            # In hard NMS, a box below `min_score` cannot suppress one above it, so it can be dropped beforehand.
            score_floor: Any = (min_score - 1e-7).clamp(min=0)
            model.selector = replace(original_selector, score_floor=score_floor)
        detections = model.detect(images, image_sizes, max_detections)
        model.selector = original_selector

        # The detections are sorted by descending score, so those to keep are a prefix.
        is_valid = torch.arange(max_detections) < detections.counts
        keep_count = (is_valid & (detections.scores[0] >= min_score)).sum()
        outputs = [detections.boxes[0], detections.scores[0], detections.classes[0]]
        if model.has_masks:
            mask_indices = torch.arange(to_data_dependent_size(keep_count)).clamp(max=max_detections - 1)
            mask_maps: Any = model.predict_masks(detections, 0, mask_indices, padded_size)
            mask_logits, mask_frames = _assemble_instance_masks(mask_maps)
            mask_scores = detections.scores[0, mask_indices]
            if mask_maps.quality is not None:
                mask_scores = mask_scores * mask_maps.quality
            outputs += [mask_scores, mask_frames, mask_maps.regions, mask_logits]
        keep_indices = torch.arange(keep_count.item())
        return detections.cutoff[0], *(output.index_select(0, keep_indices) for output in outputs)


def _trace_model(model: Detector, input_format: str) -> onnx.ModelProto:
    """Return the graph of `ExportWrapper`, with the inputs "photo", "min_score" and "slots"."""
    fold_norms(model.requires_grad_(False))
    mish_names = [name for name, module in model.named_modules() if isinstance(module, nn.Mish)]
    for name in mish_names:
        model.set_submodule(name, SigmoidMish())
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    example_inputs = (torch.zeros(200, 296, 3, dtype=torch.uint8), torch.tensor(0.0), torch.zeros(23))
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            ExportWrapper(model, input_format).eval(),
            example_inputs,
            input_names=["photo", "min_score", "slots"],
            output_names=BOX_OUTPUT_NAMES + MASK_OUTPUT_NAMES if model.has_masks else BOX_OUTPUT_NAMES,
            opset_version=OPSET_VERSION,
            dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC}),
            custom_translation_table=get_onnx_translations(),
            verbose=False,
        )
    return inline_helper_functions(program.model_proto)


def _strip_metadata_props(graph: onnx.GraphProto) -> None:
    """Remove the metadata of a graph, its elements and its subgraphs."""
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del element.metadata_props[:]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_metadata_props(attribute.g)


def _add_optional_inputs(graph: onnx.GraphProto, min_score: float, max_detections: int) -> None:
    """Replace the input "slots" by the integer input "limit", and give "min_score" and "limit" default values."""
    graph.node.insert(0, onnx.helper.make_node("ConstantOfShape", ["limit"], ["slots"]))
    graph.input.pop()
    graph.input.append(onnx.helper.make_tensor_value_info("limit", onnx.TensorProto.INT64, [1]))
    # In ONNX, an input that has an initializer is optional.
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(min_score, np.float32), "min_score"))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([max_detections]), "limit"))


def convert_to_onnx(model: Detector, cfg: CfgNode, metadata: ModelMetadata) -> onnx.ModelProto:
    """Convert a detector to an ONNX model that also stores its config and metadata.

    Args:
        model: a detector on the CPU. It is modified in place, and must not be used afterwards.
        cfg: its config. TEST.DETECTIONS_PER_IMAGE is set to the model's limit.
        metadata: its metadata.

    Raises:
        InputError: if `model` is one of Detectron2's own meta-architectures.
    """
    if isinstance(model, Detectron2Adapter):
        raise InputError(
            f"{cfg.MODEL.META_ARCHITECTURE} cannot be exported, because Detectron2's own models have no static shapes. "
            "Train a YOLACT, YOLOv3 or ProduceRCNN model."
        )
    onnx_model = _trace_model(model, cfg.INPUT.FORMAT)
    # The exporter records the source line of each node, including local paths.
    onnx.helper.strip_doc_string(onnx_model)
    _strip_metadata_props(onnx_model.graph)
    _add_optional_inputs(onnx_model.graph, metadata.min_score, model.selector.max_detections)

    cfg.TEST.DETECTIONS_PER_IMAGE = model.selector.max_detections
    properties = {
        "d2agri_format": str(ONNX_FORMAT_VERSION),
        "class_names": json.dumps(cfg.MODEL.CLASS_NAMES),
        "min_score": str(metadata.min_score),
        "preprocessing": PREPROCESSING_DESCRIPTION,
        "config": json.dumps(serialize_config(cfg)),
        "learned": json.dumps(asdict(metadata)),
    }
    if model.has_masks:
        properties["mask_threshold"] = str(model.mask_threshold)
    onnx.helper.set_model_props(onnx_model, properties)
    onnx_model.producer_name = "d2agri"
    onnx_model.producer_version = version("d2agri")
    return onnx_model


def append_checksum(path: Path) -> None:
    """Append the SHA-256 of an ONNX file to it, as the metadata entry "sha256".

    Protobuf merges concatenated messages, so the file stays valid and the hashed bytes stay unchanged.
    """
    content = path.read_bytes()
    trailer = onnx.ModelProto()
    trailer.metadata_props.add(key="sha256", value=hashlib.sha256(content).hexdigest())
    path.write_bytes(content + trailer.SerializeToString())
