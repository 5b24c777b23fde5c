"""A region proposal network (RPN) with fixed-shape outputs and a configurable NMS algorithm.

Shape legend:
    B: number of images in the batch
    G: number of ground-truth objects per image, including padding
    Hi, Wi: height and width of the i-th pyramid level
    A: number of anchors per location
    N: total number of anchors, sum(Hi * Wi * A)
    S: number of anchors that are sampled per image for the losses
    R: number of proposals per image, including padding

Boxes are (x1, y1, x2, y2) in pixels of the network input.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes
from torch import Tensor

from d2agri.config.aliases import copy_with_resolved_aliases
from d2agri.modeling.box_selection import (
    NMSConfig,
    NMSOutput,
    batched_gather,
    clip_boxes,
    select_topk,
    to_data_dependent_size,
)
from d2agri.modeling.matcher import AnchorLabels, flatten_anchor_maps, match_grid_anchors
from d2agri.modeling.sampling import subsample_candidates
from d2agri.modeling.targets import Targets

# In inference, the numbers of proposals before NMS (per level) and after NMS are multiples of `max_detections`.
PRE_NMS_TOPK_PER_DETECTION = 8
POST_NMS_TOPK_PER_DETECTION = 3
# Truncating a proposal with a higher objectness is reported as a possibly missed object.
CONFIDENT_OBJECTNESS = 0.9
SOFT_NMS_SCORE_FLOOR = 0.001
# Number of (object, anchor) pairs that are matched at once: small enough for a CPU's cache, and large on a GPU, to
# minimize kernel launches.
MAX_MATCHED_PAIRS_CPU = 2**20
MAX_MATCHED_PAIRS_GPU = 2**27


class Proposals(NamedTuple):
    """The proposals of a batch in inference."""

    boxes: Tensor  # (B, R, 4)
    valid_mask: Tensor  # (B, R) False for padding, and for proposals below the score floor or the minimum size
    cutoff: Tensor  # (B,) 1 if a confident proposal was truncated, otherwise 0; NaN if any score is NaN


def _flatten_anchor_grids(anchor_grids: list[Tensor]) -> Tensor:
    """Concatenate per-level anchors (Hi, Wi, A, 4) to (N, 4)."""
    return torch.cat([anchor_grid.flatten(0, 2) for anchor_grid in anchor_grids])


@PROPOSAL_GENERATOR_REGISTRY.register()
class SuppressingRPN(RPN):
    """Detectron2's `RPN`, with labeling, sampling and NMS applied to a whole batch instead of image by image."""

    cell_anchors: Tensor  # (number of levels, A, 4) centered at the origin

    @configurable
    def __init__(self, *, nms_config: NMSConfig, greedy_first: bool, score_floor: float, **kwargs: Any) -> None:
        """
        Args:
            nms_config: The NMS algorithm for the proposals.
            greedy_first: Whether to run greedy NMS at `nms_thresh` before that algorithm.
            score_floor: In inference, proposals whose objectness does not exceed this are discarded.
            kwargs: See `detectron2.modeling.proposal_generator.RPN`.
        """
        super().__init__(**kwargs)
        self.nms_config = nms_config
        self.greedy_first = greedy_first
        self.score_floor = score_floor
        # Some versions of Detectron2's anchor generator copy these from the host in each call, which a CUDA graph
        # cannot capture.
        self.register_buffer("cell_anchors", torch.stack(list(self.anchor_generator.cell_anchors)), persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        cfg = copy_with_resolved_aliases(cfg)
        return {
            **super().from_config(cfg, input_shape),
            "nms_config": NMSConfig.from_config(cfg.MODEL.RPN.NMS),
            "greedy_first": cfg.MODEL.RPN.GREEDY_FIRST,
            "score_floor": cfg.MODEL.RPN.SCORE_FLOOR,
        }

    def generate_anchor_grids(self, features: list[Tensor]) -> list[Tensor]:
        """Generate the same anchors as `anchor_generator`.

        Args:
            features: One feature map (B, channels, Hi, Wi) for each of `in_features`.

        Returns:
            One tensor (Hi, Wi, A, 4) per level.
        """
        offset = self.anchor_generator.offset
        strides = self.anchor_generator.strides
        anchor_grids = []
        for feature, stride, cell_anchors in zip(features, strides, self.cell_anchors, strict=True):
            y = (torch.arange(feature.shape[2], device=cell_anchors.device) + offset) * stride
            x = (torch.arange(feature.shape[3], device=cell_anchors.device) + offset) * stride
            shift_x, shift_y = torch.meshgrid(x, y, indexing="xy")
            shifts = torch.stack([shift_x, shift_y, shift_x, shift_y], dim=2)
            anchor_grids.append(shifts[:, :, None] + cell_anchors)
        return anchor_grids

    def _forward_head(self, features: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Run the RPN head on one feature map per level.

        Returns:
            pred_objectness_logits: One tensor (B, Hi * Wi * A) per level.
            pred_anchor_deltas: (B, N, 4)
        """
        logit_maps, delta_maps = self.rpn_head(features)
        pred_objectness_logits = [flatten_anchor_maps(maps) for maps in logit_maps]
        pred_anchor_deltas = torch.cat([flatten_anchor_maps(maps) for maps in delta_maps], dim=1)
        return pred_objectness_logits, pred_anchor_deltas.unflatten(1, (-1, 4))

    @torch.no_grad()
    def _select_proposals(
        self,
        anchors: Tensor,
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: Tensor,
        image_sizes: Tensor,
        pre_nms_topk: int,
        post_nms_topk: int,
    ) -> tuple[NMSOutput, Tensor]:
        """Decode the highest-scoring anchors of each level, and apply NMS.

        Args:
            anchors: (N, 4)
            pred_objectness_logits, pred_anchor_deltas: See `_forward_head`.
            image_sizes: (B, 2) height and width of each image, to which its proposals are clipped.
            pre_nms_topk: Maximum number of candidates per image and level.
            post_nms_topk: R.

        Returns:
            proposals: R rows per image, whose scores are objectness probabilities.
            max_truncated_score: (B,) upper bound on the objectness of the proposals that either limit truncated. It is
                NaN if any score is.
        """
        topk_logits = []
        topk_indices = []
        topk_level_ids = []
        max_discarded_logits = []
        level_offset = 0
        for level_id, level_logits in enumerate(pred_objectness_logits):
            logits, indices, max_discarded_logit = select_topk(level_logits.float(), pre_nms_topk)
            topk_logits.append(logits)
            topk_indices.append(indices + level_offset)
            topk_level_ids.append(torch.full_like(indices, level_id))
            max_discarded_logits.append(max_discarded_logit)
            level_offset += level_logits.shape[1]

        anchor_indices = torch.cat(topk_indices, dim=1)
        topk_scores = torch.cat(topk_logits, dim=1).sigmoid()
        level_ids = torch.cat(topk_level_ids, dim=1)
        deltas = batched_gather(pred_anchor_deltas, anchor_indices)
        boxes = self.box2box_transform.apply_deltas(deltas.flatten(0, 1), anchors[anchor_indices.flatten()])
        boxes = clip_boxes(boxes.view(*anchor_indices.shape, 4), image_sizes)

        scores = topk_scores
        if self.greedy_first:
            greedy_nms = NMSConfig(threshold=self.nms_thresh)
            keep, scores, boxes, _ = greedy_nms(boxes, scores, level_ids, 0, scores.shape[1])
            level_ids = batched_gather(level_ids, keep)
        if self.nms_config.is_soft:
            # Soft-NMS and box fusion operate across levels.
            proposals = self.nms_config(boxes, scores, None, SOFT_NMS_SCORE_FLOOR, post_nms_topk)
        else:
            score_floor = 0 if self.training else self.score_floor
            proposals = self.nms_config(boxes, scores, level_ids, score_floor, post_nms_topk)

        max_discarded_score = torch.stack(max_discarded_logits).amax(dim=0).sigmoid()
        # The last term propagates any NaN score.
        max_truncated_score = max_discarded_score.maximum(proposals.scores[:, -1]) + 0 * topk_scores.sum(dim=1)
        return proposals, max_truncated_score

    @torch.no_grad()
    def label_anchors(self, anchor_grids: list[Tensor], targets: Targets) -> AnchorLabels:
        """Label anchors by IoU as `anchor_matcher` does, including low-quality matches.

        Args:
            anchor_grids: One tensor (Hi, Wi, A, 4) per level.
            targets: The ground truth.
        """
        batch_size, max_objects = targets.valid_mask.shape
        num_anchors = sum(anchor_grid.numel() // 4 for anchor_grid in anchor_grids)
        max_pairs = MAX_MATCHED_PAIRS_CPU if targets.valid_mask.is_cpu else MAX_MATCHED_PAIRS_GPU
        images_per_chunk = max(max_pairs // (max_objects * num_anchors), 1)
        gt_indices = torch.arange(max_objects, device=targets.valid_mask.device)
        last_valid_indices = (targets.valid_mask * gt_indices).amax(dim=1).tolist()

        chunk_matches = []
        for start in range(0, batch_size, images_per_chunk):
            chunk = slice(start, start + images_per_chunk)
            # Skip the padding that all images of the chunk have in common.
            num_objects = max(last_valid_indices[chunk]) + 1
            chunk_matches.append(match_grid_anchors(targets.boxes[chunk, :num_objects], anchor_grids))
        matched_iou, matched_idxs, best_anchor_mask = (torch.cat(chunks) for chunks in zip(*chunk_matches, strict=True))

        # The matcher's thresholds are enclosed by -inf and inf.
        negative_threshold = self.anchor_matcher.thresholds[1]
        positive_threshold = self.anchor_matcher.thresholds[-2]
        return AnchorLabels(
            matched_idxs=matched_idxs,
            positive_mask=(matched_iou >= positive_threshold) | best_anchor_mask,
            negative_mask=(matched_iou < negative_threshold) & ~best_anchor_mask,
        )

    def _compute_losses(
        self,
        anchors: Tensor,
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: Tensor,
        labels: AnchorLabels,
        targets: Targets,
    ) -> dict[str, Tensor]:
        """Sample S anchors per image, and compute Detectron2's "loss_rpn_cls" and "loss_rpn_loc" on them."""
        anchor_indices, valid_mask = subsample_candidates(
            labels.positive_mask, labels.negative_mask, self.batch_size_per_image, self.positive_fraction
        )
        sampled_logits = batched_gather(torch.cat(pred_objectness_logits, dim=1), anchor_indices).float()
        sampled_deltas = batched_gather(pred_anchor_deltas, anchor_indices).float()
        # 1 is positive, 0 negative and -1 ignored.
        gt_labels = batched_gather(labels.positive_mask, anchor_indices).long().masked_fill(~valid_mask, -1).flatten()
        gt_boxes = batched_gather(targets.boxes, batched_gather(labels.matched_idxs, anchor_indices)).flatten(0, 1)
        # Detectron2 also encodes the boxes of non-positive anchors, so these must not be empty padding boxes.
        gt_boxes = torch.where(gt_labels[:, None] > 0, gt_boxes, anchors[0])

        # `RPN.losses` receives the B * S samples as one level of one image, so it does not divide by B.
        losses = self.losses(
            [Boxes(anchors[anchor_indices.flatten()])],
            [sampled_logits.view(1, -1)],
            [gt_labels],
            [sampled_deltas.view(1, -1, 4)],
            [gt_boxes],
        )
        batch_size = len(anchor_indices)
        return {name: loss / batch_size for name, loss in losses.items()}

    def forward(
        self, features: dict[str, Tensor], image_sizes: Tensor, targets: Targets
    ) -> tuple[NMSOutput, dict[str, Tensor]]:
        """Generate proposals and losses for training. Inference calls `generate_proposals` instead.

        Args:
            features: The pyramid levels (B, channels, Hi, Wi), by name.
            image_sizes: (B, 2) height and width of each image.
            targets: The ground truth.

        Returns:
            proposals: MODEL.RPN.POST_NMS_TOPK_TRAIN rows per image, without gradients.
            losses: "loss_rpn_cls" and "loss_rpn_loc".
        """
        rpn_features = [features[name] for name in self.in_features]
        anchor_grids = self.generate_anchor_grids(rpn_features)
        pred_objectness_logits, pred_anchor_deltas = self._forward_head(rpn_features)
        anchors = _flatten_anchor_grids(anchor_grids)

        labels = self.label_anchors(anchor_grids, targets)
        losses = self._compute_losses(anchors, pred_objectness_logits, pred_anchor_deltas, labels, targets)
        # Detectron2 keys both limits by whether the model is training.
        proposals, _ = self._select_proposals(
            anchors,
            pred_objectness_logits,
            pred_anchor_deltas,
            image_sizes,
            pre_nms_topk=self.pre_nms_topk[True],
            post_nms_topk=self.post_nms_topk[True],
        )
        return proposals, losses

    def generate_proposals(self, features: dict[str, Tensor], image_sizes: Tensor, max_detections: int) -> Proposals:
        """Generate proposals for inference.

        Args:
            features: The pyramid levels (B, channels, Hi, Wi), by name.
            image_sizes: (B, 2) height and width of each image.
            max_detections: The limit on final detections, from which the numbers of proposals are derived.

        Returns:
            R = `POST_NMS_TOPK_PER_DETECTION * max_detections` proposals per image. On a CPU, trailing rows that are
            below the score floor in every image are removed.
        """
        rpn_features = [features[name] for name in self.in_features]
        anchor_grids = self.generate_anchor_grids(rpn_features)
        pred_objectness_logits, pred_anchor_deltas = self._forward_head(rpn_features)
        proposals, max_truncated_score = self._select_proposals(
            _flatten_anchor_grids(anchor_grids),
            pred_objectness_logits,
            pred_anchor_deltas,
            image_sizes,
            pre_nms_topk=PRE_NMS_TOPK_PER_DETECTION * max_detections,
            post_nms_topk=POST_NMS_TOPK_PER_DETECTION * max_detections,
        )
        # A step function that, unlike a comparison, propagates NaN.
        cutoff = (max_truncated_score - CONFIDENT_OBJECTNESS).ceil().relu()

        boxes = proposals.boxes
        valid_mask = proposals.scores > self.score_floor
        if boxes.is_cpu:
            # Only a GPU benefits from fixed shapes. Removing the padding saves most of the box head's computation.
            num_rows = to_data_dependent_size(valid_mask.sum(dim=1).max())
            row_indices = torch.arange(num_rows).clamp(max=boxes.shape[1] - 1)
            boxes = boxes[:, row_indices]
            valid_mask = valid_mask[:, row_indices]
        # Clipping makes a proposal in the image padding very thin, and the box head is not trained on such boxes.
        is_large_enough = (boxes[..., 2:] - boxes[..., :2]).amin(dim=2) >= self.min_box_size
        return Proposals(boxes, valid_mask & is_large_enough, cutoff)
