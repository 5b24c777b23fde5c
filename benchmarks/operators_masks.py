"""The table of operators.py that times `ops.assemble_masks`, against baselines that compute full-image masks.

Shape legend:
    N: number of masks
    P: number of prototypes
    S: height and width of the image

Windows are integer (x1, y1, x2, y2), in pixels of the image.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import paste_masks_in_image
from timing import TableRow, format_replay_column, format_speedup_columns, measure_median_ms
from torch import Tensor

from d2agri import ops

# (mask count, image size, maximum window size)
MASK_SIZES = [(100, 1024, 200), (5, 320, 100), (300, 2048, 60)]
PROTOTYPE_COUNT = 32
PROTOTYPE_SIZE = 138
ROI_MASK_SIZE = 28
MAX_MISMATCH_FRACTION = 1e-4


def run_prototype_baseline(prototypes: Tensor, coefficients: Tensor, windows: Tensor, image_size: int) -> Tensor:
    """Combine prototypes, upsample the logits to the image's size, and crop them, in PyTorch.

    Args:
        prototypes: (P, PROTOTYPE_SIZE, PROTOTYPE_SIZE)
        coefficients: (N, P)
        windows: (N, 4)
        image_size: S.

    Returns:
        (N, S, S) boolean masks.
    """
    logits = (coefficients @ prototypes.flatten(1)).unflatten(1, prototypes.shape[1:])
    masks = F.interpolate(logits[None], (image_size, image_size), mode="bilinear")[0] > 0
    # (N, 2, S): for x and for y, whether each coordinate is within the window.
    is_inside = (torch.arange(image_size) >= windows[:, :2, None]) & (torch.arange(image_size) < windows[:, 2:, None])
    return masks & is_inside[:, 0, None, :] & is_inside[:, 1, :, None]


def compare_with_baseline(
    run_ours: Callable[..., Any], run_baseline: Callable[[], Tensor], windows: Tensor
) -> TableRow:
    """Check that `run_ours` and `run_baseline` agree, and return the columns with their times.

    Args:
        run_ours: `ops.assemble_masks`, bound to all arguments but `capacity`.
        run_baseline: returns (N, S, S) boolean masks.
        windows: (N, 4)
    """
    actual = run_ours()[0]
    full_masks = run_baseline()
    cropped_masks = [mask[y1:y2, x1:x2] for mask, (x1, y1, x2, y2) in zip(full_masks, windows.tolist(), strict=True)]
    expected = torch.cat([mask.flatten() for mask in cropped_masks])
    mismatch_fraction = (actual != expected).float().mean()
    assert mismatch_fraction < MAX_MISMATCH_FRACTION, f"{mismatch_fraction:.3%} of the pixels differ from the baseline."

    run_single_pass = partial(torch.gt, actual.float(), 0.5)
    our_ms, baseline_ms, single_pass_ms = measure_median_ms(run_ours, run_baseline, run_single_pass, seconds=0.2)
    row = format_speedup_columns(our_ms, baseline_ms)
    row["times one pass over the output"] = our_ms / single_pass_ms
    return row | format_replay_column(partial(run_ours, capacity=len(actual)))


def time_mask_assembly() -> Iterator[TableRow]:
    """Yield two rows for each of `MASK_SIZES`: masks from prototypes, as in YOLACT, and from ROIs, as in Mask R-CNN."""
    for mask_count, image_size, max_window_size in MASK_SIZES:
        corners = torch.rand(mask_count, 2) * (image_size - max_window_size)
        window_sizes = max_window_size * (0.2 + 0.8 * torch.rand(mask_count, 2))
        windows = torch.cat([corners, corners + window_sizes], 1).int()
        prototypes = torch.randn(PROTOTYPE_COUNT, PROTOTYPE_SIZE, PROTOTYPE_SIZE)
        coefficients = torch.randn(mask_count, PROTOTYPE_COUNT)
        roi_masks = torch.rand(mask_count, ROI_MASK_SIZE, ROI_MASK_SIZE)

        image_boxes = torch.tensor([[0.0, 0, image_size, image_size]]).repeat(mask_count, 1)
        run_ours = partial(ops.assemble_masks, prototypes, image_boxes, windows, 0.0, coefficients)
        run_baseline = partial(run_prototype_baseline, prototypes, coefficients, windows, image_size)
        columns = compare_with_baseline(run_ours, run_baseline, windows)
        yield {"masks": f"{mask_count} from prototypes, {image_size} px", **columns}

        run_ours = partial(ops.assemble_masks, roi_masks, windows.float(), windows, 0.5)
        run_baseline = partial(paste_masks_in_image, roi_masks, windows.float(), (image_size, image_size))
        columns = compare_with_baseline(run_ours, run_baseline, windows)
        yield {"masks": f"{mask_count} from ROI, {image_size} px", **columns}
