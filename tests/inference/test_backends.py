"""The optimizations of the torch backend: folded layers, threads, CUDA graphs and memory use."""

import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import d2agri
from d2agri.checkpoint.model_file import build_detector
from d2agri.inference.backends import cuda_graphs
from d2agri.modeling import read_config
from d2agri.modeling.inference_optimization import fold_norms

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
STATM_PATH = Path("/proc/self/statm")


def find_batch_norms(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]


def sort_by_x(detections):
    return detections[detections.boxes[:, 0].argsort()]


def get_resident_bytes():
    resident_page_count = int(STATM_PATH.read_text().split()[1])
    return resident_page_count * resource.getpagesize()


@pytest.mark.parametrize("config_name", ["pecan", "rice", "seedling", "tomato/paper", "filter_bag"])
def test_fold_norms_removes_all_norms_and_preserves_scores(config_name, small_model_overrides):
    overrides = [*small_model_overrides(config_name), "MODEL.SCORE_FLOOR", "0", "MODEL.ROI_HEADS.NUM_CLASSES", "2"]
    model = build_detector(read_config(config_name, overrides)).eval()
    for norm in find_batch_norms(model):
        for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
            tensor.uniform_(0.3, 0.9)
    image = torch.randint(255, (3, 96, 128), dtype=torch.uint8)
    (expected,) = model.predict([image], [(96, 128)])

    fold_norms(model)

    (actual,) = model.predict([image], [(96, 128)])
    assert find_batch_norms(model) == []
    assert actual.scores[:5] == pytest.approx(expected.scores[:5], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_torch_backend_matches_exact_mode_from_several_threads(trained_run_directory, two_image_dataset, device):
    images = [cv2.imread(str(two_image_dataset / f"{index % 2}.png")) for index in range(12)]
    exact_predictor = d2agri.load(trained_run_directory, device, exact=True)
    expected_results = [sort_by_x(exact_predictor(image)) for image in images]

    predictor = d2agri.load(trained_run_directory, device)
    with ThreadPoolExecutor(4) as executor:
        actual_results = [sort_by_x(detections) for detections in executor.map(predictor, images)]

    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.names == expected.names
        assert actual.boxes == pytest.approx(expected.boxes, abs=1.5)
        assert [mask.area for mask in actual.masks] == pytest.approx([mask.area for mask in expected.masks], rel=0.02)


def test_cuda_graph_runner_captures_recurring_shapes_and_evicts_old_ones(monkeypatch):
    captured_sizes = []

    def capture_graph(function, arguments, device):
        captured_sizes.append(len(arguments[0]))
        return lambda leaves: function(*leaves)

    monkeypatch.setattr(cuda_graphs, "CapturedGraph", capture_graph)
    runner = cuda_graphs.CudaGraphRunner(lambda tensor, factor: tensor.sum() * factor, torch.device("cpu"))
    evicting_sizes = list(range(2, 3 + cuda_graphs.MAX_CAPTURED_SHAPES))
    sizes = [1] * 5 + evicting_sizes + [1] * 3

    actual = [runner(torch.ones(size), 2) for size in sizes]

    assert actual == [2 * size for size in sizes]
    assert captured_sizes == [1, 1]


@pytest.mark.skipif(not STATM_PATH.exists(), reason="requires Linux's /proc")
def test_torch_backend_does_not_leak_memory(trained_run_directory, two_image_dataset):
    predictor = d2agri.load(trained_run_directory)
    image = cv2.imread(str(two_image_dataset / "0.png"))
    resident_bytes = []
    for _ in range(2):
        for shift in range(250):
            predictor(np.roll(image, shift, axis=1))
        resident_bytes.append(get_resident_bytes())
    assert resident_bytes[1] - resident_bytes[0] < 5e6
