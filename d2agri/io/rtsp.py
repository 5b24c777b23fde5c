"""One connection to an RTSP stream."""

import math
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from d2agri.io.frame_conversion import FrameConverter

# A longer step between timestamps is a reset of the stream's clock, as the connection would have timed out.
MAX_TIMESTAMP_STEP_SECONDS = 10
# The maximum relative error of a stream's clock.
MAX_CLOCK_DRIFT = 0.001

# TCP loses no packets. The smallest probe size delivers the first frame at once, and not after seconds of analysis.
RTSP_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video", "probesize": "32", "fpsprobesize": "0"}


class RtspFrame(NamedTuple):
    """A decoded frame.

    Attributes:
        pixels: (H, W, 3) uint8 BGR.
        capture_time: on the clock of `time.monotonic`.
        interval: the seconds since the previous frame by the stream's timestamps, or None if they do not tell.
    """

    pixels: np.ndarray
    capture_time: float
    interval: float | None


def _decode_intact_frames(container: Any) -> Iterator[tuple[np.ndarray, float | None]]:
    """Yield each frame with its timestamp in seconds. A corrupt frame leaves a gap, and so counts as dropped."""
    if not container.streams.video or not container.streams.video[0].codec_context:
        return
    stream = container.streams.video[0]
    converter = FrameConverter(stream)
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.error.InvalidDataError:
            continue
        for frame in frames:
            if not frame.is_corrupt:
                yield converter.convert_frame(frame), frame.time


def read_rtsp_frames(url: str, open_timeout_seconds: float, read_timeout_seconds: float) -> Generator[RtspFrame]:
    """Yield the frames of one connection to `url`.

    The network delays frames by varying amounts. The stream's timestamps are therefore mapped to this computer's clock
    by the offset of the least delayed frame.

    Raises:
        OSError, av.FFmpegError: the connection failed. The exception quotes `url`, and so its password.
    """
    timeouts = (open_timeout_seconds, read_timeout_seconds)
    with av.open(url, format="rtsp", options=dict(RTSP_OPTIONS), timeout=timeouts) as container:
        clock_offset = math.inf
        previous_stream_time = -math.inf
        for pixels, stream_time in _decode_intact_frames(container):
            arrival_time = time.monotonic()
            if stream_time is None:
                previous_stream_time = -math.inf
                yield RtspFrame(pixels, arrival_time, None)
                continue
            # The offset may grow by the drift. After a timestamp that does not increase, it is measured again.
            elapsed_seconds = stream_time - previous_stream_time
            clock_offset += MAX_CLOCK_DRIFT * elapsed_seconds if elapsed_seconds > 0 else math.inf
            clock_offset = min(clock_offset, arrival_time - stream_time)
            previous_stream_time = stream_time
            interval = elapsed_seconds if 0 < elapsed_seconds < MAX_TIMESTAMP_STEP_SECONDS else None
            yield RtspFrame(pixels, stream_time + clock_offset, interval)
