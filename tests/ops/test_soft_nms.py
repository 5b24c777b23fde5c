import pytest
import torch
from torch.testing import assert_close

from d2agri import ops
from d2agri.ops import reference


# The expected scores are keyed by box index, in the order of selection.
@pytest.mark.known_answer
@pytest.mark.slow_under_sanitizer
@pytest.mark.parametrize(
    ("case_name", "linear_scores", "gaussian_scores", "fused_boxes"),
    [
        (
            "chain",
            {0: 0.9, 2: 0.7, 1: 0.1704},
            {0: 0.9, 2: 0.6177, 1: 0.2508},
            [(1.4118, 0, 11.4118, 10), (4.7390, 0, 14.7390, 10), (3, 0, 13, 10)],
        ),
        ("nested", {0: 0.9, 1: 0.27}, {0: 0.9, 1: 0.3276}, [(0, 0, 20, 16.4), (0, 0, 20, 11)]),
        (
            "edge_cases",
            {0: 0.9, 1: 0.8},
            {0: 0.9, 1: 0.4852, 2: 0.0739},
            [(0, 0, 10, 10), (0, 0, 10, 5), (0, 0, 10, 10)],
        ),
    ],
)
def test_soft_nms_matches_known_answers(known_answer_inputs, case_name, linear_scores, gaussian_scores, fused_boxes):
    boxes, scores = known_answer_inputs[case_name]
    for soft_nms in (ops.soft_nms, reference.soft_nms):
        for decay, expected_scores in (("linear", linear_scores), ("gaussian", gaussian_scores)):
            keep, actual_scores, actual_boxes = soft_nms(boxes, scores, decay)
            assert keep.tolist() == list(expected_scores)
            assert actual_scores.tolist() == pytest.approx(list(expected_scores.values()), abs=1e-4)
            assert torch.equal(actual_boxes, boxes[keep])

        keep, _, actual_boxes = soft_nms(boxes, scores, fuse_threshold=0.5)
        assert keep.tolist() == list(gaussian_scores)
        assert_close(actual_boxes, boxes.new_tensor(fused_boxes), atol=1e-4, rtol=0)


@pytest.mark.parametrize("decay", ["gaussian", "linear"])
@pytest.mark.parametrize(
    ("box_count", "dtype", "options"),
    [
        (0, torch.float32, {}),
        (1, torch.float32, {}),
        (60, torch.float32, {"fuse_threshold": 0.4, "score_floor": 0.0}),
        (200, torch.float64, {"fuse_threshold": 0.0, "sigma": 0.2, "threshold": 0.3, "score_floor": 0.1}),
        (3500, torch.float64, {"fuse_threshold": 0.5, "max_out": 60}),  # more than the CUDA kernel holds in registers
    ],
)
def test_soft_nms_matches_reference(make_clustered_boxes, decay, box_count, dtype, options):
    boxes, scores, random_groups = make_clustered_boxes(seed=box_count, box_count=box_count, dtype=dtype)
    for groups in (None, random_groups):
        actual = ops.soft_nms(boxes, scores, decay, groups=groups, **options)
        expected = reference.soft_nms(boxes, scores, decay, groups=groups, **options)
        assert_close(actual, expected)


def test_soft_nms_padded_matches_reference_and_pads_outputs(make_clustered_batch):
    boxes, scores, _ = make_clustered_batch(batch_size=2, box_count=40)
    scores[0] = -torch.inf

    keep, out_scores, out_boxes, keep_counts = ops.soft_nms_padded(boxes, scores, fuse_threshold=0.5, max_out=50)

    expected = reference.soft_nms(boxes[1], scores[1], fuse_threshold=0.5)
    expected_count = len(expected[0])
    assert keep_counts.tolist() == [0, expected_count]
    actual = tuple(tensor[1, :expected_count] for tensor in (keep, out_scores, out_boxes))
    assert_close(actual, expected)
    is_padding = torch.arange(50, device=keep_counts.device) >= keep_counts[:, None]
    assert (keep[is_padding] == -1).all()
    assert not out_scores[is_padding].any()
    assert not out_boxes[is_padding].any()


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("decay", "hard"), ("sigma", 0.0), ("score_floor", -1.0), ("fuse_threshold", 2.0), ("max_out", -1)],
)
def test_soft_nms_rejects_invalid_arguments(parameter, value):
    with pytest.raises(ValueError, match=parameter):
        ops.soft_nms(torch.zeros(3, 4), torch.zeros(3), **{parameter: value})
