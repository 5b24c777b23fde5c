"""d2agri beside Detectron2, torch and a GPU, as they are installed."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import detectron2._C
import pytest
import torch

import d2agri
from d2agri import InputError, native
from d2agri.data import loader
from d2agri.data.dataset import read_dataset
from d2agri.engine import solver
from d2agri.modeling import read_config
from d2agri.utils import devices
from d2agri.workflows.environment import collect_environment_info


def test_detectron2_can_be_imported_before_d2agri():
    script = """
import detectron2.engine, detectron2.evaluation, detectron2.projects.point_rend
from detectron2 import model_zoo
print(model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml").MODEL.META_ARCHITECTURE)
import d2agri.modeling
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "GeneralizedRCNN\n"


@pytest.mark.skipif(not detectron2._C.__file__.endswith(".py"), reason="this Detectron2 has its extension")
def test_missing_detectron2_extension_raises_descriptive_error():
    from detectron2.layers.rotated_boxes import pairwise_iou_rotated

    with pytest.raises(RuntimeError, match=r"box_iou_rotated is in Detectron2's compiled extension, which is not"):
        pairwise_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))


@pytest.mark.skipif(not list(metadata.distributions(name="nvidia-cuda-nvcc")), reason="installed with CUDA=no")
def test_kernels_are_built_with_pypi_nvcc_for_current_gpus():
    binary = Path(native.kernels.__file__).read_bytes()
    assert b"-arch sm_120" in binary
    assert f"V{metadata.version('nvidia-cuda-nvcc')}".encode() in binary


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    monkeypatch.setattr(devices, "HAS_CUDA", False)
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    monkeypatch.setattr(devices, "torch", SimpleNamespace(cuda=cuda))
    devices.get_gpu_count.cache_clear()
    yield
    devices.get_gpu_count.cache_clear()


def test_gpu_without_cuda_kernels_falls_back_to_cpu_with_one_warning(
    gpu_without_kernels, run_cli, small_model_overrides, two_image_dataset, tmp_path, caplog
):
    options = ["--model", "pecan", "--val", two_image_dataset, "--out", tmp_path]
    overrides = [*small_model_overrides("pecan"), "SOLVER.MAX_ITER", 1]
    assert "YOLACT on cpu" in run_cli("train", two_image_dataset, *options, *overrides).stderr
    assert d2agri.load(tmp_path).backend.model.device.type == "cpu"
    assert sum("Running on the CPU" in message for message in caplog.messages) == 1
    with pytest.raises(InputError, match="one of cpu, got 'cuda'"):
        d2agri.load(tmp_path, "cuda")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_load_batches_gives_same_batch_in_worker_and_main_process(small_model_overrides, two_image_dataset):
    def load_first_batch(device):
        overrides = [*small_model_overrides("pecan"), "MODEL.DEVICE", device, "DATALOADER.NUM_WORKERS", "1"]
        batches = loader.load_batches(read_config("pecan", overrides), read_dataset(two_image_dataset).samples, 3)
        return next(batches).images

    assert torch.equal(load_first_batch("cpu"), load_first_batch("cuda"))


def test_collect_environment_info_reports_broken_components(monkeypatch):
    assert re.fullmatch(r"torch \S+, on cpu.*", collect_environment_info()["Training"])

    def raise_error(*args, **kwargs):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(solver.Solver, "step", raise_error)
    monkeypatch.setattr("onnxruntime.InferenceSession.run", raise_error)
    statuses = collect_environment_info()
    assert statuses["ONNX Runtime"] == statuses["Training"] == "does not work (RuntimeError: no such kernel)"


def test_predict_reads_images_without_pyav(two_image_dataset, tmp_path):
    script = "import sys; sys.modules['av'] = None; from d2agri.cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "predict", "grains", two_image_dataset, "--out", tmp_path], check=True
    )
    assert (tmp_path / "objects.csv").is_file()
