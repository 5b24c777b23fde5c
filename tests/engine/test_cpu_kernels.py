import pytest
import torch
import torch.nn.functional as F

from d2agri.engine.cpu_kernels import CpuKernelMode


@pytest.mark.parametrize("shape", [(2, 64, 16, 16), (3, 64, 9, 23), (1, 64, 1, 530)])
@pytest.mark.parametrize("bias", [True, False])
def test_cpu_kernel_mode_matches_torch_outputs_and_gradients(shape, bias):
    conv = torch.nn.Conv2d(64, 72, 3, padding=1, bias=bias)
    features = (20 * torch.randn(shape)).requires_grad_()
    expected_output = F.mish(conv(features))
    with CpuKernelMode():
        conv_output = conv(features)
        actual_output = F.mish(conv_output)
    assert "Convolution" not in conv_output.grad_fn.name()

    inputs = [features, *conv.parameters()]
    grad_output = torch.randn_like(expected_output)
    expected_tensors = [expected_output, *torch.autograd.grad(expected_output, inputs, grad_output)]
    actual_tensors = [actual_output, *torch.autograd.grad(actual_output, inputs, grad_output)]
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).abs().max() < 3e-4 * expected.abs().max()
