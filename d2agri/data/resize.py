"""The size to which an image is resized for a model."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ResizeShortestEdge:
    """Computes output sizes by the rule of Detectron2's augmentation of the same name.

    Attributes:
        short_edge_length: the target length of the shorter edge, in pixels.
        max_size: the maximum length of the longer edge, in pixels. It takes precedence over `short_edge_length`.
        stretch: whether to resize to `max_size` x `max_size` instead, ignoring the aspect ratio.
    """

    short_edge_length: int
    max_size: int
    stretch: bool = False

    @classmethod
    def from_config(cls, cfg: Any) -> ResizeShortestEdge:
        """Build the test-time transform from `cfg.INPUT`."""
        return cls(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.STRETCH)

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        """Return the resized (height, width) of an image of `height` x `width` pixels."""
        if self.stretch:
            return self.max_size, self.max_size
        short_edge_scale = self.short_edge_length / min(height, width)
        max_scale = self.max_size / max(height, width)
        return scale_image_size(height, width, min(short_edge_scale, max_scale))

    def compute_scale(self, height: int, width: int) -> float:
        """Return the geometric mean of the horizontal and vertical scale factors for an image of this size."""
        resized_height, resized_width = self(height, width)
        return (resized_height * resized_width / (height * width)) ** 0.5


def scale_image_size(height: int, width: int, scale: float) -> tuple[int, int]:
    """Return (height, width) multiplied by `scale`, rounded, and at least 1."""
    return max(round(height * scale), 1), max(round(width * scale), 1)
