"""CUDA graphs, which replay a function's kernels in one launch. A small model is otherwise bound by Python overhead."""

import gc
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Each graph holds the memory of its own activations.
MAX_CAPTURED_SHAPES = 12
# A shape runs eagerly this many times first, so that one that does not recur is not captured.
CALLS_BEFORE_CAPTURE = 2

_capture_lock = threading.Lock()
# Only captures run on this stream, so its cuBLAS workspace is always allocated from a graph's private memory pool.
_get_capture_stream = cache(torch.cuda.Stream)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector. If it freed another graph, that would abort a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _move_tensors(arguments: Any, device: torch.device, copy: bool = False) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), arguments)


def _capture_graph(function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Capture `function` on the current stream, and return the graph and its static outputs."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        return graph, function()
    finally:
        graph.capture_end()


def _reset_capture_stream(device: torch.device) -> None:
    """Capture and free a trivial graph, so that no state of the previous capture reaches the next.

    Where torch caches a cuBLAS workspace for each stream and releases it with any graph of that stream (after 2.11,
    and before 2.16 by default), graphs must not share a workspace. Releasing it here returns it to the private pool
    of the previous graph, which stays reserved for that graph, and the next capture allocates another.

    After a failed capture, this also takes the random number generator out of capture mode.
    """
    graph, _ = _capture_graph(lambda: torch.zeros(1, device=device))
    graph.reset()


class CapturedGraph:
    """The CUDA graph of a function for one set of input shapes, with its static inputs and outputs.

    Args:
        function: the function to capture.
        arguments: example arguments. Their tensors are copied to `device`, and all other values are constants.
        device: a CUDA device.

    Raises:
        RuntimeError: if the function cannot be captured.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> None:
        static_arguments = _move_tensors(arguments, device, copy=True)
        stream = _get_capture_stream(device)
        self.static_inputs = tree_leaves(static_arguments)
        self.device = device
        # Warm up: the cuBLAS and cuDNN handles belong to a thread, and cannot be created during a capture.
        function(*static_arguments)
        torch.cuda.current_stream(device).synchronize()
        with _capture_lock, _disable_garbage_collection(), torch.cuda.stream(stream):
            try:
                self.graph, self.static_outputs = _capture_graph(lambda: function(*static_arguments))
            finally:
                _reset_capture_stream(device)

    def __call__(self, leaves: list[Any]) -> Any:
        """Copy the flattened arguments `leaves` into the static inputs, replay, and return the static outputs."""
        for static_input, value in zip(self.static_inputs, leaves, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(value, non_blocking=True)
        with torch.cuda.device(self.device):
            self.graph.replay()
        return self.static_outputs


class CudaGraphRunner:
    """Calls a function, and replays it as a CUDA graph for input shapes that recur.

    The outputs of a call are overwritten by the next call with the same shapes.

    Args:
        function: takes tensors and numbers. If it synchronizes with the host, the capture fails and it runs eagerly.
            It must not reference the owner of this object: in a reference cycle, the garbage collector would free the
            graphs at an arbitrary time.
        device: the CUDA device to which the tensor arguments are moved.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.capture_failed = False
        # An LRU cache from the shapes and constants of the arguments to their graph, or to their number of eager calls.
        self._cache: OrderedDict[tuple[Any, ...], CapturedGraph | int] = OrderedDict()

    def __call__(self, *arguments: Any) -> Any:
        leaves = tree_leaves(arguments)
        key = tuple(value.shape if isinstance(value, Tensor) else value for value in leaves)
        entry = self._cache.pop(key, 0)
        if len(self._cache) >= MAX_CAPTURED_SHAPES:
            self._cache.popitem(last=False)
        if entry == CALLS_BEFORE_CAPTURE and not self.capture_failed:
            try:
                entry = CapturedGraph(self.function, arguments, self.device)
            except RuntimeError as error:
                self.capture_failed = True
                logging.getLogger("d2agri").warning("Running without CUDA graphs, which is slower: %s", str(error))
        if isinstance(entry, int):
            self._cache[key] = entry + 1
            return self.function(*_move_tensors(arguments, self.device))
        self._cache[key] = entry
        return entry(leaves)
