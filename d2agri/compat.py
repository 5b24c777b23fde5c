"""Patches that Detectron2 0.6 needs on torch 2.16 and later. Import this module before Detectron2's layers.

The Detectron2 that `make install` sets up imports this module itself, so a script may import the two in either order.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

# torch 2.16 has no TorchScript compiler. Detectron2 and fvcore call it at import time, on functions that also work in
# eager mode.
if not hasattr(torch.jit, "script"):
    vars(torch.jit)["script"] = lambda function: function


def absent_extension(name: str) -> Callable[..., NoReturn]:
    """The module-level `__getattr__` of the `detectron2._C` stub. Installed stubs import it by this name.

    Args:
        name: an operator of Detectron2's compiled extension.

    Returns:
        A function that raises `RuntimeError`, so that importing the operator succeeds and only calling it fails.
    """
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_not_installed(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{name} is in Detectron2's compiled extension, which is not installed. d2agri.ops has deformable "
            "convolution, and COCOEvaluator works with use_fast_impl=False. For other operators, build Detectron2 "
            "from source."
        )

    return raise_not_installed
