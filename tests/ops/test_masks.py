import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import paste_masks_in_image

from d2agri import ops
from d2agri.ops import reference


def make_random_boxes(box_count, device):
    top_left = torch.rand(box_count, 2) * 60 - 10
    bottom_right = top_left + torch.rand(box_count, 2) * 45 + 0.5
    return torch.cat([top_left, bottom_right], 1).to(device)


def assert_thresholded(pixels, values, threshold, tolerance):
    """Require `pixels` to equal `values > threshold`, except where a value is within `tolerance` of the threshold."""
    is_ambiguous = (values - threshold).abs() < tolerance
    assert ((pixels == (values > threshold)) | is_ambiguous).all()


@pytest.mark.parametrize("has_prototypes", [False, True])
@pytest.mark.parametrize("mask_count", [0, 1, 9])
def test_assemble_masks_matches_reference(device, has_prototypes, mask_count):
    torch.manual_seed(mask_count)
    frames = make_random_boxes(mask_count, device)
    windows = (frames + torch.tensor([-3, -3, 4, 4], device=device)).int()
    windows[3::4, 2] -= 100  # negative widths
    maps = torch.randn(5 if has_prototypes else mask_count, 17, 7, device=device).mT
    coefficients = torch.randn(mask_count, 5, device=device) if has_prototypes else None

    pixels, ends = ops.assemble_masks(maps, frames, windows, 0.1, coefficients)

    expected_values = reference.compute_mask_values(maps, frames, windows, coefficients)
    assert_thresholded(pixels, expected_values, threshold=0.1, tolerance=1e-4)
    window_areas = (windows[:, 2:] - windows[:, :2]).clamp(min=0).prod(1)
    assert ends.tolist() == window_areas.cumsum(0).tolist()


@pytest.mark.parametrize("map_height", [40, 200, 900])
def test_assemble_masks_matches_reference_when_downsampling(device, map_height):
    frames = torch.tensor([[-3.0, 2, 70, 90], [70, 60, 0, 0]], device=device)
    windows = torch.tensor([[0, 0, 75, 80], [5, 5, 9, 50]], device=device)
    maps = torch.randn(2, map_height, map_height // 2, device=device)
    pixels, _ = ops.assemble_masks(maps, frames, windows, 0.1)
    expected_values = reference.compute_mask_values(maps, frames, windows)
    assert_thresholded(pixels, expected_values, threshold=0.1, tolerance=1e-3)


def test_assemble_masks_matches_paste_masks_in_image_and_interpolate(device):
    torch.manual_seed(0)
    windows = torch.tensor([[0, 0, 64, 48]] * 3, device=device)  # the whole image
    maps = torch.rand(3, 12, 16).to(device)
    boxes = make_random_boxes(3, device)
    coefficients = torch.randn(3, 3).to(device)

    square_maps = maps[:, :, :12]
    pixels, _ = ops.assemble_masks(square_maps, boxes, windows, 0.5)
    assert torch.equal(pixels.view(3, 48, 64), paste_masks_in_image(square_maps, boxes, (48, 64), 0.5))

    pixels, _ = ops.assemble_masks(maps, windows.float(), windows, 0, coefficients)
    logits = torch.einsum("nk,khw->nhw", coefficients, maps)
    expected = F.interpolate(logits[None], (48, 64), mode="bilinear")[0] > 0
    assert torch.equal(pixels.view(3, 48, 64), expected)


def test_assemble_masks_skips_windows_beyond_capacity(device):
    windows = torch.tensor([[0, 0, 2, 2], [0, 0, 3, 3]], device=device)
    pixels, ends = ops.assemble_masks(torch.ones(2, 4, 4, device=device), windows.float(), windows, 0.5, capacity=8)
    assert pixels.tolist() == [True] * 4 + [False] * 4
    assert ends.tolist() == [4, 13]


def test_assemble_masks_rejects_invalid_arguments():
    maps = torch.zeros(2, 4, 4)
    windows = torch.zeros(2, 4, dtype=torch.int32)
    frames = windows.float()
    with pytest.raises(ValueError, match="windows must have shape"):
        ops.assemble_masks(maps[:1], frames, windows, 0.5)
    with pytest.raises(ValueError, match="coefficients must have shape"):
        ops.assemble_masks(maps, frames, windows, 0.5, torch.zeros(2, 3))
    with pytest.raises(TypeError, match="windows must have an integer dtype"):
        ops.assemble_masks(maps, frames, windows.float(), 0.5)
