import onnxruntime
import pytest
import torch

from d2agri import InputError
from d2agri.inference.backends.onnx_backend import OnnxBackend, choose_providers
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OPENVINO_PROVIDER = "OpenVINOExecutionProvider"


def set_available_accelerator(monkeypatch, provider):
    providers = ["TensorrtExecutionProvider", provider, "AzureExecutionProvider", CPU_PROVIDER]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)


def get_cuda_device_id(providers):
    _, cuda_options = providers[0]
    return cuda_options["device_id"]


def test_choose_providers_prefers_cuda_unless_cpu_is_requested(monkeypatch):
    set_available_accelerator(monkeypatch, CUDA_PROVIDER)
    expected_options = {"device_id": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    assert choose_providers(None) == [(CUDA_PROVIDER, expected_options), CPU_PROVIDER]
    assert choose_providers("cpu") == [CPU_PROVIDER]
    assert get_cuda_device_id(choose_providers("cuda:1")) == 1


def test_choose_providers_uses_gpu_of_local_rank(monkeypatch):
    set_available_accelerator(monkeypatch, CUDA_PROVIDER)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert get_cuda_device_id(choose_providers(None)) == 2


def test_choose_providers_uses_openvino_without_cuda(monkeypatch):
    set_available_accelerator(monkeypatch, OPENVINO_PROVIDER)
    assert choose_providers(None) == [OPENVINO_PROVIDER, CPU_PROVIDER]


def test_onnx_backend_raises_on_cuda_failure_only_if_cuda_was_requested(monkeypatch):
    set_available_accelerator(monkeypatch, CUDA_PROVIDER)
    session_class = onnxruntime.InferenceSession

    def create_cpu_session(model, options, providers):
        return session_class(model, options, [CPU_PROVIDER])

    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    with pytest.raises(InputError, match="could not start on cuda"):
        OnnxBackend(BUNDLED_MODEL_DIRECTORY / "grains.onnx", "cuda")
    assert OnnxBackend(BUNDLED_MODEL_DIRECTORY / "grains.onnx").session.get_providers() == [CPU_PROVIDER]
