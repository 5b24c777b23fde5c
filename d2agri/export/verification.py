"""Comparison of an exported model's detections and latency with those of the original model."""

import time
from collections.abc import Sequence

import numpy as np

from d2agri.data.synthetic.procedural_scenes import generate_procedural_scene
from d2agri.data.synthetic.scenes import generate_nut_scene
from d2agri.errors import InputError
from d2agri.inference.backends.base import Backend
from d2agri.inference.predictor import Predictor
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_sparse_iou

# The minimum number of detections that the case "many" compares, if the model outputs as many.
MANY_DETECTIONS_COUNT = 30
SCORE_TOLERANCE = 2e-3
MIN_IOU = 0.97
MASK_AREA_TOLERANCE_PX = 2
# Rounding decides near-ties in NMS, so a few of many detections may differ.
MIN_MATCHED_FRACTION = 0.85
# Scores that differ by no more than this are tied.
TIE_TOLERANCE = 2e-5
# Scores above this are tied because they saturate, not because the model is untrained.
SATURATED_SCORE = 0.99
LATENCY_REPETITIONS = 3
# No detection scores above this, so a backend does not retry with a higher detection limit.
_NO_RETRY_SCORE = 1


def generate_test_images() -> list[np.ndarray]:
    """Return synthetic BGR images of different shapes, because a graph may be correct only at its traced size."""
    nut_image, _ = generate_nut_scene(0)
    procedural_image, _ = generate_procedural_scene(np.random.default_rng(3))
    return [nut_image, procedural_image[:, :250]]


def _count_matches(detections: Detections, references: Detections) -> int:
    """Count the `detections` whose box, class, score and mask match those of one of `references`."""
    indices, reference_indices, iou = compute_sparse_iou(detections.boxes, references.boxes)
    score_differences = np.abs(detections.mask_scores[indices] - references.mask_scores[reference_indices])
    is_same_class = detections.classes[indices] == references.classes[reference_indices]
    is_match = (iou > MIN_IOU) & is_same_class & (score_differences < SCORE_TOLERANCE)
    for pair_index in np.flatnonzero(is_match):
        mask = detections.masks[indices[pair_index]]
        reference_mask = references.masks[reference_indices[pair_index]]
        if mask and reference_mask:
            min_intersection_area = MIN_IOU * max(mask.area, reference_mask.area) - MASK_AREA_TOLERANCE_PX
            is_match[pair_index] = mask.compute_intersection_area(reference_mask) >= min_intersection_area
    return len(set(indices[is_match]))


def _is_mostly_matched(detections: Detections, references: Detections, min_score: float) -> bool:
    """Return whether enough of `detections` are among `references`. Those tied with `min_score` are ignored."""
    detections = detections[detections.scores > min_score + TIE_TOLERANCE]
    min_match_count = int(MIN_MATCHED_FRACTION * len(detections) + 0.5)
    return _count_matches(detections, references) >= min_match_count


def _is_explained_by_ties(candidates: Detections, actual: Detections, min_score: float) -> bool:
    """Return whether the original's top scores are tied and the exported model reproduces the highest one.

    A barely trained model gives most of a uniform image the same score, so its selection of boxes is arbitrary.
    """
    top_scores = candidates.scores[:MANY_DETECTIONS_COUNT]
    if len(top_scores) < 2 or top_scores[0] > SATURATED_SCORE:
        return False
    if np.median(-np.diff(top_scores)) > TIE_TOLERANCE:
        return False
    expected_max_score = max(top_scores[0], min_score)
    actual_max_score = actual.scores.max(initial=min_score)
    return abs(actual_max_score - expected_max_score) < SCORE_TOLERANCE


def _select_thresholds(candidates: Detections, default_min_score: float) -> dict[str, float]:
    """Return score thresholds that keep none, one and many of `candidates`, which are sorted by descending score."""
    many_count = min(MANY_DETECTIONS_COUNT, len(candidates) - 1)
    many_count = max(many_count, int((candidates.scores >= default_min_score).sum()))
    keep_counts = {"none": 0, "one": 1, "many": many_count}
    # Each threshold lies midway between two consecutive scores. The sentinels cover both ends.
    scores = np.concatenate([[1.001], candidates.scores, [0, 0]])
    return {case: scores[count : count + 2].mean() for case, count in keep_counts.items()}


def verify_export(original: Predictor, exported: Backend, images: Sequence[np.ndarray]) -> dict[str, int]:
    """Compare two models on a blank image, and on each image at thresholds that keep none, one and many detections.

    Args:
        original: the PyTorch model. It must compute in float32 and have a score floor of 0.
        exported: the exported model, with a score floor of 0.
        images: (H, W, 3) uint8 images in BGR order.

    Returns:
        The largest number of detections compared in each of the cases "blank", "none", "one" and "many".

    Raises:
        InputError: if the detections differ.
    """
    compared_counts = {"blank": 0, "none": 0, "one": 0, "many": 0}
    blank_image = np.full((90, 140, 3), 127, np.uint8)
    for image in [blank_image, *images]:
        input_size = original.resize_transform(*image.shape[:2])
        candidates = original.backend(image, input_size, 0, _NO_RETRY_SCORE)
        if image is blank_image:
            thresholds = {"blank": original.min_score}
        else:
            thresholds = _select_thresholds(candidates, original.min_score)

        for case, min_score in thresholds.items():
            expected = candidates[candidates.scores >= min_score]
            actual = exported(image, input_size, min_score, _NO_RETRY_SCORE)
            if _is_mostly_matched(candidates, actual, min_score) and _is_mostly_matched(actual, candidates, min_score):
                compared_counts[case] = max(compared_counts[case], len(expected))
            elif not _is_explained_by_ties(candidates, actual, min_score):
                raise InputError(
                    f"The exported model differs from the original: at min_score {min_score:.3g} it detects "
                    f"{len(actual)} objects and the original {len(expected)}, of which "
                    f"{_count_matches(expected, actual)} match. Nothing was written."
                )
    return compared_counts


def measure_latency_ms(predictors: Sequence[Predictor], images: Sequence[np.ndarray]) -> list[float]:
    """Time the predictors in interleaved order, so that background load affects them equally.

    Returns:
        For each predictor, the median over `images` of its fastest repetition, in milliseconds.
    """
    seconds = np.zeros((LATENCY_REPETITIONS, len(images), len(predictors)))
    for repetition, image_index, predictor_index in np.ndindex(seconds.shape):
        start_time = time.perf_counter()
        predictors[predictor_index](images[image_index])
        seconds[repetition, image_index, predictor_index] = time.perf_counter() - start_time
    return (1000 * np.median(seconds.min(axis=0), axis=0)).tolist()
