"""What the GPU does during a call, from torch's profiler."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


@dataclass(frozen=True)
class GpuTrace:
    """Means over the calls that were traced."""

    kernel_ms: dict[str, float]  # by kernel name, including copies and memsets
    kernel_count: float
    synchronization_count: float  # calls in which the host waits for the GPU

    @property
    def busy_ms(self) -> float:
        return sum(self.kernel_ms.values())


def trace_gpu(function: Callable[[], object], call_count: int) -> GpuTrace:
    """Call `function`, which must be warmed up, `call_count` times under the profiler."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(call_count):
            function()
        torch.cuda.synchronize()

    kernel_ms: Counter[str] = Counter()
    kernel_count = 0
    synchronization_count = 0
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            kernel_ms[event.name] += event.time_range.elapsed_us() / 1000 / call_count
            kernel_count += 1
        elif event.name in ("cudaStreamSynchronize", "cudaEventSynchronize"):
            synchronization_count += 1
    return GpuTrace(dict(kernel_ms), kernel_count / call_count, synchronization_count / call_count)


def format_trace_columns(function: Callable[[], object], call_count: int, device: str) -> dict[str, object]:
    """Return the table columns that describe the GPU's work in one call of `function`. A CPU has none."""
    if device == "cpu":
        return {}
    trace = trace_gpu(function, call_count)
    return {
        "GPU busy ms": trace.busy_ms,
        "kernels": trace.kernel_count,
        "synchronizations": trace.synchronization_count,
    }
