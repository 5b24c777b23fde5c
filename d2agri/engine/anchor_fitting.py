"""Fitting of anchor sizes to the ground-truth boxes.

Shape legend:
    N: number of ground-truth boxes
    A: number of anchors

All sizes are (width, height), in pixels of the network's input.
"""

import math

import numpy as np
from detectron2.config import CfgNode

KMEANS_MAX_BOXES = 5000
KMEANS_RESTARTS = 10
KMEANS_ITERATIONS = 30
# The smallest anchor that YOLO's coarsest level localizes well: three of its cells, in pixels.
MIN_COARSEST_ANCHOR_SIZE = 96


def _compute_size_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the IoU (N, A) of concentric boxes with sizes (N, 2) and (A, 2)."""
    intersection_areas = np.minimum(box_sizes[:, None], anchors).prod(axis=2)
    union_areas = box_sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - intersection_areas
    return intersection_areas / union_areas


def cluster_anchors(box_sizes: np.ndarray, anchor_count: int = 9, seed: int = 0) -> list[list[float]]:
    """Cluster box sizes by k-means, with 1 - IoU as the distance.

    Args:
        box_sizes: (N, 2).
        anchor_count: the number of clusters.
        seed: for subsampling the boxes and choosing the initial centers.

    Returns:
        The [width, height] of each anchor of the restart with the highest mean IoU, by increasing area.
    """
    rng = np.random.default_rng(seed)
    box_sizes = box_sizes[rng.permutation(len(box_sizes))[:KMEANS_MAX_BOXES]]
    restarts = []
    for _ in range(KMEANS_RESTARTS):
        initial_indices = rng.choice(len(box_sizes), anchor_count, replace=len(box_sizes) < anchor_count)
        anchors = box_sizes[initial_indices]
        for _ in range(KMEANS_ITERATIONS):
            iou = _compute_size_iou(box_sizes, anchors)
            assignments = iou.argmax(axis=1)
            clusters = [box_sizes[assignments == index] for index in range(anchor_count)]
            # An empty cluster keeps its center.
            centers = [
                cluster.mean(axis=0) if len(cluster) else anchor
                for cluster, anchor in zip(clusters, anchors, strict=True)
            ]
            anchors = np.array(centers)
        mean_iou = iou.max(axis=1).mean()
        sorted_anchors = anchors[anchors.prod(axis=1).argsort()]
        restarts.append((mean_iou, sorted_anchors.round(1).clip(min=1).tolist()))
    _, best_anchors = max(restarts)
    return best_anchors


def fit_yolo_anchors(box_sizes: np.ndarray) -> list[list[float]]:
    """Return three [width, height] anchors for each of YOLO's three levels, by increasing area.

    The coarsest level localizes small objects poorly. If its clusters would be small, the boxes are clustered for the
    two finer levels only, and the coarsest gets multiples of the largest cluster.

    Args:
        box_sizes: (N, 2).
    """
    anchors = cluster_anchors(box_sizes, anchor_count=9)
    smallest_coarse_anchor = anchors[6]
    if math.prod(smallest_coarse_anchor) ** 0.5 >= MIN_COARSEST_ANCHOR_SIZE:
        return anchors
    anchors = cluster_anchors(box_sizes, anchor_count=6)
    width, height = anchors[-1]
    for factor in (1.5, 2.2, 3.3):
        anchors.append([round(factor * width, 1), round(factor * height, 1)])
    return anchors


def fit_anchor_generator(cfg: CfgNode, box_sizes: np.ndarray) -> None:
    """Set MODEL.ANCHOR_GENERATOR.SIZES and ASPECT_RATIOS in place, keeping the number of each.

    The sizes form a geometric series from the small objects to the large ones, within the range that the strides of the
    finest and coarsest pyramid levels support.

    Args:
        cfg: the config of a YOLACT or an R-CNN.
        box_sizes: (N, 2).
    """
    generator_cfg = cfg.MODEL.ANCHOR_GENERATOR
    head_cfg = cfg.MODEL.YOLACT if cfg.MODEL.META_ARCHITECTURE == "YOLACT" else cfg.MODEL.RPN
    # The level named "p3" has stride 2**3.
    min_stride = 2 ** int(head_cfg.IN_FEATURES[0][1:])
    max_stride = 2 ** int(head_cfg.IN_FEATURES[-1][1:])

    small_object_size, large_object_size = np.quantile(box_sizes.prod(axis=1) ** 0.5, [0.05, 0.98])
    min_size = np.clip(0.9 * small_object_size, 2 * min_stride, 4 * min_stride)
    max_size = max(1.15 * large_object_size, 3 * max_stride)
    sizes = np.geomspace(min_size, max_size, num=np.size(generator_cfg.SIZES)).round()
    generator_cfg.SIZES = sizes.reshape(len(generator_cfg.SIZES), -1).tolist()

    elongations = box_sizes.max(axis=1) / box_sizes.min(axis=1).clip(min=1)
    max_ratio = float(np.clip(np.quantile(elongations, 0.9), 1.4, 3))
    ratios = np.geomspace(1 / max_ratio, max_ratio, num=len(generator_cfg.ASPECT_RATIOS[0]))
    generator_cfg.ASPECT_RATIOS = [ratios.round(2).tolist()]
