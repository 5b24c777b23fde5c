import pytest
import torch
import torchvision

from d2agri import ops
from d2agri.ops import reference

OVERLAP_METRICS = ("iou", "diou", "ciou")


@pytest.mark.known_answer
@pytest.mark.slow_under_sanitizer
@pytest.mark.parametrize(
    ("case_name", "threshold", "overlaps", "expected_greedy", "expected_fast"),
    [
        ("chain", 0.5, OVERLAP_METRICS, [0, 2], [0]),
        ("nested", 0.53, ["iou"], [0], [0]),
        ("nested", 0.53, ["diou", "ciou"], [0, 1], [0, 1]),
        ("nested", 0.523, ["iou", "diou"], [0], [0]),
        ("nested", 0.523, ["ciou"], [0, 1], [0, 1]),
        ("edge_cases", 0.5, OVERLAP_METRICS, [0, 1], [0, 1]),
    ],
)
def test_nms_matches_known_answers(known_answer_inputs, case_name, threshold, overlaps, expected_greedy, expected_fast):
    boxes, scores = known_answer_inputs[case_name]
    for nms in (ops.nms, reference.nms):
        for overlap in overlaps:
            assert nms(boxes, scores, threshold, "greedy", overlap).tolist() == expected_greedy
            assert nms(boxes, scores, threshold, "fast", overlap).tolist() == expected_fast


def test_box_overlap_matches_known_answers(known_answer_inputs):
    expected = {
        "chain": [0.538462, 0.505004, 0.505004],
        "nested": [0.55, 0.524688, 0.522517],
        "edge_cases": [0.5, 0.46875, 0.465502],
    }
    for case_name, (boxes, _) in known_answer_inputs.items():
        actual = [reference.box_overlap(boxes[0], boxes[1], overlap).item() for overlap in OVERLAP_METRICS]
        assert actual == pytest.approx(expected[case_name], abs=1e-5)


@pytest.mark.parametrize("method", ["greedy", "fast"])
@pytest.mark.parametrize("overlap", OVERLAP_METRICS)
def test_nms_matches_reference(make_clustered_boxes, method, overlap):
    cases = [(0, 0.5), (1, 0.5), (33, 0.0), (70, 1.0), (200, 0.5), (400, 0.3)]
    for seed, (box_count, threshold) in enumerate(cases):
        dtype = torch.float64 if seed % 2 else torch.float32
        boxes, scores, random_groups = make_clustered_boxes(seed, box_count, dtype)
        for groups in (None, random_groups):
            arguments = (boxes, scores, threshold, method, overlap, groups)
            assert torch.equal(ops.nms(*arguments), reference.nms(*arguments))


def test_nms_matches_torchvision_on_thousands_of_boxes(make_clustered_boxes):
    boxes, scores, groups = make_clustered_boxes(0, 2300, edge_cases=False)
    assert torch.equal(ops.nms(boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))

    # `batched_nms` separates groups by the maximum coordinate, which is insufficient if some coordinates are negative.
    keep_per_group = []
    for group in groups.unique():
        indices = (groups == group).nonzero()[:, 0]
        keep_per_group.append(indices[torchvision.ops.nms(boxes[indices], scores[indices], 0.4)])
    keep = torch.cat(keep_per_group)
    expected = keep[scores[keep].argsort(descending=True)]
    assert torch.equal(ops.nms(boxes, scores, 0.4, groups=groups), expected)


def test_greedy_nms_keeps_every_second_box_of_a_chain(device):
    x1 = torch.arange(100.0, device=device) * 3
    y1 = torch.zeros_like(x1)
    boxes = torch.stack([x1, y1, x1 + 10, y1 + 10], 1)
    assert ops.nms(boxes, -x1, 0.5).tolist() == list(range(0, 100, 2))


@pytest.mark.parametrize("method", ["greedy", "fast"])
@pytest.mark.parametrize("max_out", [0, 7, 150])
def test_nms_padded_matches_reference_per_image(make_clustered_batch, method, max_out):
    boxes, scores, groups = make_clustered_batch(batch_size=3, box_count=90)
    scores[1] = -torch.inf
    keep, keep_counts = ops.nms_padded(boxes, scores, 0.4, method, "diou", groups, max_out=max_out)
    for index in range(3):
        expected = reference.nms(boxes[index], scores[index], 0.4, method, "diou", groups[index]).tolist()[:max_out]
        assert keep[index].tolist() == expected + [-1] * (max_out - len(expected))
        assert keep_counts[index] == len(expected)


def test_nms_accepts_strided_and_half_precision_inputs(make_clustered_boxes):
    boxes, scores, groups = make_clustered_boxes(1, 120)
    strided_boxes = boxes.half().T.contiguous().T[::2]
    strided_scores = scores.bfloat16()[::2]
    actual = ops.nms(strided_boxes, strided_scores, 0.5, groups=groups.int()[::2])
    expected = reference.nms(strided_boxes.float(), strided_scores.float(), 0.5, groups=groups[::2])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"boxes": torch.zeros(3, 5)}, ValueError, r"boxes must have shape \(3, 4\)"),
        ({"boxes": torch.zeros(3, 4, dtype=torch.int64)}, TypeError, "floating-point"),
        ({"boxes": [[0, 0, 1, 1]]}, TypeError, "tensors"),
        ({"scores": torch.zeros(3, 1)}, ValueError, "scores must have shape"),
        ({"groups": torch.zeros(3)}, TypeError, "groups must have an integer dtype"),
        ({"groups": torch.zeros(2, dtype=torch.int64)}, ValueError, "groups must have shape"),
        ({"groups": torch.zeros(3, dtype=torch.int64, device="meta")}, ValueError, "cpu and meta"),
        ({"threshold": float("nan")}, ValueError, r"threshold must be in \[0, 1\]"),
        ({"method": "soft"}, ValueError, "greedy, fast"),
        ({"overlap": "giou"}, ValueError, "iou, diou, ciou"),
    ],
)
def test_nms_rejects_invalid_arguments(overrides, error_type, message):
    arguments = {"boxes": torch.zeros(3, 4), "scores": torch.zeros(3), "threshold": 0.5}
    with pytest.raises(error_type, match=message):
        ops.nms(**arguments | overrides)
