"""The backends that the operator tests run on: the CPU kernels at each SIMD width, the CUDA emulator and a GPU."""

import ctypes
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch

from d2agri.ops import _extension

EMULATOR_DIRECTORY = Path(__file__).parent / "emulator"
SOURCE_DIRECTORY = Path(__file__).parents[2] / "csrc"
MAX_VECTOR_BYTES = {"cpu": 64, "cpu-32-byte": 32, "cpu-16-byte": 16}
BACKENDS = [
    *MAX_VECTOR_BYTES,
    pytest.param("emulated-cuda", marks=pytest.mark.emulated),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
KNOWN_ANSWER_INPUTS = {
    "chain": ([(0, 0, 10, 10), (3, 0, 13, 10), (6, 0, 16, 10)], [0.9, 0.8, 0.7]),
    "nested": ([(0, 0, 20, 20), (0, 0, 20, 11)], [0.9, 0.6]),
    # An IoU of exactly 0.5, a duplicate with a tied score, and an empty box.
    "edge_cases": ([(0, 0, 10, 10), (0, 0, 10, 5), (0, 0, 10, 10), (5, 5, 5, 9)], [0.9, 0.8, 0.9, 0.95]),
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


def build_emulator(build_directory):
    """Compile the extension's CUDA sources with the host compiler, into `build_directory`/_C.so."""
    include_directories = [EMULATOR_DIRECTORY, SOURCE_DIRECTORY, pybind11.get_include(), sysconfig.get_path("include")]
    # A fortified _longjmp refuses to switch stacks.
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
    flags += ["-DWITH_CUDA", "-DWITHOUT_CPU", *(f"-I{directory}" for directory in include_directories)]

    def run_compiler(*arguments):
        subprocess.run(["c++", *flags, *arguments], cwd=build_directory, check=True)

    run_compiler("-c", "-O0", SOURCE_DIRECTORY / "module.cpp")
    run_compiler("-c", "-O1", EMULATOR_DIRECTORY / "memory_traffic.cpp")
    run_compiler("-c", "-Og", "-fsanitize=kernel-address", "-x", "c++", *sorted(SOURCE_DIRECTORY.glob("*/*.cu")))
    run_compiler("-shared", *sorted(build_directory.glob("*.o")), "-o", "_C.so")


@pytest.fixture(scope="session")
def emulated_kernels(create_shared_directory):
    """The extension module that `build_emulator` builds."""
    library_path = create_shared_directory("emulator", build_emulator) / "_C.so"
    spec = importlib.util.spec_from_file_location("emulated._C", library_path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def emulator(emulated_kernels, monkeypatch):
    """Route the operators' CPU tensors to the emulated CUDA kernels, as if compiled for compute_90.

    Returns:
        The emulator's C functions, such as `set_compiled_architecture`.
    """

    def launch_kernel(name, device, **arguments):
        return getattr(emulated_kernels, name)(stream=(0, 0), **arguments)

    monkeypatch.setattr(_extension, "uses_cuda_kernels", lambda tensor: True)
    monkeypatch.setattr(_extension, "launch_kernel", launch_kernel)
    library = ctypes.CDLL(emulated_kernels.__spec__.origin)
    library.set_compiled_architecture(90)
    return library


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Run a test on each backend, and return the device for its tensors."""
    backend = request.param
    if backend == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield "cuda"
    elif backend == "emulated-cuda":
        request.getfixturevalue("emulator")
        yield "cpu"
    else:
        _extension.kernels.set_max_vector_bytes(MAX_VECTOR_BYTES[backend])
        yield "cpu"
        _extension.kernels.set_max_vector_bytes(MAX_VECTOR_BYTES["cpu"])


@pytest.fixture
def known_answer_inputs(device):
    """The boxes and scores of `KNOWN_ANSWER_INPUTS` as tensors, by case name."""
    return {
        name: (torch.tensor(boxes, dtype=torch.float32, device=device), torch.tensor(scores, device=device))
        for name, (boxes, scores) in KNOWN_ANSWER_INPUTS.items()
    }


@pytest.fixture
def make_clustered_boxes(device):
    """A factory of random boxes (N, 4), scores (N) and groups (N), with about six boxes per cluster."""

    def make_boxes(seed, box_count, dtype=torch.float32, edge_cases=True):
        torch.manual_seed(seed)
        cluster_count = box_count // 6 + 1
        cluster_centers = torch.rand(cluster_count, 2) * 25 * box_count**0.5
        centers = cluster_centers[torch.randint(cluster_count, (box_count,))] + torch.randn(box_count, 2) * 5
        sizes = 10 + torch.rand(box_count, 2) * 40
        boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], 1).to(dtype)
        scores = torch.rand(box_count, dtype=dtype)
        if edge_cases:
            boxes = boxes.round()
            scores = (scores * 50).round() / 50  # ties
            boxes[5::41] = boxes[:1].clone()  # duplicates
            boxes[7::53, 2] = -1e4  # negative widths
            boxes[9::67, 1] = torch.nan
            boxes[11::97, 2:] += 400  # boxes that span many clusters
            scores[3::47] = torch.nan
            scores[4::59] = torch.inf
            scores[6::71] = -0.0
            scores[8::73] = -0.5
        groups = torch.randint(3, (box_count,)) * 1000 - 1000
        return boxes.to(device), scores.to(device), groups.to(device)

    return make_boxes


@pytest.fixture
def make_clustered_batch(make_clustered_boxes):
    """A factory of boxes (B, N, 4), scores (B, N) and groups (B, N), with one seed per image."""

    def make_batch(batch_size, box_count):
        images = [make_clustered_boxes(seed, box_count) for seed in range(batch_size)]
        return [torch.stack(tensors) for tensors in zip(*images, strict=True)]

    return make_batch
