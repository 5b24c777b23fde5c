"""Assembly of cropped binary masks, at the image's resolution, from low-resolution maps.

Shapes: N masks; K prototypes; (h, w) is the size of a map.
"""

import torch
from torch import Tensor

from d2agri.ops import _extension
from d2agri.ops._extension import validate_tensor

MAX_COORDINATE = 2**24  # fp32 represents integers exactly up to this value


def _run_assemble_masks(
    maps: Tensor, coefficients: Tensor | None, frames: Tensor, windows: Tensor, threshold: float, capacity: int | None
) -> tuple[Tensor, Tensor]:
    validate_tensor("maps", maps, (None, None, None), maps)
    map_count, height, width = maps.shape
    validate_tensor("windows", windows, (map_count if coefficients is None else None, 4), maps, integer=True)
    validate_tensor("frames", frames, windows.shape, maps)
    mask_count = windows.shape[0]
    if coefficients is not None:
        validate_tensor("coefficients", coefficients, (mask_count, map_count), maps)
        coefficients = coefficients.float().contiguous()
    if height == 0 or width == 0:
        raise ValueError(f"maps must have a positive height and width, got shape {tuple(maps.shape)}.")
    if capacity is not None and capacity < 0:
        raise ValueError(f"capacity must be non-negative, got {capacity}.")

    windows = windows.int().clamp(-MAX_COORDINATE, MAX_COORDINATE).contiguous()
    window_sizes = (windows[:, 2:] - windows[:, :2]).clamp_(min=0)
    ends = window_sizes.prod(1).cumsum(0)
    if capacity is None:
        pixel_count = int(ends[-1]) if mask_count else 0
        pixels = maps.new_empty(pixel_count, dtype=torch.bool)
    else:
        pixels = maps.new_zeros(capacity, dtype=torch.bool)

    params = {
        "maps": maps.float().contiguous(),
        "coefficients": coefficients,
        "frames": frames.float().contiguous(),
        "windows": windows,
        "ends": ends,
        "pixels": pixels,
        "capacity": len(pixels),
        "mask_count": mask_count,
        "map_count": map_count,
        "height": height,
        "width": width,
        "threshold": threshold,
    }
    if _extension.uses_cuda_kernels(maps):
        _extension.launch_kernel("assemble_masks_cuda", maps.device, **params)
    else:
        _extension.kernels.assemble_masks_cpu(**params)
    return pixels, ends


def _fake_assemble_masks(
    maps: Tensor, coefficients: Tensor | None, frames: Tensor, windows: Tensor, threshold: float, capacity: int | None
) -> tuple[Tensor, Tensor]:
    pixel_count = torch.library.get_ctx().new_dynamic_size() if capacity is None else capacity
    pixels = maps.new_empty((pixel_count,), dtype=torch.bool)
    ends = maps.new_empty(windows.shape[0], dtype=torch.int64)
    return pixels, ends


_assemble_masks_op = _extension.register_operator(
    "assemble_masks(Tensor maps, Tensor? coefficients, Tensor frames, Tensor windows, float threshold,"
    " SymInt? capacity) -> (Tensor, Tensor)",
    _run_assemble_masks,
    _fake_assemble_masks,
)


def assemble_masks(
    maps: Tensor,
    frames: Tensor,
    windows: Tensor,
    threshold: float,
    coefficients: Tensor | None = None,
    capacity: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Combine, bilinearly resample, crop and threshold N masks in one pass, in fp32.

    Args:
        maps: one map per mask (N, h, w), padded with zeros. With `coefficients`, prototypes (K, h, w), padded by
            replication.
        frames: (N, 4), the box that each mask's map spans, as (x1, y1, x2, y2) in image pixels.
        windows: (N, 4) integers, the box of pixels to compute for each mask.
        threshold: a pixel is True if its interpolated value is above this.
        coefficients: (N, K), each mask's weights of the prototypes.
        capacity: a static length for the output, which avoids a host synchronization. A window that ends beyond it is
            left False, which the caller can detect from the end offsets.

    Returns:
        The boolean pixels of all windows, flattened in row-major order and concatenated, and the end offset (N) of
        each window in them.
    """
    return _assemble_masks_op(maps, coefficients, frames, windows, threshold, capacity)
