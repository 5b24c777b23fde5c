"""Conversion of decoded PyAV frames to the image that a player displays."""

from typing import Any

import cv2
import numpy as np
from av.filter import Graph

from d2agri.io.deinterlacing import InterlaceDetector, upsample_field


class FrameConverter:
    """Converts the consecutive frames of a PyAV video `stream`."""

    def __init__(self, stream: Any) -> None:
        self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self._interlace_detector = InterlaceDetector()

    def convert_frame(self, frame: Any) -> np.ndarray:
        """Return (H, W, 3) uint8 BGR: deinterlaced, with square pixels, and rotated and mirrored as the file says."""
        pixels = None if frame.interlaced_frame else frame.to_ndarray(format="bgr24")
        if pixels is None or self._interlace_detector.is_interlaced(pixels):
            pixels = upsample_field(_extract_top_field(frame).to_ndarray(format="bgr24"), frame.height)
        if self._pixel_aspect_ratio != 1:
            pixels = cv2.resize(pixels, (round(frame.width * self._pixel_aspect_ratio), frame.height))
        display_matrix = frame.side_data.get("DISPLAYMATRIX")
        if display_matrix is not None:
            pixels = _apply_display_matrix(pixels, np.frombuffer(display_matrix, np.int32).reshape(3, 3))
        return np.ascontiguousarray(pixels)


def _extract_top_field(frame: Any) -> Any:
    """Select the rows before the conversion to BGR, as the subsampled chroma rows alternate between the fields too."""
    graph = Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply the nearest of the eight axis-aligned orientations. The (3, 3) `matrix` maps the row vector (x, y, 1)."""
    x_sign, y_sign = matrix[0, 0], matrix[1, 1]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels = pixels.swapaxes(0, 1)
        x_sign, y_sign = matrix[1, 0], matrix[0, 1]
    if x_sign < 0:
        pixels = pixels[:, ::-1]
    if y_sign < 0:
        pixels = pixels[::-1]
    return pixels
