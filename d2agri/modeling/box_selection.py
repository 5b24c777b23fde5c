"""Top-k selection and non-maximum suppression (NMS) on padded tensors.

Output shapes do not depend on tensor values. These steps therefore need no host synchronization, and can be captured
in a CUDA graph or exported to ONNX.

Shape legend:
    B: number of images in the batch
    N: number of candidate boxes per image
    C: number of foreground classes
    D: maximum number of detections per image

Boxes are (x1, y1, x2, y2) in pixels of the network input.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from d2agri import ops
from d2agri.config.aliases import copy_with_resolved_aliases
from d2agri.config.validation import validate_choice

# Used if TEST.DETECTIONS_PER_IMAGE is 0 and has not been derived from a dataset.
DEFAULT_MAX_DETECTIONS = 100
# A dense detector predicts each object from many anchors, all of which must enter NMS.
CANDIDATES_PER_DETECTION = 16


def batched_gather(values: Tensor, indices: Tensor) -> Tensor:
    """Select `values[b, indices[b]]` for each image `b`.

    Args:
        values: (B, N, ...)
        indices: (B, k) indices into the second dimension of `values`.

    Returns:
        (B, k, ...) the selected values.
    """
    batch_indices = torch.arange(values.shape[0], device=values.device)
    return values[batch_indices[:, None], indices]


def select_topk(scores: Tensor, max_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Select the k = min(`max_count`, N) highest scores of each image. Both sizes may be symbolic during export.

    Args:
        scores: (B, N)
        max_count: Maximum number of scores to select.

    Returns:
        topk_scores: (B, k) in descending order.
        topk_indices: (B, k) indices into `scores`.
        max_discarded_score: (B,) the highest score that was not selected, or -inf if all were.
    """
    num_scores = scores.shape[1]
    k = torch.sym_min(max_count, torch.sym_int(num_scores))
    # The padding guarantees that a (k + 1)-th score exists.
    padded_scores = F.pad(scores, (0, 1), value=-torch.inf)
    topk_scores, topk_indices = padded_scores.topk(k + 1)
    return topk_scores[:, :-1], topk_indices[:, :-1].clamp(max=num_scores - 1), topk_scores[:, -1]


def to_data_dependent_size(count: Tensor) -> Any:
    """Convert a scalar tensor to a size that the exporter accepts. This synchronizes with the host.

    Returns:
        max(`count`, 2), because the exporter cannot trace a symbolic size that may be 0 or 1.
    """
    size = count.clamp(min=2).item()
    torch._check(size >= 2)
    return size


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip boxes to their images.

    Args:
        boxes: (B, N, 4)
        image_sizes: (B, 2) height and width of each image.

    Returns:
        (B, N, 4) the clipped boxes.
    """
    max_coordinates = image_sizes.flip(1).repeat(1, 2)
    return boxes.clamp(min=0).minimum(max_coordinates[:, None])


class NMSOutput(NamedTuple):
    """The boxes that NMS keeps, in descending order of score. Rows from `counts` onward are padding."""

    indices: Tensor  # (B, D) indices into the input boxes, padded with 0
    scores: Tensor  # (B, D) padded with 0
    boxes: Tensor  # (B, D, 4)
    counts: Tensor  # (B,)


@dataclass(frozen=True)
class NMSConfig:
    """An NMS algorithm and its parameters. Calling an instance runs it.

    The fields correspond to the keys of `cfg.MODEL.NMS`, which `add_config` documents.
    """

    method: str = "greedy"
    overlap: str = "iou"
    threshold: float = 0.5
    decay: str = "gaussian"
    sigma: float = 0.5
    fuse_threshold: float = 0.7

    @classmethod
    def from_config(cls, nms_cfg: CfgNode) -> NMSConfig:
        """Read `cfg.MODEL.NMS` or `cfg.MODEL.RPN.NMS`."""
        return cls(
            method=validate_choice("NMS.METHOD", nms_cfg.METHOD, "greedy", "fast", "soft", "fusion"),
            overlap=validate_choice("NMS.OVERLAP", nms_cfg.OVERLAP, "iou", "diou", "ciou"),
            threshold=nms_cfg.THRESHOLD,
            decay=validate_choice("NMS.DECAY", nms_cfg.DECAY, "gaussian", "linear"),
            sigma=nms_cfg.SIGMA,
            fuse_threshold=nms_cfg.FUSE_THRESHOLD,
        )

    @property
    def is_soft(self) -> bool:
        """Whether the method decays the scores of overlapping boxes instead of discarding them."""
        return self.method in ("soft", "fusion")

    def __call__(
        self, boxes: Tensor, scores: Tensor, groups: Tensor | None, score_floor: float, max_detections: int
    ) -> NMSOutput:
        """Run NMS on each image of a batch.

        Args:
            boxes: (B, N, 4)
            scores: (B, N)
            groups: (B, N) integer labels, such as classes. Only boxes with equal labels suppress each other. If None,
                all boxes form one group.
            score_floor: Boxes with lower scores are discarded.
            max_detections: D.

        Returns:
            The kept boxes. With the methods "greedy" and "fast", their scores and coordinates are differentiable.
        """
        if self.is_soft:
            fuse_threshold = self.fuse_threshold if self.method == "fusion" else None
            keep, decayed_scores, output_boxes, counts = ops.soft_nms_padded(
                boxes,
                scores,
                self.decay,
                self.sigma,
                self.threshold,
                fuse_threshold,
                score_floor,
                max_out=max_detections,
                groups=groups,
            )
            return NMSOutput(keep.clamp(min=0), decayed_scores, output_boxes, counts)

        # The operator discards boxes with non-finite scores, and pads `keep` with -1.
        masked_scores = scores.detach().masked_fill(scores <= score_floor, -torch.inf)
        keep, counts = ops.nms_padded(
            boxes.detach(), masked_scores, self.threshold, self.method, self.overlap, groups, max_out=max_detections
        )
        indices = keep.clamp(min=0)
        output_scores = batched_gather(scores, indices) * (keep >= 0)
        return NMSOutput(indices, output_scores, batched_gather(boxes, indices), counts)


class PaddedDetections(NamedTuple):
    """The output of `Detector.detect`, in descending order of score. Rows from `counts` onward are padding."""

    boxes: Tensor  # (B, D, 4)
    scores: Tensor  # (B, D)
    classes: Tensor  # (B, D)
    counts: Tensor  # (B,)
    # (B,) upper bound on the scores of detections that the limit D truncated; NaN after a floating-point overflow
    cutoff: Tensor
    features: tuple[Tensor, ...] = ()  # model-specific inputs of `Detector.predict_masks`


@dataclass(frozen=True)
class DetectionSelector:
    """Selects the final detections from scored boxes, by top-k selection and per-class NMS.

    Attributes:
        nms_config: The NMS algorithm.
        score_floor: Detections with lower scores are discarded.
        max_detections: The configured D. Callers pass D explicitly, so that they can retry with a higher limit.
    """

    nms_config: NMSConfig
    score_floor: float
    max_detections: int

    @classmethod
    def from_config(cls, cfg: CfgNode) -> DetectionSelector:
        cfg = copy_with_resolved_aliases(cfg)
        return cls(
            nms_config=NMSConfig.from_config(cfg.MODEL.NMS),
            score_floor=cfg.MODEL.SCORE_FLOOR,
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE or DEFAULT_MAX_DETECTIONS,
        )

    def __call__(
        self, boxes: Tensor, scores: Tensor, image_sizes: Tensor, max_detections: int
    ) -> tuple[PaddedDetections, Tensor]:
        """Select the detections of each image.

        Args:
            boxes: (B, N, 4) class-agnostic boxes, or (B, N, C, 4) class-specific boxes.
            scores: (B, N, C) class probabilities.
            image_sizes: (B, 2) height and width of each image, to which its boxes are clipped.
            max_detections: D.

        Returns:
            detections: The selected detections, without `features`.
            box_indices: (B, D) the index in [0, N) of each detection.
        """
        num_classes = scores.shape[2]
        is_class_specific = boxes.shape[2:-1].numel() > 1

        # A flat index identifies a (box, class) pair: box_index * num_classes + class_index.
        max_candidates = CANDIDATES_PER_DETECTION * max_detections
        topk_scores, flat_indices, max_discarded_score = select_topk(scores.flatten(1), max_candidates)
        topk_box_indices = flat_indices if is_class_specific else flat_indices // num_classes
        topk_boxes = clip_boxes(batched_gather(boxes.flatten(1, -2), topk_box_indices), image_sizes)
        topk_classes = flat_indices % num_classes

        nms_output = self.nms_config(topk_boxes, topk_scores, topk_classes, self.score_floor, max_detections)
        # topk ranks NaN first, so the last term propagates any NaN score to `cutoff`.
        cutoff = nms_output.scores[:, -1].maximum(max_discarded_score) + 0 * topk_scores[:, 0]

        flat_indices = batched_gather(flat_indices, nms_output.indices)
        detections = PaddedDetections(
            boxes=nms_output.boxes,
            scores=nms_output.scores,
            classes=flat_indices % num_classes,
            counts=nms_output.counts,
            cutoff=cutoff,
        )
        return detections, flat_indices // num_classes
