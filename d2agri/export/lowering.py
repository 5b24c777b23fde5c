"""Lowering of d2agri's operators to standard ONNX operators, for a batch of one image.

`d2agri.ops.reference` defines the operators. The functions decorated with `script` are compiled to ONNX, including
their loops. The others run as Python during export, and record the operators that they call.

Shape legend:
    N: number of candidate boxes
    K: number of kept boxes

Boxes are XYXY. Inside this module the coordinate axis comes first, so that each operator vectorizes over the boxes.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import onnx
import onnx.inliner
import torch
from onnxscript import FLOAT, INT64, opset19, script
from onnxscript import opset18 as op

# The first opset with DeformConv. The exporter writes opset 18, and converts it.
OPSET_VERSION = 19
CIOU_V_FACTOR = 4 / math.pi**2
FLOAT32 = onnx.TensorProto.FLOAT
# Tensors of any shape. Plain FLOAT and INT64 denote scalars.
FloatTensor: TypeAlias = FLOAT[...]  # noqa: UP040 (onnxscript does not resolve `type` aliases)
IntTensor: TypeAlias = INT64[...]  # noqa: UP040


@script(default_opset=op)
def _compute_iou(boxes1: FloatTensor, boxes2: FloatTensor) -> FloatTensor:
    """Return the IoU (...) of boxes (4, ...) whose shapes broadcast."""
    top_left1, bottom_right1 = op.Split(boxes1, num_outputs=2)
    top_left2, bottom_right2 = op.Split(boxes2, num_outputs=2)
    intersection_size = op.Relu(op.Min(bottom_right1, bottom_right2) - op.Max(top_left1, top_left2))
    width, height = op.Split(intersection_size, num_outputs=2)
    intersection_area = width * height
    area1 = op.ReduceProd(bottom_right1 - top_left1, [0])
    area2 = op.ReduceProd(bottom_right2 - top_left2, [0])
    return op.Squeeze(intersection_area / (area1 + area2 - intersection_area), [0])


@script(default_opset=op)
def _compute_overlap(
    boxes1: FloatTensor, boxes2: FloatTensor, distance_weight: FloatTensor, aspect_weight: FloatTensor
) -> FloatTensor:
    """Return the IoU, DIoU or CIoU (...) of boxes (4, ...) whose shapes broadcast.

    Args:
        distance_weight: 1 for DIoU and CIoU, and 0 for IoU.
        aspect_weight: 1 for CIoU, and 0 otherwise.
    """
    top_left1, bottom_right1 = op.Split(boxes1, num_outputs=2)
    top_left2, bottom_right2 = op.Split(boxes2, num_outputs=2)
    iou = _compute_iou(boxes1, boxes2)

    doubled_center_offset = (top_left1 + bottom_right1) - (top_left2 + bottom_right2)
    enclosing_size = op.Max(bottom_right1, bottom_right2) - op.Min(top_left1, top_left2)
    squared_offset = op.ReduceSumSquare(doubled_center_offset, [0], keepdims=0)
    squared_diagonal = op.ReduceSumSquare(enclosing_size, [0], keepdims=0)
    distance_penalty = distance_weight * squared_offset / (4.0 * squared_diagonal)

    width1, height1 = op.Split(bottom_right1 - top_left1, num_outputs=2)
    width2, height2 = op.Split(bottom_right2 - top_left2, num_outputs=2)
    angle_difference = op.Squeeze(op.Atan(width1 / height1) - op.Atan(width2 / height2), [0])
    v = CIOU_V_FACTOR * angle_difference * angle_difference
    aspect_penalty = aspect_weight * v * v / op.Max(1.0 - iou + v, 1e-20)
    return iou - distance_penalty - aspect_penalty


@script(default_opset=op)
def _run_hard_nms(
    boxes: FloatTensor,
    groups: IntTensor,
    threshold: FloatTensor,
    distance_weight: FloatTensor,
    aspect_weight: FloatTensor,
    is_greedy: FloatTensor,
    max_count: IntTensor,
) -> IntTensor:
    """Run greedy NMS or Fast NMS in blocks of 128 boxes, so that memory is linear in N.

    Args:
        boxes: (4, N), sorted by descending score.
        groups: (N,). Only boxes of the same group suppress each other.
        threshold: a box is suppressed if its overlap exceeds this.
        distance_weight, aspect_weight: see `_compute_overlap`.
        is_greedy: 1 for greedy NMS. 0 for Fast NMS, in which a suppressed box still suppresses others.
        max_count: no further block is processed once this many boxes are kept.

    Returns:
        (K,) ascending indices into `boxes`. K may exceed `max_count`.
    """
    pending_indices = op.Range(0, op.Size(groups), 1)
    keep_indices = op.Slice(pending_indices, [0], [0])
    # The boxes of earlier blocks that can suppress.
    suppressor_indices = op.Slice(pending_indices, [0], [0])
    should_continue = op.Size(groups) > 0
    while should_continue:
        block_indices = op.Slice(pending_indices, [0], [128])
        pending_indices = op.Slice(pending_indices, [128], op.Shape(pending_indices))

        # The suppression matrix has a column for each box of the block, and a row for each possible suppressor.
        row_indices = op.Unsqueeze(op.Concat(suppressor_indices, block_indices, axis=0), [1])
        row_boxes = op.Gather(boxes, row_indices, axis=1)
        block_boxes = op.Unsqueeze(op.Gather(boxes, block_indices, axis=1), [1])
        is_overlapping = _compute_overlap(row_boxes, block_boxes, distance_weight, aspect_weight) > threshold
        is_same_group = op.Equal(op.Gather(groups, row_indices), op.Gather(groups, block_indices))
        can_suppress = op.And(is_same_group, row_indices < block_indices)
        suppression_matrix = op.Cast(op.And(is_overlapping, can_suppress), to=FLOAT32)

        # Both masks start as all ones. The first iteration is Fast NMS. Iterating to a fixed point, with only the kept
        # boxes suppressing, gives greedy NMS.
        suppressor_mask = op.Cast(suppressor_indices >= 0, to=FLOAT32)
        keep_mask = op.Cast(block_indices >= 0, to=FLOAT32)
        has_changed = op.Size(block_indices) > 0
        while has_changed:
            suppressor_counts = op.MatMul(op.Concat(suppressor_mask, keep_mask, axis=0), suppression_matrix)
            new_keep_mask = op.Cast(suppressor_counts < 0.5, to=FLOAT32)
            has_changed = is_greedy * op.ReduceSum(op.Abs(new_keep_mask - keep_mask), keepdims=0) > 0.0
            keep_mask = op.Identity(new_keep_mask)

        keep_indices = op.Concat(keep_indices, op.Compress(block_indices, keep_mask > 0.5), axis=0)
        suppressor_indices = op.Concat(suppressor_indices, op.Compress(block_indices, keep_mask >= is_greedy), axis=0)
        should_continue = op.And(op.Size(pending_indices) > 0, op.Size(keep_indices) < max_count)
    return keep_indices


@script(default_opset=op)
def _run_soft_nms(
    boxes: FloatTensor,
    scores: FloatTensor,
    groups: IntTensor,
    sigma: FloatTensor,
    linear_threshold: FloatTensor,
    fuse_threshold: FloatTensor,
    score_floor: FloatTensor,
    remaining_count: IntTensor,
) -> tuple[IntTensor, FloatTensor]:
    """Run Soft-NMS with box fusion. A box that was selected or dropped gets the score -1.

    Args:
        boxes: (4, N).
        scores: (N,).
        groups: (N,). Only boxes of the same group affect each other.
        sigma: of the Gaussian decay. Infinity disables that decay.
        linear_threshold: the IoU above which the linear decay applies. A value above 1 disables that decay.
        fuse_threshold: the IoU above which a box is averaged into the selected one, weighted by its score.
        score_floor: a box is dropped when its score falls below this.
        remaining_count: the maximum number of boxes to select.

    Returns:
        (K,) indices into `boxes`, and (5, K) the fused boxes and their decayed scores.
    """
    indices = op.Range(0, op.Size(groups), 1)
    keep_indices = op.Slice(indices, [0], [0])
    scored_boxes = op.ConstantOfShape([5, 0])
    should_continue = op.Size(groups) > 0
    while should_continue:
        best_index = op.ArgMax(scores)
        best_box = op.Gather(boxes, best_index, axis=1)
        best_score = op.Unsqueeze(op.Gather(scores, best_index), [0])
        is_best = op.Equal(indices, best_index)
        is_same_group = op.Equal(groups, op.Gather(groups, best_index))
        iou = _compute_iou(best_box, boxes) * op.Cast(is_same_group, to=FLOAT32)

        weights = op.Relu(scores) * op.Cast(op.Or(iou > fuse_threshold, is_best), to=FLOAT32)
        total_weight = op.Max(op.ReduceSum(weights), 1e-30)
        fused_box = best_box + op.ReduceSum((boxes - best_box) * weights, [1]) / total_weight
        keep_indices = op.Concat(keep_indices, best_index, axis=0)
        scored_boxes = op.Concat(scored_boxes, op.Concat(fused_box, best_score, axis=0), axis=1)

        gaussian_decay = op.Exp(-iou * iou / sigma)
        linear_decay = 1.0 - iou * op.Cast(iou > linear_threshold, to=FLOAT32)
        decayed_scores = scores * gaussian_decay * linear_decay
        is_removed = op.Or(op.Or(is_best, decayed_scores < score_floor), scores < 0.0)
        scores = op.Where(is_removed, -1.0, decayed_scores)
        remaining_count = remaining_count - 1
        should_continue = op.And(op.ReduceMax(scores, keepdims=0) >= 0.0, remaining_count > 0)
    return keep_indices, scored_boxes


def _to_float_scalar(value: float) -> Any:
    return op.Constant(value_float=float(value))


def _to_int_tensor(value: Any, shape: Sequence[int] = ()) -> Any:
    """Convert a Python int, or a one-element graph value, to a tensor of `shape`."""
    if isinstance(value, int):
        value = op.Constant(value_int=value)
    return op.Reshape(value, shape) if shape else op.Squeeze(value)


def _sort_candidates(boxes: Any, scores: Any, groups: Any, min_score: float) -> tuple[Any, Any, Any, Any]:
    """Drop empty boxes and those below `min_score`, and sort the N others by descending score.

    Args:
        boxes: (1, number of boxes, 4).
        scores: (1, number of boxes).
        groups: (1, number of boxes), or None for a single group.

    Returns:
        The original indices (N,), the boxes (4, N), the scores (N,) and the groups (N,).
    """
    boxes = op.Transpose(op.Squeeze(boxes, [0]))
    scores = op.Squeeze(scores, [0])
    top_left, bottom_right = op.Split(boxes, num_outputs=2)
    min_extent = op.ReduceMin(op.Sub(bottom_right, top_left), [0], keepdims=0)
    is_non_empty = op.Greater(min_extent, _to_float_scalar(0))
    is_valid = op.And(is_non_empty, op.GreaterOrEqual(scores, _to_float_scalar(min_score)))

    indices = op.Squeeze(op.NonZero(is_valid), [0])
    scores, order = op.TopK(op.Gather(scores, indices), op.Shape(indices))
    indices = op.Gather(indices, order)
    # Without groups, all boxes are in group 0.
    groups = op.Sub(indices, indices) if groups is None else op.Gather(op.Squeeze(groups, [0]), indices)
    return indices, op.Gather(boxes, indices, axis=1), scores, groups


def _pad_to_batch(values: Any, length: Any, fill_value: Any) -> Any:
    """Pad `values` (K, ...) to (1, length, ...)."""
    padding = op.Sub(_to_int_tensor(length, [1]), op.Shape(values, end=1))
    pads = op.Concat(op.Constant(value_ints=[0]), padding, axis=0)
    return op.Unsqueeze(op.Pad(values, pads, fill_value, [0]), [0])


def _run_builtin_nms(boxes: Any, scores: Any, groups: Any, threshold: float, max_count: Any) -> Any:
    """Run ONNX's NonMaxSuppression on the result of `_sort_candidates`, and return the indices (K,) to keep."""
    # Offset each group by more than the extent of all boxes, so that groups do not overlap.
    group_stride = op.Add(op.ReduceMax(boxes), _to_float_scalar(1))
    offset_boxes = op.Add(boxes, op.Mul(op.Cast(groups, to=FLOAT32), group_stride))
    # Each row of the result is (batch index, class index, box index).
    selected = op.NonMaxSuppression(
        op.Unsqueeze(op.Transpose(offset_boxes), [0]),
        op.Unsqueeze(scores, [0, 1]),
        _to_int_tensor(max_count, [1]),
        op.Constant(value_floats=[threshold]),
    )
    return op.Gather(selected, _to_int_tensor(2), axis=1)


def lower_nms(boxes: Any, scores: Any, groups: Any, threshold: float, method: str, overlap: str, max_out: Any) -> Any:
    """Lower `torch.ops.d2agri.nms`, whose arguments it takes.

    Returns:
        The kept indices (1, max_out), padded with -1, and their count (1,).
    """
    indices, boxes, scores, groups = _sort_candidates(boxes, scores, groups, min_score=-1e30)
    if method == "greedy" and overlap == "iou":
        keep_ranks = _run_builtin_nms(boxes, scores, groups, threshold, max_out)
    else:
        distance_weight = _to_float_scalar(overlap != "iou")
        aspect_weight = _to_float_scalar(overlap == "ciou")
        is_greedy = _to_float_scalar(method == "greedy")
        keep_ranks = _run_hard_nms(
            boxes,
            groups,
            _to_float_scalar(threshold),
            distance_weight,
            aspect_weight,
            is_greedy,
            _to_int_tensor(max_out),
        )
    keep_indices = op.Slice(op.Gather(indices, keep_ranks), [0], _to_int_tensor(max_out, [1]))
    return _pad_to_batch(keep_indices, max_out, _to_int_tensor(-1)), op.Shape(keep_indices)


def lower_soft_nms(
    boxes: Any,
    scores: Any,
    groups: Any,
    decay: str,
    sigma: float,
    threshold: float,
    fuse_threshold: float,
    score_floor: float,
    max_out: Any,
) -> Any:
    """Lower `torch.ops.d2agri.soft_nms`, whose arguments it takes.

    Returns:
        The kept indices (1, max_out), padded with -1; their scores (1, max_out) and boxes (1, max_out, 4), padded
        with 0; and their count (1,).
    """
    indices, boxes, scores, groups = _sort_candidates(boxes, scores, groups, score_floor)
    # `_run_soft_nms` applies both decays, so disable the other one.
    if decay == "gaussian":
        threshold = 2.0
    else:
        sigma = math.inf
    keep_ranks, scored_boxes = _run_soft_nms(
        boxes,
        scores,
        groups,
        _to_float_scalar(sigma),
        _to_float_scalar(threshold),
        _to_float_scalar(fuse_threshold),
        _to_float_scalar(score_floor),
        _to_int_tensor(max_out),
    )
    scored_boxes = _pad_to_batch(op.Transpose(scored_boxes), max_out, _to_float_scalar(0))  # (1, max_out, 5)
    keep_indices = _pad_to_batch(op.Gather(indices, keep_ranks), max_out, _to_int_tensor(-1))
    output_scores = op.Gather(scored_boxes, _to_int_tensor(4), axis=2)
    output_boxes = op.Slice(scored_boxes, [0], [4], [2])
    return keep_indices, output_scores, output_boxes, op.Shape(keep_ranks)


def lower_deform_conv2d(input: Any, offset: Any, weight: Any, mask: Any, bias: Any, window: Sequence[int]) -> Any:
    """Lower `torch.ops.d2agri.deform_conv2d`. `window` is the stride, padding and dilation, each as (height, width)."""
    _, channels_per_group, kernel_height, kernel_width = weight.shape
    stride = window[:2]
    padding = window[2:4]
    dilation = window[4:]
    return opset19.DeformConv(
        input,
        weight,
        offset,
        bias,
        mask,
        kernel_shape=[kernel_height, kernel_width],
        group=input.shape[1] // channels_per_group,
        offset_group=offset.shape[1] // (2 * kernel_height * kernel_width),
        strides=stride,
        pads=[*padding, *padding],
        dilations=dilation,
    )


def get_onnx_translations() -> dict[Any, Any]:
    """Return the `custom_translation_table` for `torch.onnx.export`."""
    return {
        torch.ops.d2agri.nms.default: lower_nms,
        torch.ops.d2agri.soft_nms.default: lower_soft_nms,
        torch.ops.d2agri.deform_conv2d.default: lower_deform_conv2d,
    }


def inline_helper_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with all script functions inlined, so that it imports only the standard operator set."""
    # The exporter omits the script functions that only other script functions call.
    for helper in (_compute_iou, _compute_overlap):
        function = copy.deepcopy(helper.to_function_proto())
        for opset in function.opset_import:
            if opset.domain == "":
                opset.version = OPSET_VERSION
        model.functions.append(function)
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET_VERSION))
    return model
