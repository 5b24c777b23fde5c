"""Tests that need a GPU. scripts/check_gpu.py runs them."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage

import d2agri
from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, scatter_objects
from d2agri.engine.solver import Solver
from d2agri.inference.backends.cuda_graphs import MAX_CAPTURED_SHAPES, CapturedGraph, CudaGraphRunner
from d2agri.inference.backends.torch_backend import TorchBackend
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY
from tests.modeling.helpers import CONFIG_NAMES, FEW_DETECTIONS_OVERRIDES, build_test_model, make_dataset_dict

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GRAINS = BUNDLED_MODEL_DIRECTORY / "grains.safetensors"
DEVICE = torch.device("cuda", 0)


def draw_seeds(seed_count):
    seeds = [SyntheticObject("seed", 0, 0, 40, 22, 0, (170, 205, 225))] * seed_count
    image, _ = draw_scene(scatter_objects(seeds, 480, 640, np.random.default_rng(seed_count)), 480, 640)
    return image


def count_graphs(runner):
    return sum(isinstance(entry, CapturedGraph) for entry in runner._cache.values())


def assert_detections_close(actual, expected):
    """Boxes agree within 1 px, and mask areas within 5%, in any order."""
    assert len(actual) == len(expected)
    box_distances = np.abs(actual.boxes[:, None] - expected.boxes).max(2)
    assert box_distances.min(1).max() < 1
    expected_areas = np.array([mask.area for mask in expected.masks])[box_distances.argmin(1)]
    assert [mask.area for mask in actual.masks] == pytest.approx(expected_areas, rel=0.05)


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_training_step_and_prediction_match_cpu(config_name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    # Both devices draw their random numbers from the CPU's generator.
    rand_on_cpu = torch.rand
    monkeypatch.setattr(torch, "rand", lambda shape, device: rand_on_cpu(shape).to(device))
    monkeypatch.setattr(torch, "rand_like", lambda tensor, **_: rand_on_cpu(tensor.shape).to(tensor.device))
    cfg, cpu_model = build_test_model(config_name, *FEW_DETECTIONS_OVERRIDES)
    cfg.SOLVER.AMP.ENABLED = False
    cfg.SOLVER.BASE_LR = 0.0
    batch = [make_dataset_dict([[8, 8, 50, 40], [40, 50, 90, 96]]), make_dataset_dict([])]
    image = make_dataset_dict([])["image"].permute(1, 2, 0).numpy()

    def train_and_predict(model):
        torch.manual_seed(0)
        with EventStorage():
            losses = Solver(cfg, model).step(batch, 0, 0.0)
        backend = TorchBackend(model, cfg, ModelMetadata(), exact=True)
        for _ in range(4):  # the last call replays the graphs
            detections = backend(image, (96, 96), 0, 1)
        return sum(losses.values()), detections.scores[0], backend

    actual_loss, actual_score, gpu_backend = train_and_predict(copy.deepcopy(cpu_model).cuda())
    expected_loss, expected_score, _ = train_and_predict(cpu_model)
    # The scores of untrained proposals nearly tie, so the two devices sample different regions.
    loss_tolerance = 0.1 if "RCNN" in cfg.MODEL.META_ARCHITECTURE else 0.005
    assert actual_loss == pytest.approx(expected_loss, rel=loss_tolerance)
    assert actual_score == pytest.approx(expected_score, abs=0.01)
    assert count_graphs(gpu_backend._box_stage) == 1
    assert count_graphs(gpu_backend._mask_stage) == cfg.MODEL.MASK_ON


def test_exact_prediction_matches_cpu_and_restores_tf32():
    initial_precision = torch.backends.cudnn.conv.fp32_precision
    image = draw_seeds(40)
    actual = d2agri.load(GRAINS, "cuda", exact=True)(image, scale=1)
    expected = d2agri.load(GRAINS, "cpu", exact=True)(image, scale=1)
    assert np.sort(actual.boxes, 0) == pytest.approx(np.sort(expected.boxes, 0), abs=2e-3)
    assert torch.backends.cudnn.conv.fp32_precision == initial_precision == "tf32"


def test_predictor_captures_and_replays_graphs_from_any_thread():
    images = [draw_seeds(seed_count) for seed_count in (3, 40, 70)]
    expected = [d2agri.load(GRAINS, "cuda", exact=True)(image, scale=1) for image in images]
    predictors = [d2agri.load(GRAINS, "cuda") for _ in range(2)]
    with ThreadPoolExecutor(6) as executor:
        futures = {
            executor.submit(predictor, image, 1): expected_detections
            for image, expected_detections in zip(images * 8, expected * 8, strict=True)
            for predictor in predictors
        }
    for future, expected_detections in futures.items():
        assert_detections_close(future.result(), expected_detections)
    for predictor in predictors:
        assert count_graphs(predictor.backend._box_stage)
        assert count_graphs(predictor.backend._mask_stage) == 3


def test_deleted_predictor_frees_graphs_without_garbage_collection():
    def measure_memory_with_predictor():
        predictor = d2agri.load(GRAINS, "cuda")
        assert [len(predictor(draw_seeds(3), 1)) for _ in range(4)] == [3] * 4
        return torch.cuda.memory_allocated()

    gc.disable()
    try:
        assert measure_memory_with_predictor() - torch.cuda.memory_allocated() > 1e6
    finally:
        gc.enable()


def test_cuda_graph_runner_recovers_from_failed_capture(caplog):
    synchronizing_runner = CudaGraphRunner(lambda tensor: tensor * tensor.sum().item(), DEVICE)
    assert [synchronizing_runner(torch.full((2,), 3.0)).tolist() for _ in range(5)] == [[18, 18]] * 5
    assert sum("without CUDA graphs" in message for message in caplog.messages) == 1
    assert torch.rand(9, device="cuda").max() < 1

    capturable_runner = CudaGraphRunner(torch.neg, DEVICE)
    assert [capturable_runner(torch.tensor(value)).item() for value in range(5)] == [0, -1, -2, -3, -4]
    assert count_graphs(capturable_runner)
    torch.cuda.empty_cache()


def test_cuda_graph_runner_writes_no_freed_memory_after_eviction():
    # A long reduction makes cuBLAS split it, and keep the partial sums in its workspace.
    weight = torch.randn(65_536, 32, device="cuda", dtype=torch.float16)
    runner = CudaGraphRunner(lambda matrix: matrix @ weight, DEVICE)
    matrices = [
        torch.randn(rows, 65_536, device="cuda", dtype=torch.float16) for rows in range(1, MAX_CAPTURED_SHAPES + 4)
    ]
    expected = [[runner(matrix).clone() for _ in range(4)][-1] for matrix in matrices]
    assert count_graphs(runner) == MAX_CAPTURED_SHAPES

    torch.cuda.empty_cache()
    canaries = [torch.full((2**23,), 7.0, device="cuda") for _ in range(16)]
    for matrix, expected_product in zip(matrices[-MAX_CAPTURED_SHAPES:], expected[-MAX_CAPTURED_SHAPES:], strict=True):
        assert torch.equal(runner(matrix), expected_product)
    assert all((canary == 7).all() for canary in canaries)
