import random

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from d2agri import ops
from d2agri.ops import _deform_conv, _extension, reference

HALF_DTYPES = [torch.float16, torch.bfloat16]


def make_random_case(seed, device, dtype=torch.float64, channels=None):
    """Return random arguments of `deform_conv2d`: its tensors, and its stride, padding and dilation.

    With `channels`, a pair of input and output channel counts, there is one group and one offset group. An odd `seed`
    gives channels-last tensors.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    if channels is None:
        groups = rng.choice([1, 2, 3])
        offset_groups = rng.choice([1, 2, 3])
        in_channels = groups * offset_groups * rng.choice([1, 2, 5])
        out_channels = groups * rng.choice([1, 3, 17])
    else:
        groups = offset_groups = 1
        in_channels, out_channels = channels
    kernel_size = (rng.randint(1, 3), rng.randint(1, 3))
    options = {
        "stride": (rng.randint(1, 2), rng.randint(1, 2)),
        "dilation": (rng.randint(1, 2), rng.randint(1, 2)),
        "padding": (rng.randint(0, 2), rng.randint(0, 2)),
    }

    input = torch.randn(rng.randint(1, 3), in_channels, rng.randint(5, 8), rng.randint(5, 9))
    weight = torch.randn(out_channels, in_channels // groups, *kernel_size) / in_channels**0.5
    batch_size, _, *output_size = nn.functional.conv2d(input, weight, groups=groups, **options).shape
    samples_per_pixel = offset_groups * kernel_size[0] * kernel_size[1]
    offset = torch.randn(batch_size, 2 * samples_per_pixel, *output_size) * 2
    tensors = {"input": input, "offset": offset, "weight": weight}
    if rng.random() < 0.6:
        tensors["mask"] = torch.rand(batch_size, samples_per_pixel, *output_size)
    if seed % 2:
        tensors = {name: tensor.contiguous(memory_format=torch.channels_last) for name, tensor in tensors.items()}
    if rng.random() < 0.5:
        tensors["bias"] = torch.randn(out_channels)
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}, options


def make_wide_case(channels, device, dtype):
    return make_random_case(channels[0] // 4, device, dtype, channels)


def make_grad_output(output):
    return torch.linspace(0, 1000, output.numel()).sin().view(output.shape).to(output)


def run_forward_and_backward(function, tensors, options):
    """Return the output under the key "output", and the gradient of each of `tensors` under its name."""
    output = function(**tensors, **options)
    gradients = torch.autograd.grad(output, list(tensors.values()), make_grad_output(output))
    return {"output": output, **dict(zip(tensors, gradients, strict=True))}


def assert_fp32_matches_reference(tensors, options):
    actual = run_forward_and_backward(ops.deform_conv2d, tensors, options)
    expected = run_forward_and_backward(reference.deform_conv2d, tensors, options)
    assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def assert_half_precision_matches_reference(tensors, options):
    """Compare the output and all gradients with the reference in fp64."""
    actual = run_forward_and_backward(ops.deform_conv2d, tensors, options)
    eps = torch.finfo(tensors["input"].dtype).eps

    # Many half-precision offsets are integers, where bilinear interpolation is not differentiable. The kernels return
    # the right derivative. A tiny positive shift makes the reference return it too, whatever grid_sample rounds.
    double_tensors = {name: tensor.detach().double() for name, tensor in tensors.items()}
    double_tensors["offset"] += 1e-10
    double_tensors = {name: tensor.requires_grad_() for name, tensor in double_tensors.items()}
    expected = run_forward_and_backward(reference.deform_conv2d, double_tensors, options)

    # Sums are accumulated in fp32. A result passes through at most three roundings to half precision (the output's
    # gradient or the bias addition, the columns, and the result), each with a relative error of at most eps / 2.
    for name in actual.keys() - {"bias"}:
        assert (actual[name] - expected[name]).norm() < 2 * eps * expected[name].norm(), name

    # The bias gradient is a sum that mostly cancels, so it is compared with the exact sum of the rounded terms. That
    # leaves one rounding to half precision, and the error of the fp32 accumulation.
    if "bias" in tensors:
        grad_output = make_grad_output(actual["output"]).double()
        accumulation_error = torch.finfo(torch.float32).eps * grad_output.abs().sum((0, 2, 3)).max().item()
        assert_close(actual["bias"].double(), grad_output.sum((0, 2, 3)), rtol=eps / 2, atol=accumulation_error)


@pytest.mark.parametrize("seed", range(16))
def test_deform_conv2d_matches_reference_and_torchvision(device, seed):
    tensors, options = make_random_case(seed, device)
    actual = run_forward_and_backward(ops.deform_conv2d, tensors, options)
    assert_close(actual, run_forward_and_backward(reference.deform_conv2d, tensors, options))
    assert_close(actual, run_forward_and_backward(torchvision.ops.deform_conv2d, tensors, options))


@pytest.mark.parametrize("channels", [(52, 52), (104, 104), (208, 208), (131, 70), (1, 1)])
def test_deform_conv2d_matches_reference_for_wide_fp32_layers(device, channels):
    assert_fp32_matches_reference(*make_wide_case(channels, device, torch.float32))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("channels", [(52, 52), (104, 70), (8, 130), (6, 5), (136, 16)])
def test_deform_conv2d_matches_reference_for_wide_half_precision_layers(device, channels, dtype, monkeypatch):
    # On CUDA, the first three cases use the fused kernel, and the other two the columns.
    monkeypatch.setattr(_deform_conv, "MAX_FUSED_CHANNELS", 128)
    assert_half_precision_matches_reference(*make_wide_case(channels, device, dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_deform_conv2d_computes_half_precision_bias_gradient(device, memory_format, dtype):
    shapes = {"input": (3, 4, 9, 8), "offset": (3, 2, 9, 8), "weight": (5, 4, 1, 1)}
    tensors = {name: torch.randn(shape).contiguous(memory_format=memory_format) for name, shape in shapes.items()}
    tensors["bias"] = torch.randn(5)
    tensors = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}
    assert_half_precision_matches_reference(tensors, {})


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("architecture", "expected_launches"),
    [
        (75, {"deform_conv_fused_cuda": False, "deform_conv_gather_cuda": None, "deform_conv_scatter_cuda": None}),
        (80, {"deform_conv_fused_cuda": True, "deform_conv_scatter_cuda": None}),
    ],
    ids=["compute_75", "compute_80"],
)
def test_deform_conv2d_uses_fused_kernel_only_from_compute_80(
    emulator, architecture, expected_launches, dtype, monkeypatch
):
    actual_launches = {}  # the return value of each compiled function that was called
    launch_kernel = _extension.launch_kernel

    def record_launch(name, device, **arguments):
        actual_launches[name] = launch_kernel(name, device, **arguments)
        return actual_launches[name]

    monkeypatch.setattr(_extension, "launch_kernel", record_launch)
    monkeypatch.setattr(_deform_conv, "MAX_FUSED_CHANNELS", 128)
    emulator.set_compiled_architecture(architecture)

    assert_half_precision_matches_reference(*make_wide_case((52, 52), "cpu", dtype))
    assert actual_launches == expected_launches


@pytest.mark.emulated
def test_deform_conv2d_matches_reference_without_vector_atomics(emulator):
    emulator.set_compiled_architecture(80)
    assert_fp32_matches_reference(*make_wide_case((104, 104), "cpu", torch.float32))


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_deform_conv2d_matches_reference_for_any_thread_count(thread_count):
    # The shapes span several tiles of pixels and several slices of channels.
    shapes = {"input": (3, 70, 19, 21), "offset": (3, 36, 19, 21), "weight": (20, 70, 3, 3), "mask": (3, 18, 19, 21)}
    tensors = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in shapes.items()}
    options = {"padding": (1, 1)}
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        actual = run_forward_and_backward(ops.deform_conv2d, tensors, options)
    finally:
        torch.set_num_threads(original_thread_count)
    assert_close(actual, run_forward_and_backward(reference.deform_conv2d, tensors, options))


@pytest.mark.slow_under_sanitizer
def test_deform_conv2d_passes_gradcheck(device):
    tensors, options = make_random_case(1, device, channels=(3, 2))

    def run_forward(*values):
        return ops.deform_conv2d(**dict(zip(tensors, values, strict=True)), **options)

    assert torch.autograd.gradcheck(run_forward, list(tensors.values()), fast_mode=True, nondet_tol=1e-10)


@pytest.mark.slow_under_sanitizer
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_deform_conv2d_keeps_offsets_in_fp32_under_autocast(device, dtype):
    # At x = 600, half precision cannot represent a sub-pixel position.
    tensors = {
        "input": torch.randn(1, 8, 1, 600),
        "offset": torch.rand(1, 2, 1, 600),
        "weight": torch.randn(4, 8, 1, 1),
    }
    tensors = {name: tensor.to(device).requires_grad_() for name, tensor in tensors.items()}
    with torch.autocast(device, dtype):
        actual = run_forward_and_backward(ops.deform_conv2d, tensors, {})
    expected = run_forward_and_backward(reference.deform_conv2d, tensors, {})
    assert actual["output"].dtype == dtype
    assert_close(actual, expected, atol=0.15, rtol=0.03, check_dtype=False)


def test_deform_conv2d_returns_zero_for_huge_offsets_and_propagates_nan(device):
    input = torch.ones(1, 1, 1, 4, device=device)
    offset = torch.tensor([1e30, -1e30, 3e9, torch.nan], device=device).expand(1, 2, 1, 4)
    output = ops.deform_conv2d(input, offset, torch.ones(1, 1, 1, 1, device=device))
    assert_close(output.flatten().cpu(), torch.tensor([0, 0, 0, torch.nan]), equal_nan=True)


@pytest.mark.slow_under_sanitizer
def test_deform_conv2d_indexes_beyond_int32(device, tmp_path):
    # The file is sparse, so only the sampled pages occupy memory.
    input_path = tmp_path / "input"
    input = torch.from_numpy(np.memmap(input_path, np.float32, "w+", shape=(3, 8192, 8192, 16)))
    input[2, 4096, 4097] = 1
    offset = torch.tensor([0.0, 0.5], device=device)[:, None, None].expand(3, 2, 2, 2)
    weight = torch.ones(1, 16, 1, 1, device=device)
    output = ops.deform_conv2d(input.permute(0, 3, 1, 2).to(device), offset, weight, stride=4096)
    assert output.flatten().tolist() == [0] * 11 + [8]
    input_path.unlink()


def test_deform_conv_layer_accepts_empty_batch(device):
    layer = ops.DeformConv2d(4, 6, 3).to(device)
    output = layer(torch.zeros(0, 4, 5, 5, device=device))
    output.sum().backward()
    assert output.shape == (0, 6, 3, 3)
    assert not layer.weight.grad.any()


@pytest.mark.parametrize("modulated", [False, True])
def test_from_conv_matches_plain_convolution_and_has_offset_gradients(device, modulated):
    conv = nn.Conv2d(6, 4, 3, stride=2, padding=2, dilation=2, groups=2).to(device)
    layer = ops.DeformConv2d.from_conv(conv, modulated)
    input = torch.randn(2, 6, 9, 7, device=device)
    assert_close(layer(input), conv(input))
    layer(input).square().sum().backward()
    assert layer.offset.bias.grad.all()


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"input": torch.zeros(4, 5, 5)}, ValueError, "input must have shape"),
        ({"input": torch.zeros(1, 4, 2, 5)}, ValueError, "larger than"),
        ({"input": torch.zeros(1, 4, 5, 5, dtype=torch.uint8)}, TypeError, "floating-point"),
        ({"weight": torch.zeros(2, 3, 3, 3)}, ValueError, "equal groups"),
        ({"weight": torch.zeros(2, 0, 3, 3)}, ValueError, "not be empty"),
        ({"weight": torch.zeros(2, 4, 3, 3).double()}, TypeError, "float64"),
        ({"weight": torch.zeros(2, 4, 3, 3, device="meta")}, ValueError, "cpu and meta"),
        ({"offset": torch.zeros(1, 17, 3, 3)}, ValueError, "18 channels per offset group"),
        ({"offset": torch.zeros(1, 18, 3, 4)}, ValueError, "offset must have shape"),
        ({"mask": torch.zeros(1, 8, 3, 3)}, ValueError, "mask must have shape"),
        ({"bias": torch.zeros(3)}, ValueError, "bias must have shape"),
        ({"stride": 0}, ValueError, "positive"),
        ({"padding": (1, 1, 1)}, ValueError, "an integer or a pair"),
        ({"padding": 2**30}, ValueError, "at most"),
    ],
)
def test_deform_conv2d_rejects_invalid_arguments(overrides, error_type, message):
    arguments = {
        "input": torch.zeros(1, 4, 5, 5),
        "offset": torch.zeros(1, 18, 3, 3),
        "weight": torch.zeros(2, 4, 3, 3),
    }
    with pytest.raises(error_type, match=message):
        ops.deform_conv2d(**arguments | overrides)
