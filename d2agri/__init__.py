"""Counts and millimetres from photos of produce and parts. Nothing heavy is imported until it is used."""

import importlib
import os
import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout, this directory shadows the installed package, which holds the compiled kernels and the configs.
__path__ = pkgutil.extend_path(__path__, __name__)

# ONNX Runtime and the Hugging Face libraries report usage unless these are set when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from d2agri import ops
    from d2agri.errors import InputError
    from d2agri.inference.predictor import load
    from d2agri.interop import from_instances, to_instances, to_supervision
    from d2agri.issues import Issue, IssueCode
    from d2agri.pipeline.inspector import Inspector
    from d2agri.results import ImageResult
    from d2agri.structures import Detections, Mask

__all__ = [
    "Detections",
    "ImageResult",
    "InputError",
    "Inspector",
    "Issue",
    "IssueCode",
    "Mask",
    "from_instances",
    "load",
    "ops",
    "to_instances",
    "to_supervision",
]

_MODULE_BY_NAME = {
    "Detections": "structures",
    "ImageResult": "results",
    "InputError": "errors",
    "Inspector": "pipeline.inspector",
    "Issue": "issues",
    "IssueCode": "issues",
    "Mask": "structures",
    "from_instances": "interop",
    "load": "inference.predictor",
    "to_instances": "interop",
    "to_supervision": "interop",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("d2agri.ops")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'd2agri' has no attribute {name!r}")
    module = importlib.import_module(f"d2agri.{_MODULE_BY_NAME[name]}")
    return getattr(module, name)
