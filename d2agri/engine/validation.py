"""Validation during training: scores a model, and selects its score threshold and whether to rescore by size."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode

from d2agri.checkpoint.metadata import ModelMetadata, RelativeSizes
from d2agri.data.records import LabeledImage
from d2agri.evaluation.matching import select_score_threshold
from d2agri.evaluation.metrics import compute_metrics, get_primary_metric
from d2agri.inference.backends.torch_backend import TorchBackend
from d2agri.inference.postprocess_config import PostprocessConfig
from d2agri.inference.postprocessing import rescore_detections
from d2agri.inference.predictor import NO_RETRY, Predictor
from d2agri.io.images import read_image
from d2agri.io.prefetch import prefetch_map
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.structures import Detections
from d2agri.utils import distributed

# Rescoring by size is enabled only if it raises the AP by more than this many points.
MIN_AP_GAIN = 2.0


class ValidationResult(NamedTuple):
    """Metrics, and the metadata with which they were reached."""

    metrics: dict[str, Any]
    metadata: ModelMetadata


def get_validation_scale(predictor: Predictor, image: np.ndarray) -> float | None:
    """Return the input scale of the model's config, or None if `TEST.SEARCH_SCALE` enables the scale search."""
    if predictor.backend.cfg.TEST.SEARCH_SCALE:
        return None
    return predictor.resize_transform.compute_scale(*image.shape[:2])


def validate_model(
    cfg: CfgNode,
    model: Detector,
    metadata: ModelMetadata,
    samples: list[LabeledImage],
    relative_sizes: RelativeSizes | None,
) -> ValidationResult | None:
    """Score a model, with its post-processing, at the best score threshold. All processes must call this.

    Args:
        cfg: the model's config.
        model: it is copied, and not modified.
        metadata: the model's current metadata.
        samples: the validation set.
        relative_sizes: the class sizes fitted to the training set, if it has fixed ones.

    Returns:
        In the main process, the metrics and the metadata with the selected `min_score` and `relative_sizes`. In the
        other processes, None.
    """
    model = copy.deepcopy(model)
    if distributed.get_world_size() > 1:
        # Each process has its own normalization statistics, and those of rank 0 are saved.
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, src=0)
    metadata = replace(metadata, relative_sizes=None)
    candidates = _detect_distributed(Predictor(TorchBackend(model, cfg, metadata)), samples)
    if not distributed.is_main_process():
        return None

    baseline = _score_candidates(cfg, metadata, samples, candidates)
    if relative_sizes is None:
        return baseline
    rescored = _score_candidates(cfg, replace(metadata, relative_sizes=relative_sizes), samples, candidates)
    _, baseline_ap = get_primary_metric(baseline.metrics)
    _, rescored_ap = get_primary_metric(rescored.metrics)
    return rescored if rescored_ap > baseline_ap + MIN_AP_GAIN else baseline


def _detect_distributed(predictor: Predictor, samples: list[LabeledImage]) -> list[Detections]:
    """Return the candidates of each sample in the main process, and an empty list in the others."""
    world_size = distributed.get_world_size()
    local_sources = [sample.image_source for sample in samples[distributed.get_rank() :: world_size]]
    # The detection limit was derived from these labels, so an untrained model's false positives must not raise it.
    local_candidates = [
        predictor.detect_candidates(image, 0, NO_RETRY, get_validation_scale(predictor, image))
        for image in prefetch_map(read_image, local_sources)
    ]
    candidates_by_rank = distributed.gather_objects(local_candidates)
    if not distributed.is_main_process():
        return []
    return [candidates_by_rank[index % world_size][index // world_size] for index in range(len(samples))]


def _score_candidates(
    cfg: CfgNode, metadata: ModelMetadata, samples: list[LabeledImage], candidates: list[Detections]
) -> ValidationResult:
    postprocess_config = PostprocessConfig.from_metadata(metadata)
    predictions = [rescore_detections(image_candidates, postprocess_config) for image_candidates in candidates]
    min_score = select_score_threshold(samples, predictions)
    metrics = compute_metrics(samples, predictions, min_score, cfg.MODEL.MASK_ON)
    metrics["chose_the_model"] = True
    return ValidationResult(metrics, replace(metadata, min_score=min_score))
