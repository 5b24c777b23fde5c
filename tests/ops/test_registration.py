"""The operators' integration with torch: fake tensors, torch.compile and CUDA graphs."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from d2agri import ops
from d2agri.ops import _extension

pytestmark = pytest.mark.slow_under_sanitizer

DEVICE_TYPES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_inputs(device):
    """Return the arguments of `run_static_shape_operators`."""
    top_left = torch.rand(2, 30, 2) * 20
    boxes = torch.cat([top_left, top_left + 9], 2)
    scores = torch.rand(2, 30)
    input = torch.randn(2, 4, 5, 6)
    offset = torch.randn(2, 18, 5, 6)
    weight = torch.randn(3, 4, 3, 3)
    return [tensor.to(device) for tensor in (boxes, scores, input, offset, weight)]


def run_static_shape_operators(boxes, scores, input, offset, weight):
    return (
        ops.nms_padded(boxes, scores, 0.5, max_out=9),
        ops.nms_padded(boxes, scores, 0.5, "fast", "diou", max_out=9),
        ops.soft_nms_padded(boxes, scores, fuse_threshold=0.5, max_out=9),
        ops.deform_conv2d(input, offset, weight, padding=1),
        ops.assemble_masks(input[0], boxes[0, :4], boxes[0, :4].int(), 0.0, capacity=500),
    )


@pytest.mark.parametrize("device_type", DEVICE_TYPES)
def test_operators_pass_opcheck(device_type):
    boxes, scores, input, offset, weight = make_inputs(device_type)
    groups = (scores > 0.5).long()
    mask = offset[:, :9]
    bias = weight[:, 0, 0, 0]
    leaves = [tensor.clone().requires_grad_() for tensor in (input, offset, weight, mask, bias)]
    channels_last_input = input.contiguous(memory_format=torch.channels_last).requires_grad_()
    grad_output = input[:, :3]
    window = [1] * 6
    cases = [
        (torch.ops.d2agri.nms, (boxes, scores, groups, 0.5, "greedy", "ciou", 9)),
        (torch.ops.d2agri.soft_nms, (boxes, scores, None, "gaussian", 0.5, 0.5, 0.7, 0.001, 9)),
        (torch.ops.d2agri.deform_conv2d, (*leaves, window)),
        (torch.ops.d2agri.deform_conv2d, (channels_last_input, *leaves[1:3], None, None, window)),
        (torch.ops.d2agri.deform_conv2d_backward, (grad_output, input, offset, weight, None, window)),
        (torch.ops.d2agri.assemble_masks, (input[0], None, boxes[0, :4], boxes[0, :4].int(), 0.5, None)),
    ]
    for operator, arguments in cases:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device_type", DEVICE_TYPES)
def test_operators_compile_without_graph_breaks(device_type):
    def run_all_operators(boxes, scores, *conv_inputs):
        return (
            run_static_shape_operators(boxes, scores, *conv_inputs),
            ops.nms(boxes[0], scores[0], 0.5),
            ops.soft_nms(boxes[0], scores[0]),
        )

    inputs = make_inputs(device_type)
    compiled_function = torch.compile(run_all_operators, fullgraph=True, backend="aot_eager")
    assert_close(compiled_function(*inputs), run_all_operators(*inputs))


@pytest.mark.gpu
def test_operators_replay_in_cuda_graph_with_new_inputs():
    inputs = make_inputs("cuda")
    run_static_shape_operators(*inputs)  # warm-up
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run_static_shape_operators(*inputs)
    for tensor, new_values in zip(inputs, make_inputs("cuda"), strict=True):
        tensor.copy_(new_values)
    graph.replay()
    assert_close(outputs, run_static_shape_operators(*inputs))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_extension_has_cuda_kernels_if_nvcc_is_installed():
    assert hasattr(_extension.kernels, "nms_cuda")


def test_launch_kernel_explains_how_to_rebuild_with_cuda(monkeypatch):
    monkeypatch.setattr(_extension, "uses_cuda_kernels", lambda tensor: True)
    monkeypatch.setattr(_extension, "kernels", SimpleNamespace())
    with pytest.raises(RuntimeError, match=r"built without CUDA.*pip install"):
        ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5, "fast")
