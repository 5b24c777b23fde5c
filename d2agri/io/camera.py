"""Capture from local cameras and RTSP streams, on a thread that never waits for the consumer of the frames."""

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from enum import StrEnum, auto
from typing import NamedTuple, Self

import av
import cv2
import numpy as np

from d2agri.errors import InputError
from d2agri.io.camera_source import CameraFrame, CameraSource
from d2agri.io.deinterlacing import InterlaceDetector, upsample_field
from d2agri.io.rtsp import read_rtsp_frames
from d2agri.io.video import DEFAULT_FRAME_RATE
from d2agri.issues import Issue, IssueCode, format_issue

# A buffered frame is dropped at this age, unless it is the newest. The frame limit bounds the memory.
MAX_LATENCY_SECONDS = 0.25
MAX_BUFFERED_FRAMES = 64
# A camera is stalled after this time without a frame, or after this many frame periods if that is longer.
STALL_SECONDS = 2.0
STALL_FRAME_PERIODS = 3
OPEN_TIMEOUT_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 5.0
FIRST_FRAME_TIMEOUT_SECONDS = 20.0
RECONNECT_DELAY_SECONDS = 1.0
RELEASE_TIMEOUT_SECONDS = 0.5
POLL_INTERVAL_SECONDS = 0.05
# If frames are stamped on arrival, a delay below this is jitter and not a loss of frames.
ARRIVAL_JITTER_SECONDS = 0.25
# The frame period is the median of the latest intervals between frames.
FRAME_PERIOD_WINDOW = 31
MIN_INTERVAL_COUNT = 3
FRAME_RATE_TOLERANCE = 0.1


class CameraState(StrEnum):
    CONNECTING = auto()  # before the first frame
    STREAMING = auto()
    STALLED = auto()
    RECONNECTING = auto()
    FAILED = auto()
    CLOSED = auto()


_STATE_MESSAGES = {
    CameraState.STREAMING: "frames arrive again",
    CameraState.STALLED: "no frames arrive",
    CameraState.RECONNECTING: "the connection was lost; reconnecting",
}


class CameraStatus(NamedTuple):
    """A snapshot of a camera.

    Attributes:
        frame_age_seconds: the time since the last frame was captured, or None before the first.
        dropped_count: the frames that were discarded as too old, and an estimate of those that never arrived.
    """

    state: CameraState
    frame_age_seconds: float | None
    captured_count: int
    dropped_count: int
    reconnect_count: int


class Camera:
    """Captures frames from construction until `close`. Its methods are thread-safe, and only `read_frames` waits.

    An RTSP stream that has delivered a frame is reconnected indefinitely. A local camera is not, because its index
    may then belong to another device.

    Args:
        log_message: receives changes of the connection, and deviations from the settings, from `read_frames`.
    """

    def __init__(self, source: CameraSource, log_message: Callable[[str], None] = lambda message: None) -> None:
        self.source = source
        self._log_message = log_message
        self._condition = threading.Condition()
        self._close_event = threading.Event()
        self._buffer: deque[CameraFrame] = deque()
        self._error: Exception | None = None
        self._start_time = time.monotonic()
        self._close_time = math.inf
        self._last_capture_time: float | None = None
        self._resolution: tuple[int, int] | None = None
        self._intervals: deque[float] = deque(maxlen=FRAME_PERIOD_WINDOW)
        self._declared_period = 0.0
        self._is_reconnecting = False
        self._captured_count = 0
        self._dropped_count = 0
        self._reconnect_count = 0
        # A daemon, because a driver's read cannot be interrupted and must not prevent the process from exiting.
        self._thread = threading.Thread(target=self._run_capture_thread, name="camera", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
        self._thread.join(RELEASE_TIMEOUT_SECONDS)

    def close(self) -> None:
        """End the capture and `read_frames`, without waiting. The device is released when its current read returns."""
        self._close_time = min(self._close_time, time.monotonic())
        self._close_event.set()

    def get_status(self) -> CameraStatus:
        with self._condition:
            frame_age_seconds = None
            if self._last_capture_time is not None:
                frame_age_seconds = time.monotonic() - self._last_capture_time
            return CameraStatus(
                self._get_state(), frame_age_seconds, self._captured_count, self._dropped_count, self._reconnect_count
            )

    def get_issues(self) -> list[Issue]:
        """Return the current deviations from the settings, and an issue if the frames have ceased."""
        with self._condition:
            issues = self._compare_with_settings()
            if self._error is None and (self._is_reconnecting or self._is_stalled()):
                issues.append(Issue(IssueCode.CAMERA_STALLED))
            return issues

    def read_frames(self, stop_event: threading.Event) -> Iterator[CameraFrame]:
        """Yield the frames in order, until `stop_event` is set or the camera is closed, and then the buffered ones.

        Raises:
            InputError: the camera cannot be opened, has failed, or has changed its resolution.
        """
        logged_state = CameraState.STREAMING
        logged_codes = set()
        while True:
            if stop_event.is_set():
                self.close()
            with self._condition:
                is_ended = self._error is not None or self._close_event.is_set()
                if not self._buffer and not is_ended:
                    self._condition.wait(POLL_INTERVAL_SECONDS)
                self._drop_stale_frames()
                frame = self._buffer.popleft() if self._buffer else None
                state = self._get_state()
                issues = self._compare_with_settings()

            if state != logged_state and state in _STATE_MESSAGES:
                self._log_message(f"{self.source}: {_STATE_MESSAGES[state]}.")
                logged_state = state
            for issue in issues:
                if issue.code not in logged_codes:
                    self._log_message(f"{self.source}: {format_issue(issue)}.")
                    logged_codes.add(issue.code)

            if frame is not None:
                yield frame
            elif is_ended:
                break
            elif state == CameraState.CONNECTING and time.monotonic() - self._start_time > FIRST_FRAME_TIMEOUT_SECONDS:
                raise InputError(f"{self.source} cannot be opened (timed out).")
        if self._error is not None:
            raise self._error

    def _get_state(self) -> CameraState:
        if self._error is not None:
            return CameraState.FAILED
        if self._close_event.is_set():
            return CameraState.CLOSED
        if self._last_capture_time is None:
            return CameraState.CONNECTING
        if self._is_reconnecting:
            return CameraState.RECONNECTING
        return CameraState.STALLED if self._is_stalled() else CameraState.STREAMING

    def _is_stalled(self) -> bool:
        last_time = self._start_time if self._last_capture_time is None else self._last_capture_time
        elapsed_seconds = min(time.monotonic(), self._close_time) - last_time
        return elapsed_seconds > max(STALL_SECONDS, STALL_FRAME_PERIODS * self._get_frame_period())

    def _get_frame_period(self) -> float:
        """In low light, a camera is slower than it declares."""
        measured_period = statistics.median_low(self._intervals) if self._intervals else 0.0
        return max(measured_period, self._declared_period)

    def _compare_with_settings(self) -> list[Issue]:
        """Drivers accept settings that they do not apply, so the frames themselves are compared."""
        settings = self.source.settings
        issues = []
        if settings.resolution and self._resolution and self._resolution != settings.resolution:
            parameters = {
                "actual": _format_resolution(self._resolution),
                "requested": _format_resolution(settings.resolution),
            }
            issues.append(Issue(IssueCode.CAMERA_RESOLUTION_DIFFERS, parameters))
        if settings.frame_rate and len(self._intervals) == FRAME_PERIOD_WINDOW:
            # The mean is insensitive to jitter, and the median to gaps. Both must deviate.
            periods = [statistics.fmean(self._intervals), statistics.median(self._intervals)]
            if all(period and abs(period * settings.frame_rate - 1) > FRAME_RATE_TOLERANCE for period in periods):
                parameters = {"actual": f"{1 / periods[0]:.3g}", "requested": f"{settings.frame_rate:g}"}
                issues.append(Issue(IssueCode.CAMERA_RATE_DIFFERS, parameters))
        return issues

    def _drop_stale_frames(self) -> None:
        min_time = time.monotonic() - MAX_LATENCY_SECONDS
        buffer = self._buffer
        while len(buffer) > MAX_BUFFERED_FRAMES or (len(buffer) > 1 and buffer[0].monotonic_time < min_time):
            dropped_frame = buffer.popleft()
            buffer[0] = buffer[0]._replace(dropped_count=buffer[0].dropped_count + dropped_frame.dropped_count + 1)
            self._dropped_count += 1

    def _run_capture_thread(self) -> None:
        try:
            if isinstance(self.source.address, int):
                self._capture_device(self.source.address)
            else:
                self._capture_stream(self.source.address)
        except Exception as error:  # `read_frames` raises it
            with self._condition:
                if not self._close_event.is_set():
                    self._error = error
                self._condition.notify_all()

    def _capture_device(self, camera_index: int) -> None:
        settings = self.source.settings
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        capture = cv2.VideoCapture(camera_index)
        try:
            if not capture.isOpened():
                raise InputError(f"{self.source} cannot be opened.")
            if settings.resolution:
                capture.set(cv2.CAP_PROP_FRAME_WIDTH, settings.resolution[0])
                capture.set(cv2.CAP_PROP_FRAME_HEIGHT, settings.resolution[1])
            if settings.frame_rate:
                capture.set(cv2.CAP_PROP_FPS, settings.frame_rate)
            declared_rate = capture.get(cv2.CAP_PROP_FPS)
            self._declared_period = 1 / (declared_rate if declared_rate > 0 else DEFAULT_FRAME_RATE)
            interlace_detector = InterlaceDetector()
            while not self._close_event.is_set():
                success, pixels = capture.read()
                capture_time = time.monotonic()
                if not success:
                    raise InputError(f"{self.source} stopped delivering frames.")
                if interlace_detector.is_interlaced(pixels):
                    pixels = upsample_field(np.asarray(pixels)[::2], len(pixels))
                self._add_frame(pixels, capture_time)
        finally:
            capture.release()

    def _capture_stream(self, url: str) -> None:
        while True:
            reason = "the stream has no frames"
            try:
                with closing(read_rtsp_frames(url, OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)) as frames:
                    for frame in frames:
                        if self._close_event.is_set():
                            return
                        self._add_frame(frame.pixels, frame.capture_time, frame.interval)
            # FFmpeg's exception quotes the URL, so it must not become the context of another.
            except av.error.ExitError:
                reason = "timed out"
            except (OSError, av.FFmpegError) as error:
                reason = str(error.strerror)
            if not self._captured_count:
                raise InputError(f"{self.source} cannot be opened ({reason}).")
            self._is_reconnecting = True
            if self._close_event.wait(RECONNECT_DELAY_SECONDS):
                return

    def _add_frame(self, pixels: np.ndarray, capture_time: float, stream_interval: float | None = None) -> None:
        """Buffer a frame that was captured at `capture_time`, on the monotonic clock.

        Args:
            stream_interval: the seconds since the previous frame, if the camera's own timestamps give them.
        """
        resolution = (pixels.shape[1], pixels.shape[0])
        if self._resolution not in (None, resolution):
            raise InputError(
                f"{self.source} changed its resolution to {_format_resolution(resolution)}, which changes the scale."
            )
        with self._condition:
            if self._close_event.is_set():
                return
            lost_count = 0
            if self._last_capture_time is not None:
                interval = stream_interval or max(capture_time - self._last_capture_time, 0)
                lost_count = self._estimate_lost_count(interval, is_exact=stream_interval is not None)
                self._intervals.append(interval)

            unix_time = time.time() - (time.monotonic() - capture_time)
            self._buffer.append(CameraFrame(pixels, unix_time, capture_time, lost_count))
            self._resolution = resolution
            self._last_capture_time = capture_time
            self._captured_count += 1
            self._dropped_count += lost_count
            self._reconnect_count += self._is_reconnecting
            self._is_reconnecting = False
            self._drop_stale_frames()
            self._condition.notify_all()

    def _estimate_lost_count(self, interval: float, is_exact: bool) -> int:
        """Return the number of frames that are missing from `interval` seconds between two frames."""
        if is_exact and len(self._intervals) < MIN_INTERVAL_COUNT:
            return 0
        period = self._get_frame_period() or 1 / DEFAULT_FRAME_RATE
        jitter_seconds = 0 if is_exact else ARRIVAL_JITTER_SECONDS
        return round(interval / period) - 1 if interval > period + jitter_seconds else 0


def _format_resolution(resolution: tuple[int, int]) -> str:
    width, height = resolution
    return f"{width} x {height}"
