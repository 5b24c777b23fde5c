"""The choice of device and precision, with mocks in place of a GPU."""

import numpy as np
import onnxruntime
import pytest
import torch

import d2agri
from d2agri.checkpoint.model_file import load_model
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene, scatter_objects
from d2agri.inference.backends.onnx_backend import choose_providers
from d2agri.inference.backends.torch_backend import TorchBackend
from d2agri.modeling.inference_optimization import fold_norms
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

GRAINS = BUNDLED_MODEL_DIRECTORY / "grains.safetensors"
IMAGE_SIZE = (128, 128)


def draw_seeds(seed=0):
    seeds = [SyntheticObject("seed", 0, 0, 40, 22, 0, (170, 205, 225))] * 3
    return draw_scene(scatter_objects(seeds, *IMAGE_SIZE, np.random.default_rng(seed)), *IMAGE_SIZE)


@torch.no_grad()
def scale_layer_pair(first_layer, second_layer, factor):
    """Scale the activations between two layers. With a ReLU between them, the fp32 result does not change."""
    first_layer.weight *= factor
    first_layer.bias *= factor
    second_layer.weight /= factor


def maximize_first_layer(first_layer, second_layer):
    """Scale `first_layer` until its parameters just fit fp16, and its activations do not."""
    largest_parameter = max(first_layer.weight.abs().max(), first_layer.bias.abs().max())
    scale_layer_pair(first_layer, second_layer, 60_000 / largest_parameter)


def overflow_box_head_weights(model):
    scale_layer_pair(model.roi_heads.box_head.fc1, model.roi_heads.box_head.fc2, 2.0**30)


def overflow_box_head_activations(model):
    maximize_first_layer(model.roi_heads.box_head.fc1, model.roi_heads.box_head.fc2)


def overflow_mask_head_activations(model):
    first_block, second_block = model.roi_heads.mask_head.mask_convs
    maximize_first_layer(first_block[0], second_block[0])


@pytest.fixture
def load_backend(monkeypatch):
    monkeypatch.setattr("d2agri.inference.backends.torch_backend.select_half_dtype", lambda device: torch.float16)

    def load(modify_model, exact=False):
        model, cfg, metadata = load_model(GRAINS, "cpu")
        fold_norms(model)
        modify_model(model)
        return TorchBackend(model, cfg, metadata, exact)

    return load


def test_torch_backend_stays_in_float16_without_overflow(load_backend):
    backend = load_backend(lambda model: None)
    assert len(backend(draw_seeds()[0], IMAGE_SIZE, 0.6, 0.6)) == 3
    assert backend.dtype == torch.float16


@pytest.mark.parametrize(
    "cause_overflow", [overflow_box_head_weights, overflow_box_head_activations, overflow_mask_head_activations]
)
def test_torch_backend_returns_float32_results_after_float16_overflow(load_backend, cause_overflow):
    image = draw_seeds()[0]
    expected = load_backend(cause_overflow, exact=True)(image, IMAGE_SIZE, 0.6, 0.6)
    actual = load_backend(cause_overflow)(image, IMAGE_SIZE, 0.6, 0.6)
    assert len(expected) == 3
    assert np.array_equal(actual.scores, expected.scores)
    assert np.array_equal(actual.boxes, expected.boxes)
    assert np.array_equal(actual.full_masks(), expected.full_masks())


def test_predict_selects_runtime_by_workload_and_resumes_across_runtimes(run_cli, read_output, monkeypatch, tmp_path):
    monkeypatch.setattr("d2agri.inference.predictor._has_usable_gpu", lambda: True)
    monkeypatch.setattr("d2agri.workflows.inspection.MIN_GPU_IMAGE_COUNT", 2)
    command = ["predict", "grains", tmp_path / "images", "--out", tmp_path / "out", "--resume"]

    save_scene(tmp_path / "images/0.png", *draw_seeds(0))
    assert "Running on cpu, with ONNX Runtime." in run_cli(*command).stderr

    save_scene(tmp_path / "images/1.png", *draw_seeds(1))
    assert "with torch." in run_cli(*command).stderr
    assert len(read_output(tmp_path / "out/objects.csv")) == 6


@pytest.mark.parametrize(("device", "expected_runtime"), [(None, "torch"), ("cpu", "ONNX Runtime")])
def test_load_prefers_gpu_for_shipped_model_unless_cpu_is_named(monkeypatch, device, expected_runtime):
    monkeypatch.setattr("d2agri.inference.predictor._has_usable_gpu", lambda: True)
    assert d2agri.load("grains", device).backend.describe_device().endswith(expected_runtime)


def test_choose_providers_preloads_cuda_libraries_without_writing_to_stdout(monkeypatch, capsys):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("preloaded"))
    choose_providers("cpu")
    assert capsys.readouterr() == ("", "")
    choose_providers("cuda")
    assert capsys.readouterr() == ("", "preloaded\n")
