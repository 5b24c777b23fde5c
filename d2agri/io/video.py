"""Frame input from video files, and H.264 output."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from d2agri.errors import InputError
from d2agri.io.frame_conversion import FrameConverter

DEFAULT_FRAME_RATE = 30

# Tolerances for the duration that a container declares. Some muxers count a frame or two that they never store, and
# some include the delay of the audio codec.
MISSING_FRAME_TOLERANCE = 2.5
AUDIO_DELAY_TOLERANCE_SECONDS = 0.2

FRAGMENTED_MP4_OPTIONS = {"movflags": "frag_keyframe+empty_moov+default_base_moof", "flush_packets": "1"}
H264_OPTIONS = {"preset": "ultrafast", "crf": "26", "g": "30", "threads": "1"}
MAX_FRAME_RATE_DENOMINATOR = 1001  # NTSC's rate is 30000/1001.
OUTPUT_TIME_BASE = Fraction(1, 90000)


class VideoFrame(NamedTuple):
    """A frame of a video file.

    Attributes:
        pixels: (H, W, 3) uint8 BGR, as a player displays it.
        time: its timestamp, in seconds after that of the first frame.
        interval: the time since the previous frame, in nominal frame periods. It is at least 1, because timestamps
            that follow each other more closely come from a recorder's jitter.
    """

    pixels: np.ndarray
    time: float
    interval: float


@dataclass(frozen=True)
class VideoStream:
    """An open video file.

    Attributes:
        frames: if the file is truncated or corrupt, iteration raises `InputError` after the last readable frame.
        frame_rate: the nominal frames per second. The actual rate may vary.
        frame_count: the number of frames, if the container declares it.
    """

    frames: Iterator[VideoFrame]
    frame_rate: Fraction
    frame_count: int | None


@contextmanager
def open_video(path: Path) -> Iterator[VideoStream]:
    """Open the first video stream of the file at `path`.

    Raises:
        InputError: the file cannot be opened, or has no decodable video stream.
    """
    with ExitStack() as stack:
        try:
            if path.stat().st_size == 0:
                raise InputError(f"{path}: the file is empty.")
            # With a file object and no allowed protocol, FFmpeg cannot follow a playlist entry or URL in the file.
            file = stack.enter_context(path.open("rb"))
            container = stack.enter_context(av.open(file, "r", options={"protocol_whitelist": "none"}))
        except (OSError, av.FFmpegError) as error:
            raise InputError(f"{path}: truncated, or not a supported video format ({error.strerror}).") from error
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise InputError(f"{path}: contains no decodable video stream.")

        stream = container.streams.video[0]
        frame_rate = Fraction(float(stream.guessed_rate or DEFAULT_FRAME_RATE))
        yield VideoStream(_read_video_frames(path, container, frame_rate), frame_rate, stream.frames or None)


def _read_video_frames(path: Path, container: Any, frame_rate: Fraction) -> Iterator[VideoFrame]:
    stream = container.streams.video[0]
    converter = FrameConverter(stream)
    frame_period = float(1 / frame_rate)
    previous_time = -frame_period
    time_offset = None
    try:
        for frame in _decode_and_validate_frames(path, container):
            time = previous_time + frame_period
            # AVI stores only the times of decoding, from which FFmpeg guesses wrong ones for the first B-frames.
            timestamp = frame.dts if container.format.name == "avi" else frame.best_effort_timestamp
            if timestamp is not None:
                stream_time = float(timestamp * stream.time_base)
                # Timestamps restart where recordings were concatenated.
                if time_offset is None or stream_time + time_offset < previous_time:
                    time_offset = time - stream_time
                time = stream_time + time_offset
            interval = (time - previous_time) / frame_period
            # Timestamps are rounded to the time base, such as Matroska's milliseconds.
            if abs(interval - round(interval)) * frame_period <= stream.time_base:
                interval = round(interval)
            yield VideoFrame(converter.convert_frame(frame), time, max(interval, 1))
            previous_time = time
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"{path}: truncated or corrupt ({error.strerror}).") from error


def _decode_and_validate_frames(path: Path, container: Any) -> Iterator[Any]:
    """Yield all decodable PyAV frames, then raise `InputError` if the file was incomplete.

    A truncated file ends before its declared duration or, in a container that declares none, within a frame.
    """
    stream = container.streams.video[0]
    frame_count = 0
    corrupt_frame_count = 0
    stored_seconds = 0.0
    for packet in container.demux():
        # The declared duration covers all streams, so audio packets count too.
        stored_seconds = max(stored_seconds, _get_packet_end_seconds(packet))
        if packet.stream.index != stream.index:
            continue
        try:
            frames = packet.decode()
        except av.error.InvalidDataError:
            corrupt_frame_count += 1
            continue
        for frame in frames:
            frame_count += 1
            if frame.is_corrupt or packet.is_corrupt:
                corrupt_frame_count += 1
            yield frame

    tolerance_seconds = MISSING_FRAME_TOLERANCE / float(stream.average_rate or DEFAULT_FRAME_RATE)
    if container.streams.audio:
        tolerance_seconds += AUDIO_DELAY_TOLERANCE_SECONDS
    declared_seconds = _get_declared_seconds(container)
    if stored_seconds < declared_seconds - tolerance_seconds:
        raise InputError(f"{path}: truncated after {stored_seconds:.1f} of {declared_seconds:.1f} seconds.")
    if corrupt_frame_count:
        raise InputError(f"{path}: truncated or corrupt in {corrupt_frame_count} of {frame_count} frames.")
    if not frame_count:
        raise InputError(f"{path}: contains no frames.")


def _get_packet_end_seconds(packet: Any) -> float:
    """Return the time at which `packet` ends, or 0 if it has no timestamp."""
    start_timestamp = packet.dts if packet.pts is None else packet.pts
    if start_timestamp is None:
        return 0.0
    return float((start_timestamp + (packet.duration or 0)) * packet.time_base)


def _get_declared_seconds(container: Any) -> float:
    """Return the duration in the header of `container`, or 0 if there is none."""
    if container.format.name == "avi":
        # FFmpeg scales an AVI's duration to the actual file size, which hides truncation.
        stream = container.streams.video[0]
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / av.time_base


class VideoWriter:
    """Writes H.264, which browsers can play, as a fragmented MP4, which stays playable if it is truncated.

    Args:
        path: the output file. It is created at the first frame.
        frame_rate: the nominal frames per second.
    """

    def __init__(self, path: Path, frame_rate: Fraction) -> None:
        self.path = path
        self.frame_rate = frame_rate
        self._container: Any = None
        self._stream: Any = None
        self._frame_count = 0
        self._last_timestamp = -1

    def write(self, frame: np.ndarray, time: float | None = None) -> None:
        """Append an (H, W, 3) uint8 BGR frame. The first frame sets the size of the video.

        Args:
            time: in seconds since the first frame. By default, it follows from the frame rate.
        """
        if self._container is None:
            self._open_container(*frame.shape[:2])
        if time is None:
            time = float(self._frame_count / self.frame_rate)
        self._frame_count += 1
        self._last_timestamp = max(round(time / OUTPUT_TIME_BASE), self._last_timestamp + 1)
        video_frame = av.VideoFrame.from_ndarray(frame, format="bgr24")
        video_frame.time_base = OUTPUT_TIME_BASE
        video_frame.pts = self._last_timestamp
        self._container.mux(self._stream.encode(video_frame))

    def close(self) -> None:
        """Flush the encoder and close the file."""
        if self._container is not None:
            self._container.mux(self._stream.encode())
            self._container.close()

    def _open_container(self, height: int, width: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(self.path, "w", options=dict(FRAGMENTED_MP4_OPTIONS))
        frame_rate = self.frame_rate.limit_denominator(MAX_FRAME_RATE_DENOMINATOR)
        # Chroma subsampling requires even dimensions.
        self._stream = self._container.add_stream(
            "libx264", frame_rate, dict(H264_OPTIONS), height=height + height % 2, width=width + width % 2
        )
        self._stream.codec_context.time_base = OUTPUT_TIME_BASE
