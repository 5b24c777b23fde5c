"""Each command as a Python function, such as `d2agri.workflows.predict`. None is imported until it is used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from d2agri.workflows.box_segmentation import outline
    from d2agri.workflows.calibration import calibrate
    from d2agri.workflows.composition import compose
    from d2agri.workflows.conversion import convert
    from d2agri.workflows.dataset_check import check
    from d2agri.workflows.demonstration import demo
    from d2agri.workflows.evaluation import evaluate
    from d2agri.workflows.explanation import explain
    from d2agri.workflows.inspection import measure, predict
    from d2agri.workflows.model_comparison import table
    from d2agri.workflows.onnx_export import export
    from d2agri.workflows.serving import serve
    from d2agri.workflows.training import train

__all__ = [
    "calibrate",
    "check",
    "compose",
    "convert",
    "demo",
    "evaluate",
    "explain",
    "export",
    "measure",
    "outline",
    "predict",
    "serve",
    "table",
    "train",
]

_MODULE_BY_FUNCTION = {
    "calibrate": "calibration",
    "check": "dataset_check",
    "compose": "composition",
    "convert": "conversion",
    "demo": "demonstration",
    "evaluate": "evaluation",
    "explain": "explanation",
    "export": "onnx_export",
    "measure": "inspection",
    "outline": "box_segmentation",
    "predict": "inspection",
    "serve": "serving",
    "table": "model_comparison",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_BY_FUNCTION[name]}")
    return getattr(module, name)
