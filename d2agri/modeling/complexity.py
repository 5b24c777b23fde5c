"""Parameter and FLOP counts, as papers report them."""

import math
import warnings
from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from fvcore.nn.jit_handles import get_shape
from torch import Tensor, nn

from d2agri.modeling.meta_arch.detector import Detector

# The FLOP count includes this many masks, regardless of the number of detections.
NUM_COUNTED_MASKS = 20


class _InferenceWrapper(nn.Module):
    """Runs both inference stages in `forward`, and returns only tensors, as fvcore's tracer requires."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        input_size = (images.shape[2], images.shape[3])
        max_detections = max(self.model.selector.max_detections, NUM_COUNTED_MASKS)
        detections = self.model.detect(images, torch.tensor([input_size]), max_detections)
        outputs = [detections.boxes, detections.scores]
        mask_maps = self.model.predict_masks(detections, 0, torch.arange(NUM_COUNTED_MASKS), input_size)
        if mask_maps is not None:
            outputs += [field for field in mask_maps if isinstance(field, Tensor)]
        return outputs


def _count_deform_conv_flops(inputs: list[Any], outputs: list[Any]) -> int:
    """Count a deformable convolution like a regular one: the size of one filter for each output element."""
    output_shape = get_shape(outputs[0])
    weight_shape = get_shape(inputs[2])
    return math.prod(output_shape) * math.prod(weight_shape[1:])


def count_parameters(model: nn.Module) -> int:
    """Return the number of scalar parameters of `model`, including frozen ones."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_flops(model: Detector, image: Tensor) -> int:
    """Count the floating-point operations of inference on one image, with fvcore.

    Args:
        model: A model on the CPU. It is set to evaluation mode.
        image: (3, height, width) resized but not normalized.

    Returns:
        The number of FLOPs, where a multiply-add counts as one.
    """
    images = model.preprocess_images([image]).tensor
    analysis = FlopCountAnalysis(_InferenceWrapper(model.eval()), images)
    analysis.set_op_handle("d2agri::deform_conv2d", _count_deform_conv_flops)
    analysis.unsupported_ops_warnings(False)
    analysis.uncalled_modules_warnings(False)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return int(analysis.total())
