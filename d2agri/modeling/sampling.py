"""Random subsampling of labeled anchors and proposals, for a whole batch at once.

Shape legend:
    B: number of images in the batch
    N: number of candidates per image
    S: number of samples per image, min(num_samples, N)
"""

import torch
from torch import Tensor


def subsample_candidates(
    positive_mask: Tensor, negative_mask: Tensor, num_samples: int, positive_fraction: float
) -> tuple[Tensor, Tensor]:
    """Sample positive candidates up to their quota, and fill the remaining samples with negative ones.

    This is a fixed-shape, batched counterpart of `detectron2.modeling.sampling.subsample_labels`.

    Args:
        positive_mask: (B, N) bool.
        negative_mask: (B, N) bool, disjoint from `positive_mask`.
        num_samples: Maximum number of samples per image.
        positive_fraction: Maximum fraction of `num_samples` that is positive.

    Returns:
        sampled_indices: (B, S) indices of the samples, positive ones first.
        valid_mask: (B, S) False for padding, where an image has too few candidates.
    """
    num_candidates = positive_mask.shape[1]
    max_positives = min(int(num_samples * positive_fraction), num_candidates)
    # Top-k over random priorities in [1, 2) is sampling without replacement. Priority 0 excludes a candidate.
    priorities = 1 + torch.rand(positive_mask.shape, device=positive_mask.device)
    positive_priorities, positive_indices = (priorities * positive_mask).topk(max_positives)
    # The factor 3 ranks the sampled positives above all negatives.
    priorities = (priorities * negative_mask).scatter_add_(1, positive_indices, 3 * positive_priorities)
    sampled_priorities, sampled_indices = priorities.topk(min(num_samples, num_candidates))
    return sampled_indices, sampled_priorities > 0
