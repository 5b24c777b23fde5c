"""The base class of d2agri's meta-architectures.

Shape legend:
    B: number of images in the batch
    H, W: height and width of the network input, including padding
    D: maximum number of detections per image
    M: number of detections whose masks are predicted
    K: number of prototypes
    Hm, Wm: height and width of a mask map

Boxes are (x1, y1, x2, y2), and sizes are (height, width).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import ImageList
from torch import Tensor, nn

from d2agri import ops
from d2agri.config.aliases import copy_with_resolved_aliases
from d2agri.config.validation import UNSUPPORTED_MODEL_KEYS, reject_unsupported_keys
from d2agri.interop import to_instances
from d2agri.modeling.box_selection import DetectionSelector, PaddedDetections
from d2agri.modeling.targets import Batch, Targets
from d2agri.structures import Detections
from d2agri.structures.network_output import ImageSize, NetworkOutput


class MaskMaps(NamedTuple):
    """The low-resolution masks of M detections, which `ops.assemble_masks` upsamples and binarizes.

    Boxes are in pixels of the network input.
    """

    maps: Tensor  # (M, Hm, Wm) one map per detection, or (K, Hm, Wm) prototypes if `coefficients` is set
    frames: Tensor  # (M, 4) the box that each map spans
    regions: Tensor  # (M, 4) the box that each mask is cropped to
    coefficients: Tensor | None = None  # (M, K) weights of the prototypes
    quality: Tensor | None = None  # (M,) the factor from detection scores to mask scores


class Detector(nn.Module):
    """Base class that implements Detectron2's model interface in terms of three tensor methods.

    A subclass implements `compute_losses`, `detect` and, if it segments instances, `predict_masks`. It can then be
    trained, evaluated, captured in a CUDA graph and exported to ONNX. See `examples/custom_model.py`.

    Attributes:
        mask_threshold: The value of the upsampled `MaskMaps` above which a pixel belongs to a mask: 0 for logits, and
            0.5 for probabilities.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    mask_threshold = 0.0

    def __init__(
        self,
        *,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        selector: DetectionSelector,
        size_divisibility: int = 32,
        refine_by_mask: bool = False,
        stretch: bool = False,
    ) -> None:
        """
        Args:
            pixel_mean: Per-channel mean that is subtracted from the images.
            pixel_std: Per-channel standard deviation by which the images are then divided.
            selector: Selects the final detections from the scored boxes.
            size_divisibility: H and W are padded to a multiple of this.
            refine_by_mask: Whether each box is averaged with the bounding box of its mask's largest component.
            stretch: Whether the model expects images that are resized to a square.
        """
        # Not `super()`: in ProduceRCNN, that is the constructor of GeneralizedRCNN, which takes other arguments.
        nn.Module.__init__(self)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(3, 1, 1), persistent=False)
        self.selector = selector
        self.size_divisibility = size_divisibility
        self.refine_by_mask = refine_by_mask
        self.stretch = stretch

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the arguments of `Detector.__init__`, to which a subclass adds its own."""
        reject_unsupported_keys(copy_with_resolved_aliases(cfg), UNSUPPORTED_MODEL_KEYS)
        return {
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "selector": DetectionSelector.from_config(cfg),
            "refine_by_mask": cfg.MODEL.ROI_BOX_HEAD.REFINE_BY_MASK,
            "stretch": cfg.INPUT.STRETCH,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def has_masks(self) -> bool:
        """Whether the model predicts masks, which is the case if it overrides `predict_masks`."""
        return type(self).predict_masks is not Detector.predict_masks

    def compute_losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """Compute the training losses.

        Args:
            images: (B, 3, H, W) normalized and padded.
            targets: The ground truth, on the model's device. It may contain no objects.

        Returns:
            Scalar losses by name. The trainer minimizes their sum.
        """
        raise NotImplementedError

    def detect(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        """Run the first stage of inference, which predicts boxes, scores and classes.

        For CUDA graphs, output shapes must not depend on tensor values, and nothing may synchronize a GPU with the
        host. For export, sizes must be read from `.shape`, and never pass through `len` or a list.

        Args:
            images: (B, 3, H, W) normalized and padded.
            image_sizes: (B, 2) height and width of each image without its padding.
            max_detections: D.

        Returns:
            D rows per image, with boxes in pixels of the network input.
        """
        raise NotImplementedError

    def predict_masks(
        self, detections: PaddedDetections, image_index: int, detection_indices: Tensor, input_size: ImageSize
    ) -> MaskMaps | None:
        """Run the second stage of inference, which predicts masks for selected detections of one image.

        The constraints of `detect` apply.

        Args:
            detections: The output of `detect`.
            image_index: Index of the image in the batch.
            detection_indices: (M,) indices in [0, D).
            input_size: (H, W).

        Returns:
            The M masks, or None if the model predicts no masks.
        """
        return None

    def get_padded_size(self, image_size: Sequence[int]) -> ImageSize:
        """Round a height and a width up to multiples of `size_divisibility`."""
        height, width = image_size
        divisor = self.size_divisibility
        return (height + divisor - 1) // divisor * divisor, (width + divisor - 1) // divisor * divisor

    def _normalize_into(self, destination: Tensor, images: Tensor) -> None:
        """Write the normalized `images` (..., 3, height, width) to the top left corner of `destination`."""
        height, width = images.shape[-2:]
        destination = destination[..., :height, :width]
        destination.copy_(images.to(self.device)).sub_(self.pixel_mean).div_(self.pixel_std)

    def preprocess_images(self, images: Sequence[Tensor] | Tensor) -> ImageList:
        """Normalize, pad and batch images.

        Args:
            images: B images (3, height, width) with values in [0, 255], in the channel order of `cfg.INPUT.FORMAT`.
                Images that are stacked in one tensor are processed in a single pass.

        Returns:
            (B, 3, H, W) on the model's device, in channels-last memory format.
        """
        image_sizes = [(image.shape[1], image.shape[2]) for image in images]
        heights, widths = zip(*image_sizes, strict=True)
        padded_height, padded_width = self.get_padded_size((max(heights), max(widths)))
        batch = self.pixel_mean.new_zeros(len(images), padded_height, padded_width, 3).permute(0, 3, 1, 2)
        if isinstance(images, Tensor):
            self._normalize_into(batch, images)
        else:
            for destination, image in zip(batch, images, strict=True):
                self._normalize_into(destination, image)
        return ImageList(batch, image_sizes)

    def forward(self, batched_inputs: list[dict[str, Any]] | Batch) -> Any:
        """Compute losses or detections, in Detectron2's formats.

        Args:
            batched_inputs: A `Batch` from d2agri's data loader, or one dict per image with the keys
                "image": (3, height, width);
                "instances": the ground-truth `Instances`, in training;
                "height" and "width": optionally, the output resolution in inference.

        Returns:
            In training mode or for a `Batch`, the losses by name. Otherwise one dict per image, whose "instances" have
            the fields `pred_boxes`, `scores`, `pred_classes` and, if the model has masks, `pred_masks`.
        """
        if isinstance(batched_inputs, Batch):
            stacked_images = batched_inputs.images.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
            return self.compute_losses(self.preprocess_images(stacked_images), batched_inputs.targets.to(self.device))

        images = [inputs["image"] for inputs in batched_inputs]
        if self.training:
            targets = Targets.from_detectron2(batched_inputs, self.has_masks).to(self.device)
            return self.compute_losses(self.preprocess_images(images), targets)

        output_sizes = [get_output_size(inputs) for inputs in batched_inputs]
        if self.stretch:
            # Detectron2's data loaders preserve the aspect ratio.
            images = [_stretch_to_square(image) for image in images]
        return [
            {"instances": to_instances(detections, self.has_masks).to(self.device)}
            for detections in self.predict(images, output_sizes)
        ]

    @torch.no_grad()
    def predict(self, images: Sequence[Tensor], output_sizes: Sequence[ImageSize]) -> list[Detections]:
        """Run both inference stages, without any post-processing.

        Args:
            images: B resized images; see `preprocess_images`.
            output_sizes: The size of each image before it was resized.

        Returns:
            For each image, its detections at its output size, without class names.
        """
        image_list = self.preprocess_images(images)
        input_size = image_list.tensor.shape[2:]
        image_sizes = torch.tensor(image_list.image_sizes, device=self.device)
        detections = self.detect(image_list.tensor, image_sizes, self.selector.max_detections)

        def predict_top_masks(image_index: int, count: int) -> MaskMaps | None:
            return self.predict_masks(detections, image_index, torch.arange(count, device=self.device), input_size)

        results = []
        for index, (image_size, output_size) in enumerate(zip(image_list.image_sizes, output_sizes, strict=True)):
            output = self.to_network_output(detections, index, 0, partial(predict_top_masks, index))
            results.append(output.to_detections(image_size, output_size, self.refine_by_mask))
        return results

    def to_network_output(
        self,
        detections: PaddedDetections,
        image_index: int,
        min_score: float,
        predict_top_masks: Callable[[int], MaskMaps | None],
    ) -> NetworkOutput:
        """Copy the detections of one image to the host, and predict their masks.

        Args:
            detections: The output of `detect`.
            image_index: Index of the image in the batch.
            min_score: Detections with lower scores are discarded.
            predict_top_masks: Takes a count, and runs `predict_masks` for at least that many of the first detections.

        Returns:
            The detections in pixels of the network input. Mask maps stay on the device until they are assembled.
        """
        # The fields are packed into one tensor, so that they take one transfer.
        fields = [detections.boxes[image_index], detections.scores[image_index], detections.classes[image_index]]
        rows = torch.column_stack(fields).cpu().numpy()
        num_valid = int(detections.counts[image_index])
        count = int(np.count_nonzero(rows[:num_valid, 4] >= min_score))
        output = NetworkOutput(boxes=rows[:count, :4], scores=rows[:count, 4], classes=rows[:count, 5])

        mask_maps = predict_top_masks(count) if count and self.has_masks else None
        if mask_maps is None:
            return output
        frames, regions = torch.stack([mask_maps.frames, mask_maps.regions]).cpu().numpy()[:, :count]
        mask_scores = None
        if mask_maps.quality is not None:
            mask_scores = output.scores * mask_maps.quality.cpu().numpy()[:count]
        assemble = partial(self._assemble_masks, mask_maps, count)
        return replace(output, mask_scores=mask_scores, frames=frames, regions=regions, assemble=assemble)

    def _assemble_masks(self, mask_maps: MaskMaps, count: int, frames: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """Upsample and binarize the first `count` masks on the device.

        Args:
            mask_maps: The output of `predict_masks`.
            count: Number of masks.
            frames: (count, 4) the box that each map spans, in pixels of the output image.
            windows: (count, 4) the integer box to compute for each mask, in pixels of the output image.

        Returns:
            The concatenated pixels of the windows, each in row-major order.
        """
        if mask_maps.coefficients is None:
            maps = mask_maps.maps[:count]
            coefficients = None
        else:
            maps = mask_maps.maps
            coefficients = mask_maps.coefficients[:count]
        device_frames = torch.from_numpy(frames).to(self.device)
        device_windows = torch.from_numpy(windows).to(self.device)
        pixels, _ = ops.assemble_masks(maps, device_frames, device_windows, self.mask_threshold, coefficients)
        return pixels.cpu().numpy()


def get_output_size(inputs: dict[str, Any]) -> ImageSize:
    """Return the output size that a Detectron2 input dict requests, which defaults to the size of its image."""
    height, width = inputs["image"].shape[1:]
    return inputs.get("height", height), inputs.get("width", width)


def _stretch_to_square(image: Tensor) -> Tensor:
    """Resize an image (3, height, width) to a square of its longer edge."""
    return F.interpolate(image[None].float(), size=max(image.shape[1:]), mode="bilinear")[0]
