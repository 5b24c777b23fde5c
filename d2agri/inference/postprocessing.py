"""From a network's candidates to one detection for each object: rescoring, thresholding and duplicate suppression.

All functions expect candidates in order of descending score.

Shapes:
    N: number of candidates
    M: number of objects; an object has one candidate for each class that it was detected as
    S: number of hypotheses for the image's log scale
"""

from dataclasses import replace
from functools import partial

import numpy as np

from d2agri.checkpoint.metadata import RelativeSizes, compute_log_sizes
from d2agri.inference.postprocess_config import PostprocessConfig
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_sparse_iou
from d2agri.structures.duplicates import assign_representatives, find_duplicates, find_overlapping_pairs

# Two detections are one object above this box IoU across classes, or above this mask overlap within a class.
DUPLICATE_OVERLAP = 0.7
# Crossed or diagonal neighbors have nearly the same box, so duplicates by box must also exceed this mask overlap.
MIN_MASK_OVERLAP = 0.5
# A class is uncertain if it has less than this fraction of its object's score.
MIN_CLASS_SCORE_FRACTION = 0.6

# The standard deviation of the log size that the error of a predicted box adds.
BOX_LOG_SIZE_STD = 0.015
# Of the Student's t likelihood. Its heavy tails keep a tilted or occluded object from dominating the others.
DEGREES_OF_FREEDOM = 4
# An object contributes to the estimate of the image's scale if its scores sum to more than this.
MIN_REFERENCE_SCORE = 0.1
# The hypotheses for the log scale extend this far beyond the values that the objects imply.
LOG_SCALE_MARGIN = 0.1


def postprocess_detections(candidates: Detections, config: PostprocessConfig, min_score: float) -> Detections:
    """Run the steps of `config` that follow contour refinement, and apply the score threshold.

    Args:
        candidates: the result of `Predictor.detect_candidates`.
        config: selects the steps.
        min_score: the threshold on `Detections.object_scores`.

    Returns:
        The final detections, by descending score.
    """
    candidates = rescore_detections(candidates, config)
    if config.suppress_duplicates:
        return suppress_duplicates(candidates, min_score)
    return candidates[candidates.object_scores >= min_score]


def rescore_detections(candidates: Detections, config: PostprocessConfig) -> Detections:
    """Apply `rescore_by_size` and then `pool_class_scores`, if `config` enables them. No candidate is removed."""
    if config.relative_sizes:
        candidates = rescore_by_size(candidates, config.relative_sizes)
    if config.pool_class_scores:
        candidates = pool_class_scores(candidates)
    return candidates


def suppress_duplicates(candidates: Detections, min_score: float) -> Detections:
    """Keep the best candidate of each object.

    Args:
        candidates: N candidates.
        min_score: the threshold on `Detections.object_scores`.

    Returns:
        One detection for each object that reaches `min_score`, with its best class and mask.
    """
    detections = candidates[candidates.object_scores >= min_score]
    classes = detections.classes

    def is_duplicate(first: int, second: int) -> bool:
        if classes[first] != classes[second]:
            return are_masks_consistent(detections, first, second)
        # NMS compares boxes, so it keeps a second detection that covers only a part of a slender object.
        mask_overlap = _compute_mask_overlap(detections, first, second)
        return mask_overlap is not None and mask_overlap > DUPLICATE_OVERLAP

    pairs = find_overlapping_pairs(detections.boxes)
    is_same_class = classes[pairs.first] == classes[pairs.second]
    pairs = pairs[is_same_class | (pairs.ious > DUPLICATE_OVERLAP)]
    return detections[~find_duplicates(pairs, is_duplicate, greedy=True)]


def are_masks_consistent(detections: Detections, first: int, second: int) -> bool:
    """Return whether the masks at two indices allow them to be one object. A missing or empty mask does."""
    mask_overlap = _compute_mask_overlap(detections, first, second)
    return mask_overlap is None or mask_overlap > MIN_MASK_OVERLAP


def _compute_mask_overlap(detections: Detections, first: int, second: int) -> float | None:
    """Return the intersection of two masks over the smaller area, or None if either is missing or empty."""
    first_mask = detections.masks[first]
    second_mask = detections.masks[second]
    if first_mask is None or second_mask is None:
        return None
    smaller_area = min(first_mask.area, second_mask.area)
    if smaller_area == 0:
        return None
    return first_mask.compute_intersection_area(second_mask) / smaller_area


def _group_across_classes(candidates: Detections) -> np.ndarray:
    """Return (N,) the index of the best candidate of each candidate's object."""
    pairs = find_overlapping_pairs(candidates.boxes)
    is_other_class = candidates.classes[pairs.first] != candidates.classes[pairs.second]
    pairs = pairs[is_other_class & (pairs.ious > DUPLICATE_OVERLAP)]
    return assign_representatives(pairs, partial(are_masks_consistent, candidates), greedy=False)


def pool_class_scores(candidates: Detections) -> Detections:
    """Sum each object's scores over the classes.

    Similar classes divide an object's score among them, so only the sum measures whether it is an object.

    Returns:
        The same candidates with `pooled_scores`: the sum for each object's best candidate, and `scores` for the others.
    """
    representatives = _group_across_classes(candidates)
    summed_scores = np.bincount(representatives, candidates.scores, len(candidates)).clip(max=1)
    is_representative = representatives == np.arange(len(candidates))
    return replace(candidates, pooled_scores=np.where(is_representative, summed_scores, candidates.scores))


def rescore_by_size(candidates: Detections, relative_sizes: RelativeSizes) -> Detections:
    """Redistribute each object's score among its classes, according to its size relative to the other objects.

    Parts such as coins have fixed sizes. A network classifies each object separately, and cannot distinguish a small
    object near the camera from a large one far from it. This function infers the image's scale from all objects, and
    marginalizes over it. The sum of each object's scores is preserved.

    Args:
        candidates: N candidates.
        relative_sizes: the log size of each class.

    Returns:
        The rescored candidates, by descending score. With fewer than two untruncated objects, they are unchanged.
    """
    representatives = _group_across_classes(candidates)
    best_indices, object_indices = np.unique(representatives, return_inverse=True)  # (M,), (N,)
    object_scores = np.bincount(object_indices, candidates.scores)  # (M,)
    is_complete = ~candidates.is_truncated()[best_indices]  # (M,)
    is_reference = is_complete & (object_scores > MIN_REFERENCE_SCORE)  # (M,)
    if is_reference.sum() < 2:
        return candidates

    # The image's log scale if a candidate's class is correct, and a grid of hypotheses around those values.
    class_offsets = np.array(relative_sizes.offsets)[candidates.classes]
    implied_log_scales = compute_log_sizes(candidates)[representatives] - class_offsets  # (N,)
    reference_log_scales = implied_log_scales[is_reference[object_indices]]
    std = np.hypot(relative_sizes.spread, BOX_LOG_SIZE_STD)
    min_log_scale = reference_log_scales.min() - LOG_SCALE_MARGIN
    max_log_scale = reference_log_scales.max() + LOG_SCALE_MARGIN
    log_scales = np.arange(min_log_scale, max_log_scale, std / 2)  # (S,)

    # The joint probability of a class and its object's size, given the scale. A truncated size is no evidence.
    residuals = (implied_log_scales[:, None] - log_scales) / std  # (N, S)
    size_likelihoods = (1 + residuals**2 / DEGREES_OF_FREEDOM) ** (-(DEGREES_OF_FREEDOM + 1) / 2)
    size_likelihoods = np.where(is_complete[object_indices, None], size_likelihoods, 1)
    class_priors = candidates.scores / object_scores[object_indices]  # (N,)
    joint_probabilities = class_priors[:, None] * size_likelihoods  # (N, S)
    object_likelihoods = np.zeros((len(best_indices), len(log_scales)))  # (M, S)
    np.add.at(object_likelihoods, object_indices, joint_probabilities)

    # The unnormalized posterior of the scale, in which each reference object is weighted by its score.
    object_weights = is_reference * object_scores.clip(max=1)  # (M,)
    log_posterior = object_weights @ np.log(object_likelihoods)  # (S,)
    posterior = np.exp(log_posterior - log_posterior.max())

    class_probabilities = joint_probabilities / object_likelihoods[object_indices]  # (N, S)
    scores = object_scores[object_indices] * (class_probabilities @ posterior) / posterior.sum()
    scores = scores.clip(max=1)
    mask_scores = candidates.mask_scores * scores / candidates.scores
    rescored = replace(candidates, scores=scores, mask_scores=mask_scores)
    return rescored[np.argsort(-scores, kind="stable")]


def is_class_uncertain(detections: Detections) -> np.ndarray:
    """Return (N,) whether a detection's class has less than `MIN_CLASS_SCORE_FRACTION` of its pooled score."""
    return detections.scores < MIN_CLASS_SCORE_FRACTION * detections.object_scores


def has_conflicting_class(detections: Detections, other_detections: Detections) -> np.ndarray:
    """Return (N,) whether `other_detections` contains the same object, but only with a different class."""
    indices, other_indices, ious = compute_sparse_iou(detections.boxes, other_detections.boxes)
    is_same_object = ious > DUPLICATE_OVERLAP
    is_same_class = detections.classes[indices] == other_detections.classes[other_indices]
    has_conflict = np.zeros(len(detections), bool)
    has_conflict[indices[is_same_object]] = True
    has_conflict[indices[is_same_object & is_same_class]] = False
    return has_conflict
