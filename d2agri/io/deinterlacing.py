"""Detection and removal of interlacing, in which a frame's even and odd rows (its fields) show different instants."""

import math

import cv2
import numpy as np

# Combing is searched for in at most this many evenly spaced columns.
MAX_ANALYSIS_COLUMNS = 200
# In gray levels, between the fields of a frame and between two analyzed frames.
MIN_COMB_CONTRAST = 16
MIN_COMB_PIXELS = 6
# Noise alternates along rows as often as along columns. Combing must be this many times more frequent.
MIN_COMB_TO_NOISE_RATIO = 4
# After a frame without combing, this many frames are not analyzed, which keeps progressive video fast.
SKIPPED_FRAME_COUNT = 4
# After this many combed frames, all further frames are treated as interlaced.
SUFFICIENT_COMBED_FRAMES = 3


class InterlaceDetector:
    """Recognizes an interlaced video that is not marked as such, by the combing at the edges of moving objects."""

    def __init__(self) -> None:
        self._previous_samples: np.ndarray | None = None
        self._combed_frame_count = 0
        self._remaining_skip_count = 0

    def is_interlaced(self, frame: np.ndarray) -> bool:
        """Analyze the next (H, W, 3) BGR frame of the video."""
        if self._combed_frame_count >= SUFFICIENT_COMBED_FRAMES:
            return True
        if self._remaining_skip_count:
            self._remaining_skip_count -= 1
            return False
        if self._has_combing(frame):
            self._combed_frame_count += 1
            return True
        self._remaining_skip_count = SKIPPED_FRAME_COUNT
        return False

    def _has_combing(self, frame: np.ndarray) -> bool:
        height, width = frame.shape[:2]
        column_count = width // math.ceil(width / MAX_ANALYSIS_COLUMNS)
        columns = cv2.resize(frame, (column_count, height), interpolation=cv2.INTER_NEAREST)
        samples = cv2.cvtColor(columns, cv2.COLOR_BGR2GRAY)
        previous_samples = self._previous_samples
        self._previous_samples = samples
        # Static stripes are a part of the scene. In the first frame, they cannot be told from combing.
        has_changed = np.ones(samples.shape, bool)
        if previous_samples is not None and previous_samples.shape == samples.shape:
            has_changed = cv2.absdiff(samples, previous_samples) > MIN_COMB_CONTRAST

        comb_count = _count_comb_pixels(samples, has_changed)
        if comb_count < MIN_COMB_PIXELS:
            return False
        noise_count = _count_comb_pixels(cv2.transpose(samples), has_changed.T)
        return comb_count >= MIN_COMB_PIXELS + MIN_COMB_TO_NOISE_RATIO * noise_count


def _count_comb_pixels(samples: np.ndarray, has_changed: np.ndarray) -> int:
    """Count the pixels where five rows alternate between two gray levels, and where `has_changed` is set."""
    if len(samples) < 5:
        return 0
    between_fields = cv2.absdiff(samples[:-3], samples[1:-2])
    within_field = cv2.absdiff(samples[:-2], samples[2:])
    texture = cv2.addWeighted(within_field[:-1], 2, within_field[1:], 2, MIN_COMB_CONTRAST)
    is_alternating = between_fields > texture
    return int(np.count_nonzero(is_alternating[:-1] & is_alternating[1:] & (has_changed[2:-2] | has_changed[1:-3])))


def upsample_field(field: np.ndarray, height: int) -> np.ndarray:
    """Interpolate the (ceil(height / 2), W, 3) even rows of a frame to `height` rows.

    One field shows a single instant, so the result does not depend on the field order.
    """
    field_height, width = field.shape[:2]
    return cv2.resize(field, (width, 2 * field_height), interpolation=cv2.INTER_CUBIC)[:height]
