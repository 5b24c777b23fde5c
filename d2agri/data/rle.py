"""Conversion between cropped masks and COCO's run-length encoding (RLE), without allocating a full-size mask.

An RLE lists the lengths of alternating background and foreground runs, starting with background, over the pixels of
the image in column-major order. An offset is a pixel's index in that order.
"""

from typing import Any

import numpy as np
from hotcoco import mask as coco_mask

from d2agri.structures import Mask

# In a compressed RLE, each character is ASCII_OFFSET plus a continuation bit and 5 payload bits.
ASCII_OFFSET = 48
PAYLOAD_BIT_COUNT = 5
PAYLOAD_MASK = 0b011111
CONTINUATION_BIT = 0b100000
SIGN_BIT = 0b010000


def encode_rle(mask: Mask, height: int, width: int) -> dict[str, Any]:
    """Encode `mask`, which lies in an image of `height` x `width` pixels.

    Returns:
        `{"size": [height, width], "counts": str}`, in COCO's compressed form.
    """
    # Padding each column with background makes every run start and end at a transition within its column.
    padded_columns = np.zeros((mask.width, mask.height + 2), bool)
    padded_columns[:, 1:-1] = mask.pixels.T
    is_transition = padded_columns[:, 1:] != padded_columns[:, :-1]
    column_indices, row_indices = np.divmod(np.flatnonzero(is_transition), mask.height + 1)
    transition_offsets = (column_indices + mask.x) * height + row_indices + mask.y

    if mask.height == height:
        # A run that continues into the next column ends and starts at the same offset, so both transitions cancel.
        unique_offsets, occurrence_counts = np.unique(transition_offsets, return_counts=True)
        transition_offsets = unique_offsets[occurrence_counts == 1]

    pixel_count = height * width
    run_boundaries = np.concatenate([[0], transition_offsets[transition_offsets < pixel_count], [pixel_count]])
    run_lengths = np.diff(run_boundaries)
    counts = coco_mask.rle_to_string({"size": [height, width], "counts": run_lengths.tolist()})
    return {"size": [height, width], "counts": counts}


def decode_rle(rle: dict[str, Any]) -> Mask:
    """Decode a COCO RLE.

    Args:
        rle: `{"size": [height, width], "counts": ...}`, where `counts` is a list, or a compressed str or bytes.

    Raises:
        ValueError: a run length is negative, or their sum is not the number of pixels.
    """
    height, width = map(int, rle["size"])
    run_lengths = _parse_counts(rle["counts"])
    if (run_lengths < 0).any() or run_lengths.sum() != height * width:
        raise ValueError(f"a mask's run lengths must be non-negative and sum to its size, {height} x {width}")

    # The start and exclusive end offsets of the foreground runs.
    foreground_run_count = len(run_lengths) // 2
    starts, ends = run_lengths.cumsum()[: 2 * foreground_run_count].reshape(-1, 2).T
    is_non_empty = ends > starts
    starts = starts[is_non_empty]
    ends = ends[is_non_empty]
    if len(starts) == 0:
        return Mask(np.zeros((0, 0)))

    first_columns, first_rows = np.divmod(starts, height)
    last_columns, last_rows = np.divmod(ends - 1, height)
    left = first_columns[0]
    crop_width = last_columns[-1] + 1 - left
    if (first_columns != last_columns).any():
        # A run that spans several columns covers both the bottom and the top row.
        top = 0
        crop_height = height
    else:
        top = first_rows.min()
        crop_height = last_rows.max() + 1 - top

    crop_starts = (first_columns - left) * crop_height + first_rows - top
    crop_ends = crop_starts + ends - starts
    transition_offsets = np.column_stack([crop_starts, crop_ends]).ravel()
    crop_run_lengths = np.diff(np.concatenate([[0], transition_offsets, [crop_width * crop_height]]))
    is_foreground_run = np.arange(len(crop_run_lengths)) % 2 == 1
    pixels = is_foreground_run.repeat(crop_run_lengths).reshape(crop_width, crop_height).T
    return Mask(pixels, left, top)


def _parse_counts(counts: str | bytes | list[int]) -> np.ndarray:
    if isinstance(counts, bytes):
        counts = counts.decode()
    if isinstance(counts, str):
        return _decompress_counts(counts)
    return np.array(counts, np.int64)


def _decompress_counts(text: str) -> np.ndarray:
    """Decode the run lengths of a compressed RLE.

    Each value is a two's complement integer in groups of 5 bits, least significant first, one group per character.
    From the fourth value on, it is the difference from the run length two positions earlier.
    """
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - ASCII_OFFSET
    last_indices = np.flatnonzero((codes & CONTINUATION_BIT) == 0)
    first_indices = np.concatenate([[0], last_indices[:-1] + 1])
    character_counts = last_indices - first_indices + 1

    positions_in_value = np.arange(len(codes)) - first_indices.repeat(character_counts)
    shifted_payloads = (codes & PAYLOAD_MASK) << (PAYLOAD_BIT_COUNT * positions_in_value)
    values = np.add.reduceat(shifted_payloads, first_indices)
    is_negative = (codes[last_indices] & SIGN_BIT) != 0
    values[is_negative] -= 1 << (PAYLOAD_BIT_COUNT * character_counts[is_negative])

    values[1::2] = values[1::2].cumsum()
    values[2::2] = values[2::2].cumsum()
    return values
