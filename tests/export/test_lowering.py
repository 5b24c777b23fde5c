import onnxruntime
import pytest
import torch

from d2agri.export.lowering import OPSET_VERSION, get_onnx_translations, inline_helper_functions
from d2agri.modeling.box_selection import NMSConfig

NMS_CONFIGS = (
    *(NMSConfig(method, overlap, 0.3) for method in ("greedy", "fast") for overlap in ("iou", "diou", "ciou")),
    NMSConfig("soft", threshold=0.3, decay="linear"),
    NMSConfig("fusion", fuse_threshold=0.4),
)


class AllNMSMethods(torch.nn.Module):
    def forward(self, boxes, scores, groups):
        return [output for nms_config in NMS_CONFIGS for output in nms_config(boxes, scores, groups, 0.05, 250)]


def test_lowered_nms_matches_compiled_operators():
    torch.manual_seed(0)
    top_left = torch.rand(1, 600, 2) * 120
    # Some boxes have negative sizes.
    boxes = torch.cat([top_left, top_left + torch.rand(1, 600, 2) * 50 - 3], dim=2)
    random_scores = torch.rand(1, 600)
    groups = torch.randint(2, (1, 600))
    module = AllNMSMethods().eval()
    program = torch.onnx.export(
        module,
        (boxes, random_scores, groups),
        opset_version=OPSET_VERSION,
        custom_translation_table=get_onnx_translations(),
    )
    session = onnxruntime.InferenceSession(inline_helper_functions(program.model_proto).SerializeToString())

    for scores in (random_scores, torch.zeros(1, 600)):
        actual_outputs = session.run(None, {"boxes": boxes.numpy(), "scores": scores.numpy(), "groups": groups.numpy()})
        expected_outputs = module(boxes, scores, groups)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert actual == pytest.approx(expected.numpy(), abs=1e-3)
