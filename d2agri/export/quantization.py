"""Static int8 quantization of an exported model's convolutions, calibrated on the user's images."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

# The operators besides Conv are included so that activations between two convolutions stay in int8.
QUANTIZED_OP_TYPES = ("Conv", "Relu", "Add", "MaxPool", "Concat", "Resize")
ONNXRUNTIME_ERROR_SEVERITY = 3


class _ImageDataReader(CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._inputs = ({"photo": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _find_dense_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the convolutions and their descendants that precede the selection of detections, in topological order."""
    dense_nodes = []
    dense_values: set[str] = set()
    per_detection_values: set[str] = set()
    for node in graph.node:
        if node.op_type == "TopK" or per_detection_values.intersection(node.input):
            per_detection_values.update(node.output)
        elif node.op_type == "Conv" or (node.op_type != "Shape" and dense_values.intersection(node.input)):
            dense_values.update(node.output)
            dense_nodes.append(node)
    return dense_nodes


def _select_nodes_to_quantize(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the dense nodes that feed a later convolution: mainly the backbone and the neck.

    The layers that output boxes, scores, masks or deformable offsets need float precision.
    """
    node_names = []
    conv_input_values: set[str] = set()
    for node in reversed(_find_dense_nodes(graph)):
        feeds_conv = bool(conv_input_values.intersection(node.output))
        if feeds_conv or node.op_type == "Conv":
            # Follow only the features of a deformable convolution, not its offsets or its mask.
            conv_input_values.update(node.input[:1] if node.op_type == "DeformConv" else node.input)
        if feeds_conv and node.op_type in QUANTIZED_OP_TYPES:
            node_names.append(node.name)
    return node_names


def quantize_model(input_path: Path, output_path: Path, images: Iterable[np.ndarray]) -> None:
    """Quantize an exported model.

    Args:
        input_path: the float32 ONNX file.
        output_path: the file to write. It may equal `input_path`.
        images: calibration images (H, W, 3), uint8 in BGR order, resized to the model's input scale.
    """
    # The quantizer logs its advice to the root logger.
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(ONNXRUNTIME_ERROR_SEVERITY)
    try:
        quantize_static(
            input_path,
            output_path,
            _ImageDataReader(images),
            op_types_to_quantize=list(QUANTIZED_OP_TYPES),
            nodes_to_quantize=_select_nodes_to_quantize(onnx.load(input_path).graph),
            per_channel=True,
            # On CPUs without VNNI, 8-bit weights can overflow the accumulator. This uses 7 bits.
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.2},
        )
    finally:
        logging.disable(logging.NOTSET)
