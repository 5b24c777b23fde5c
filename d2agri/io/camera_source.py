"""The address, settings and frames of a camera. A URL may contain a password, so only its host is ever shown."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from d2agri.errors import InputError

DEVICE_PATTERN = re.compile(r"(?:camera:|/dev/video)(?P<index>\d+)")
# `pathlib.Path` collapses the two slashes into one. A scheme of one letter is a Windows drive.
URL_PATTERN = re.compile(r"(?P<scheme>[a-z][a-z0-9+]+)(?:://|:/(?=.*@)|(?<=rtsp):/)(?P<remainder>.*)", re.I | re.S)
RESOLUTION_PATTERN = re.compile(r"(?P<width>[1-9]\d*)\s*x\s*(?P<height>[1-9]\d*)", re.IGNORECASE)


class CameraSettings(NamedTuple):
    """What is requested from a camera. None keeps the camera's default.

    Attributes:
        resolution: (width, height) in pixels.
        frame_rate: frames per second.
    """

    resolution: tuple[int, int] | None = None
    frame_rate: float | None = None


DEFAULT_CAMERA_SETTINGS = CameraSettings()


@dataclass(frozen=True)
class CameraSource:
    """A local camera or an RTSP stream. Its `str` and `repr` contain no credentials.

    Attributes:
        name: its name in the outputs.
        label: its name in messages.
        address: OpenCV's camera index, or the complete URL.
    """

    name: str
    label: str
    address: int | str = field(repr=False)
    settings: CameraSettings = DEFAULT_CAMERA_SETTINGS

    def __str__(self) -> str:
        return self.label


class CameraFrame(NamedTuple):
    """A captured frame.

    Attributes:
        pixels: (H, W, 3) uint8 BGR.
        time: when it was captured, in seconds since the Unix epoch.
        monotonic_time: the same instant on the clock of `time.monotonic`.
        dropped_count: the frames that were dropped between the previous frame and this one.
    """

    pixels: np.ndarray
    time: float
    monotonic_time: float
    dropped_count: int


def parse_camera_settings(resolution: str | None, frame_rate: float | None) -> CameraSettings:
    """Validate the values of `--camera-resolution`, such as "1280x720", and `--camera-fps`."""
    if frame_rate is not None and not 0 < frame_rate < math.inf:
        raise InputError(f"--camera-fps must be positive and finite, got {frame_rate}.")
    if resolution is None:
        return CameraSettings(frame_rate=frame_rate)
    match = RESOLUTION_PATTERN.fullmatch(resolution)
    if not match:
        raise InputError(f"--camera-resolution must have the form WIDTHxHEIGHT, such as 1280x720, got {resolution!r}.")
    return CameraSettings((int(match["width"]), int(match["height"])), frame_rate)


def parse_camera_source(argument: str, settings: CameraSettings = DEFAULT_CAMERA_SETTINGS) -> CameraSource | None:
    """Parse "camera:N", "/dev/videoN" or "rtsp://...". Return None if `argument` is a path.

    Raises:
        InputError: `argument` is a malformed URL, or one of another scheme. The message does not quote it.
    """
    device_match = DEVICE_PATTERN.fullmatch(argument)
    if device_match:
        index = int(device_match["index"])
        return CameraSource(f"camera{index}", f"camera:{index}", index, settings)

    url_match = URL_PATTERN.fullmatch(argument.strip())
    if not url_match:
        return None
    if url_match["scheme"].lower() != "rtsp":
        raise InputError(f"A camera's URL must start with rtsp://, got {url_match['scheme']}://.")
    url = f"rtsp://{url_match['remainder']}"
    host = _parse_host(url)
    if host is None:
        raise InputError(
            "A camera's URL must have the form rtsp://USER:PASSWORD@HOST:PORT/PATH. "
            "In the password and the path, write @ as %40; in the password, also / as %2F, ? as %3F and # as %23."
        )
    # Some cameras take the password in the path or the query, so neither is shown.
    name = re.sub(r"[^\w.-]+", "_", f"camera_{host}").rstrip("_")
    return CameraSource(name, f"rtsp://{host}", url, settings)


def _parse_host(url: str) -> str | None:
    """Return "HOST" or "HOST:PORT", or None if a part of the password could be mistaken for it."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # raises ValueError unless it is a number
    except ValueError:
        return None
    if not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        return None
    return parts.netloc.rpartition("@")[2]


def validate_camera_settings(settings: CameraSettings, has_camera: bool) -> None:
    """Raise InputError if there are settings, but no camera to apply them to."""
    if settings != DEFAULT_CAMERA_SETTINGS and not has_camera:
        raise InputError("--camera-resolution and --camera-fps require a camera, such as camera:0 or rtsp://HOST/PATH.")
