"""Loads the compiled extension, which depends on neither torch nor Detectron2."""

import importlib
from typing import Any

try:
    kernels: Any = importlib.import_module("d2agri._C")
except ModuleNotFoundError as error:
    raise ImportError("The d2agri._C extension is not built. In the checkout, run: pip install .") from error

HAS_CUDA = hasattr(kernels, "nms_cuda")
