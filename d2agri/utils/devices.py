"""Detection of the GPUs that d2agri's models can run on."""

import logging
from functools import cache

import torch

from d2agri.native import HAS_CUDA

NO_CUDA_KERNELS_MESSAGE = (
    "d2agri's kernels were built without CUDA, as nvcc was not found. In the checkout, run `make install`; or "
    'pip install "cuda-toolkit[nvcc,cccl]" torch, then pip install --force-reinstall --no-deps --no-cache-dir .'
)


@cache
def get_gpu_count() -> int:
    """Return the number of usable GPUs. If the extension was built without CUDA, warn once and return 0."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu_count and not HAS_CUDA:
        logging.getLogger("d2agri").warning("Running on the CPU, and not on the GPU: %s", NO_CUDA_KERNELS_MESSAGE)
        return 0
    return gpu_count
