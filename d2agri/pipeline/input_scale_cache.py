"""Reuse of the network's input scale across the images of one camera setup."""

import threading
from dataclasses import dataclass

import numpy as np

from d2agri.pipeline.content_check import MIN_EDGE_PIXELS, count_unexplained_edge_pixels
from d2agri.structures import Detections

# The scale search is repeated after this many images, or when the unexplained edge pixels grow by this factor.
MAX_USE_COUNT = 30
MAX_UNEXPLAINED_GROWTH = 1.5


@dataclass
class CacheEntry:
    """The result of one scale search. Its two counts change only under the lock of its cache."""

    input_scale: float | None
    image_shape: tuple[int, ...]
    unexplained_count: int
    use_count: int = 0


class InputScaleCache:
    """Assumes that the objects keep their size, and checks that by the edges that the detections leave unexplained.

    It is thread-safe. A scale is verified against its own entry, even if another thread has replaced that entry.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry = CacheEntry(None, (), 0)

    def acquire_entry(self, image: np.ndarray) -> CacheEntry | None:
        """Record one use of the entry whose scale to try on `image`, or return None if a scale search is due."""
        with self._lock:
            entry = self._entry
            if entry.input_scale is None or entry.use_count >= MAX_USE_COUNT or image.shape != entry.image_shape:
                return None
            entry.use_count += 1
            return entry

    def verify_detections(self, entry: CacheEntry, image: np.ndarray, detections: Detections) -> bool:
        """Return whether the `detections` at the scale of `entry` explain `image` well enough."""
        unexplained_count = count_unexplained_edge_pixels(image, detections)
        with self._lock:
            if unexplained_count >= MAX_UNEXPLAINED_GROWTH * entry.unexplained_count + MIN_EDGE_PIXELS:
                return False
            entry.unexplained_count = min(entry.unexplained_count, unexplained_count)
            return True

    def store_search_result(self, image: np.ndarray, detections: Detections) -> None:
        """Cache the input scale of `detections`, which a scale search on `image` gave."""
        unexplained_count = count_unexplained_edge_pixels(image, detections)
        with self._lock:
            input_scale = self._entry.input_scale
            if len(detections):
                # A truncated object does not show the objects' size.
                input_scale = None if detections.is_truncated().all() else detections.input_scale
            elif unexplained_count < MIN_EDGE_PIXELS:
                input_scale = input_scale or detections.input_scale
            self._entry = CacheEntry(input_scale, image.shape, unexplained_count)
