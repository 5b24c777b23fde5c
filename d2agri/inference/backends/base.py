"""The interface that the torch and ONNX Runtime backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.io.images import resize_image
from d2agri.structures import Detections
from d2agri.structures.network_output import ImageSize, NetworkOutput

# The upper bound to which `max_detections` is raised. It applies to one input, and larger images are tiled.
MAX_DETECTION_LIMIT = 10_000
DETECTION_LIMIT_GROWTH = 4


class Backend(ABC):
    """Runs a network on one image.

    Args:
        cfg: the model's config, as a `CfgNode` or as nested namespaces.
        metadata: the values that training determined besides the weights.
        max_detections: the initial limit on the detections of one input.

    Attributes:
        score_floor: detections with a lower score are never returned.
    """

    def __init__(self, cfg: Any, metadata: ModelMetadata, max_detections: int) -> None:
        self.cfg = cfg
        self.metadata = metadata
        self.max_detections = max_detections
        self.class_names = tuple(cfg.MODEL.CLASS_NAMES)
        self.score_floor: float = cfg.MODEL.SCORE_FLOOR

    @abstractmethod
    def describe_device(self) -> str:
        """Return the device and the runtime that run the network, such as "cpu, with torch"."""

    @abstractmethod
    def run(
        self, image: np.ndarray, min_score: float, max_detections: int
    ) -> tuple[float, Callable[[], NetworkOutput]]:
        """Run one forward pass.

        Args:
            image: (H, W, 3) uint8 in BGR order, already resized to the input size.
            min_score: the score threshold.
            max_detections: the limit on the number of detections.

        Returns:
            The highest score that the limit may have truncated, and a function that returns the output. That function
            may run the mask head, which is thus skipped for a pass that is repeated.
        """

    def inference_context(self) -> AbstractContextManager[Any]:
        """Return the context that is held from the first call of `run` until the masks are assembled."""
        return nullcontext()

    def __call__(
        self, image: np.ndarray, input_size: ImageSize, min_score: float, retry_score_threshold: float
    ) -> Detections:
        """Run the network on an image.

        Args:
            image: (H, W, 3) uint8, in BGR order.
            input_size: the (height, width) to which the image is resized.
            min_score: the score threshold.
            retry_score_threshold: if `max_detections` may have truncated a detection above this score, inference
                is repeated with a higher limit, and `reached_limit` is set on the result.

        Returns:
            Detections in the pixels of `image`, by descending score.
        """
        resized_image = resize_image(image, *input_size)
        min_score = max(min_score, self.score_floor)
        retry_score_threshold = max(retry_score_threshold, min_score)
        max_detections = self.max_detections
        with self.inference_context():
            cutoff_score, get_output = self.run(resized_image, min_score, max_detections)
            reached_limit = cutoff_score > retry_score_threshold
            while cutoff_score > retry_score_threshold and max_detections < MAX_DETECTION_LIMIT:
                max_detections = min(DETECTION_LIMIT_GROWTH * max_detections, MAX_DETECTION_LIMIT)
                cutoff_score, get_output = self.run(resized_image, min_score, max_detections)
            refine_by_mask = self.cfg.MODEL.ROI_BOX_HEAD.REFINE_BY_MASK
            detections = get_output().to_detections(input_size, image.shape[:2], refine_by_mask)
        return replace(detections, class_names=self.class_names, reached_limit=reached_limit)
