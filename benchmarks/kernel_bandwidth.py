"""Reports each CUDA kernel's achieved bandwidth beside the device's copy rate.

    python benchmarks/kernel_bandwidth.py

A kernel's bytes are the minimum: each input read once, and each output written once. Its time is the profiler's.
Suppression moves few bytes and is bound by latency and arithmetic, so its fraction of the copy rate is always small.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from gpu_trace import trace_gpu
from operators_nms import generate_clustered_boxes
from timing import print_table

from d2agri import ops

CALL_COUNT = 10
COPY_BYTES = 2**30


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[[], object]
    kernel_bytes: dict[str, int]  # by kernel name; a kernel that the call does not launch is omitted


def count_bytes(*tensors: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def build_deform_conv_cases(batch_size: int, channels: int, size: int) -> Iterator[Case]:
    """Forward and backward of a modulated 3 x 3 layer in fp16, on a (batch_size, channels, size, size) input."""

    def create_tensor(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last).requires_grad_()

    features = create_tensor(batch_size, channels, size, size, dtype=torch.float16)
    weight = create_tensor(channels, channels, 3, 3, dtype=torch.float16)
    offset = create_tensor(batch_size, 18, size, size, dtype=torch.float32)
    mask = create_tensor(batch_size, 9, size, size, dtype=torch.float32)
    forward = partial(ops.deform_conv2d, features, offset, weight, padding=1, mask=mask)
    output = forward()
    backward = partial(torch.autograd.grad, output, features, torch.randn_like(output), retain_graph=True)

    input_bytes = count_bytes(features, offset, mask)
    column_bytes = 9 * features.nbytes
    gradient_bytes = 2 * features.nbytes + count_bytes(offset, mask)  # the input's gradient is fp32
    shape = f"{batch_size}, {channels}, {size}"
    yield Case(
        f"deformable forward ({shape})",
        forward,
        {
            "deform_conv_sample_kernel": input_bytes + column_bytes,
            "deform_conv_fused_kernel": input_bytes + count_bytes(weight, output),
        },
    )
    yield Case(
        f"deformable backward ({shape})",
        backward,
        {"deform_conv_sample_kernel": input_bytes + 2 * column_bytes + gradient_bytes},
    )


def build_suppression_cases(box_count: int) -> Iterator[Case]:
    boxes, scores, _ = generate_clustered_boxes(box_count)
    index_bytes = 8 * box_count
    nms_bytes = {
        "nms_rank_kernel": 2 * count_bytes(boxes, scores),
        "nms_suppress_kernel": boxes.nbytes + index_bytes,
        "nms_compact_kernel": 2 * index_bytes,
    }
    for method in ("greedy", "fast"):
        nms = partial(ops.nms_padded, boxes, scores, 0.5, method, max_out=box_count)
        yield Case(f"{method} NMS, {box_count} boxes", nms, nms_bytes)
    soft_nms = partial(ops.soft_nms_padded, boxes, scores, fuse_threshold=0.7, max_out=300)
    yield Case(f"Soft-NMS, {box_count} boxes", soft_nms, {"soft_nms_kernel": count_bytes(boxes, scores, *soft_nms())})


def build_mask_case(mask_count: int, window_size: int) -> Case:
    maps = torch.rand(mask_count, 28, 28)
    corners = torch.randint(1024, (mask_count, 2))
    windows = torch.cat([corners, corners + window_size], 1).int()
    pixel_count = mask_count * window_size**2
    assemble = partial(ops.assemble_masks, maps, windows.float(), windows, 0.5, capacity=pixel_count)
    return Case(
        f"{mask_count} masks of {window_size} px", assemble, {"assemble_masks_kernel": maps.nbytes + pixel_count}
    )


def measure_copy_rate() -> float:
    """Return the rate of a device-to-device copy in GB/s, counting the bytes read and written."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8)
    destination = source.clone()
    return 2 * COPY_BYTES / trace_gpu(partial(destination.copy_, source), CALL_COUNT).busy_ms / 1e6


def measure_kernels(cases: list[Case], copy_rate: float) -> Iterator[dict[str, object]]:
    for case in cases:
        case.function()
        kernel_ms = trace_gpu(case.function, CALL_COUNT).kernel_ms
        for kernel_name, byte_count in case.kernel_bytes.items():
            milliseconds = sum(ms for name, ms in kernel_ms.items() if kernel_name in name)
            if not milliseconds:
                continue
            rate = byte_count / milliseconds / 1e6
            yield {
                "case": case.name,
                "kernel": f"`{kernel_name}`",
                "µs": 1000 * milliseconds,
                "MB": byte_count / 1e6,
                "GB/s": rate,
                "% of the copy rate": 100 * rate / copy_rate,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    torch.set_default_device(parser.parse_args().device)
    torch.manual_seed(0)
    cases = [
        *build_deform_conv_cases(1, 52, 69),
        *build_deform_conv_cases(8, 128, 69),
        *build_suppression_cases(1000),
        *build_suppression_cases(20_000),
        build_mask_case(100, 64),
        build_mask_case(1000, 256),
    ]
    copy_rate = measure_copy_rate()
    title = f"Kernel bandwidth on {torch.cuda.get_device_name()}, which copies {copy_rate:,.0f} GB/s"
    print_table(title, measure_kernels(cases, copy_rate))


if __name__ == "__main__":
    main()
