"""The CUDA kernels' global memory traffic, measured on the emulator. `pytest -s` prints it, to compare designs."""

import pytest
import torch

from d2agri import ops

pytestmark = pytest.mark.emulated

SECTOR_BYTES = 32


@pytest.fixture
def measure_traffic(emulator):
    """A function that calls `function`, and returns the bytes of global memory that its kernels requested."""

    def measure_bytes(label, function):
        emulator.start_counting_sectors()
        function()
        byte_count = SECTOR_BYTES * emulator.stop_counting_sectors()
        print(f"{label}: {byte_count:,} bytes")
        return byte_count

    return measure_bytes


def test_assemble_masks_traffic_is_near_minimum(measure_traffic):
    maps = torch.randn(8, 16, 16)
    coefficients = torch.randn(1, 8)
    windows = torch.tensor([[0, 0, 128, 128]])
    actual_bytes = measure_traffic("masks", lambda: ops.assemble_masks(maps, windows.float(), windows, 0, coefficients))
    min_bytes = 128 * 128 + maps.nbytes
    assert min_bytes <= actual_bytes < 8 * min_bytes


def test_deform_conv2d_gather_is_coalesced(measure_traffic):
    input = torch.randn(1, 128, 8, 8).half()
    offset = torch.randn(1, 18, 8, 8)
    weight = torch.randn(8, 128, 3, 3).half()
    actual_bytes = measure_traffic("gather", lambda: ops.deform_conv2d(input, offset, weight, padding=1))
    expected_bytes = (4 + 1) * 9 * input.nbytes  # each of 9 taps loads four corners and stores a column
    assert actual_bytes == pytest.approx(expected_bytes, rel=0.1)


def test_fast_nms_exits_at_first_suppressor(measure_traffic):
    disjoint_boxes = torch.arange(512.0)[:, None] * 9 + torch.tensor([0, 0, 5, 5])
    identical_boxes = disjoint_boxes[:1].repeat(512, 1)
    scores = torch.rand(512)
    disjoint_bytes = measure_traffic("disjoint boxes", lambda: ops.nms(disjoint_boxes, scores, 0.5, "fast"))
    identical_bytes = measure_traffic("identical boxes", lambda: ops.nms(identical_boxes, scores, 0.5, "fast"))
    assert identical_bytes < disjoint_bytes
