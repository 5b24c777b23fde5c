"""`d2agri --version`. Each component is run, because a package can be installed and still not work."""

from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata, util

import numpy as np

from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY


def collect_environment_info() -> dict[str, str]:
    """Return the version or status of each component, by its name."""
    return {
        "d2agri": metadata.version("d2agri"),
        "Kernels": _run_check(_check_kernels),
        "ONNX Runtime": _run_check(_check_onnx_runtime),
        "Training": _run_check(_check_training),
    }


def _run_check(check: Callable[[], str]) -> str:
    """Return the status that `check` returns, or a one-line description of its exception."""
    try:
        return check()
    except Exception as error:
        message = " ".join(str(error).split())
        return f"does not work ({type(error).__name__}: {message})"


def _check_kernels() -> str:
    from d2agri.native import HAS_CUDA, kernels

    kernels.fit_contour(np.ones((4, 4), bool), 0, 0)
    return "built for the CPU and CUDA" if HAS_CUDA else "built for the CPU only (nvcc was not found)"


def _check_onnx_runtime() -> str:
    import onnxruntime

    from d2agri.inference.backends.onnx_backend import OnnxBackend

    backend = OnnxBackend(BUNDLED_MODEL_DIRECTORY / "grains.onnx")
    backend.run(np.zeros((64, 64, 3), np.uint8), 0.5, 1)
    return f"{onnxruntime.__version__}, on {', '.join(backend.session.get_providers())}"


def _check_training() -> str:
    missing_packages = [name for name in ("torch", "detectron2") if not util.find_spec(name)]
    if missing_packages:
        return f"not installed (no {' or '.join(missing_packages)})"

    import torch

    from d2agri.engine.device_check import run_test_step
    from d2agri.utils.devices import get_gpu_count

    def check_gpu(device: str) -> str:
        run_test_step(device)
        return f"({torch.cuda.get_device_name(device)})"

    import_module("d2agri.workflows.training")
    run_test_step("cpu")
    device_statuses = ["cpu"]
    for gpu_index in range(get_gpu_count()):
        device = f"cuda:{gpu_index}"
        device_statuses.append(f"{device} {_run_check(partial(check_gpu, device))}")
    return f"torch {torch.__version__}, on {', '.join(device_statuses)}"
