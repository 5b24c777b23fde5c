"""Device mismatches and host synchronizations, detected with the meta device in place of a GPU."""

import pytest
import torch
import torch.fx.experimental._config
from detectron2.utils.events import EventStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.modeling.helpers import CONFIG_NAMES, FEW_DETECTIONS_OVERRIDES, build_test_model, make_dataset_dict

aten = torch.ops.aten
MAX_SYNCHRONIZATIONS_PER_STEP = 24


class MockGpuMode(TorchDispatchMode):
    """Rejects operators that mix devices. Records those that would synchronize, and returns a placeholder for them."""

    def __init__(self):
        super().__init__()
        self.synchronizations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return operator(*args, **kwargs)

        has_host_input = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        assert not has_host_input or operator is aten.copy_.default, f"{operator} mixes devices"
        if operator in (aten._local_scalar_dense.default, aten.equal.default):
            self.synchronizations.append(operator)
            return 1
        if operator is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.synchronizations.append(operator)
            return torch.zeros_like(args[0], device="cpu")
        if operator is aten.nonzero.default:
            self.synchronizations.append(operator)
        return operator(*args, **kwargs)


def test_mock_gpu_mode_detects_mixed_devices_and_synchronizations():
    with MockGpuMode() as mode:
        torch.ones(2, device="meta").sum().item()
        with pytest.raises(AssertionError, match="mixes devices"):
            torch.cat([torch.ones(2, device="meta"), torch.ones(2)])
    assert len(mode.synchronizations) == 1


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_detector_synchronizes_rarely_in_training_and_never_in_inference(config_name):
    _, model = build_test_model(config_name, *FEW_DETECTIONS_OVERRIDES)
    model.to("meta")

    assume_all_nonzero = torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True)
    with MockGpuMode() as training_mode, EventStorage(), assume_all_nonzero:
        model([make_dataset_dict([[8, 8, 50, 40]])] * 8)
    assert len(training_mode.synchronizations) <= MAX_SYNCHRONIZATIONS_PER_STEP

    images = torch.empty(2, 3, 96, 128, device="meta")
    image_sizes = torch.empty(2, 2, device="meta")
    with MockGpuMode() as inference_mode, torch.no_grad():
        detections = model.eval().detect(images, image_sizes, 7)
        model.predict_masks(detections, 1, torch.arange(4, device="meta"), (96, 128))
    assert detections.boxes.shape == (2, 7, 4)
    assert detections.counts.shape == (2,)
    assert not inference_mode.synchronizations
