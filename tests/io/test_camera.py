"""Capture from a mock device with a simulated clock, and from an RTSP server on loopback."""

import threading
import traceback
from itertools import islice
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from d2agri import InputError
from d2agri.io import camera as camera_module
from d2agri.io.camera import Camera
from d2agri.io.camera_source import CameraSettings, parse_camera_settings, parse_camera_source
from d2agri.issues import format_issues
from tests.io.camera_doubles import MockCapture, RtspServer, wait_until

PASSWORD = "hunter2"
UNIX_START_TIME = 1_000_000


def make_frame(gray_level, width=64):
    return np.full((48, width, 3), gray_level, np.uint8)


@pytest.fixture
def device(monkeypatch):
    """A mock camera:0. Time passes only in `capture_frames`, or by changing `seconds`."""
    device = SimpleNamespace(capture=MockCapture(), seconds=0.0)
    clock = SimpleNamespace(monotonic=lambda: device.seconds, time=lambda: UNIX_START_TIME + device.seconds)
    monkeypatch.setattr(camera_module, "time", clock)
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: device.capture)

    def capture_frames(camera, frame_count, period=0.04):
        for _ in range(frame_count):
            captured_count = camera.get_status().captured_count
            device.seconds += period
            device.capture.frames.put(make_frame(captured_count))
            wait_until(lambda count=captured_count: camera.get_status().captured_count > count)

    device.capture_frames = capture_frames
    yield device
    device.capture.frames.put(None)


def read_remaining_frames(camera):
    camera.close()
    return list(camera.read_frames(threading.Event()))


def test_read_frames_drops_and_counts_stale_frames_and_keeps_capture_times(device):
    camera = Camera(parse_camera_source("camera:0"))
    device.capture_frames(camera, 20)
    device.seconds += 0.1

    frames = read_remaining_frames(camera)

    assert [frame.pixels[0, 0, 0] for frame in frames] == [16, 17, 18, 19]
    assert [frame.time - UNIX_START_TIME for frame in frames] == pytest.approx([0.68, 0.72, 0.76, 0.8])
    assert [frame.dropped_count for frame in frames] == [16, 0, 0, 0]
    assert camera.get_status().dropped_count == 16


def test_get_status_reports_stall_and_counts_the_frames_that_never_arrived(device):
    camera = Camera(parse_camera_source("camera:0"))
    assert camera.get_status() == ("connecting", None, 0, 0, 0)
    device.capture_frames(camera, 1)

    device.seconds += 3
    assert camera.get_status() == ("stalled", pytest.approx(3), 1, 0, 0)
    assert [issue.code for issue in camera.get_issues()] == ["camera_stalled"]

    device.capture_frames(camera, 1)
    assert camera.get_status() == ("streaming", 0, 2, 75 + 1, 0)
    assert camera.get_issues() == []


def test_close_returns_while_read_blocks_and_releases_device_later(device):
    camera = Camera(parse_camera_source("camera:0"))
    device.capture_frames(camera, 1)

    assert len(read_remaining_frames(camera)) == 1

    device.capture.frames.put(make_frame(0))
    wait_until(lambda: device.capture.is_released)
    assert camera.get_status().state == "closed"


@pytest.mark.parametrize(("next_frame", "message"), [(None, "stopped delivering"), (make_frame(0, 32), "to 32 x 48")])
def test_read_frames_raises_after_last_frame_of_failed_device(device, next_frame, message):
    camera = Camera(parse_camera_source("camera:0"))
    device.capture_frames(camera, 2)
    device.capture.frames.put(next_frame)
    frames = camera.read_frames(threading.Event())

    assert len(list(islice(frames, 2))) == 2
    with pytest.raises(InputError, match=message):
        next(frames)
    assert camera.get_status().state == "failed"


@pytest.mark.parametrize(
    ("resolution", "frame_rate", "expected_problem"),
    [
        ("64x48", 25, None),
        ("640x480", 25, "the camera delivers 64 x 48 px instead of the requested 640 x 480"),
        ("64x48", 60, "the camera delivers 25 frames per second instead of 60"),
    ],
)
def test_get_issues_compares_frames_with_requested_settings(device, resolution, frame_rate, expected_problem):
    settings = parse_camera_settings(resolution, frame_rate)
    messages = []
    camera = Camera(parse_camera_source("camera:0", settings), messages.append)
    device.capture_frames(camera, 32)

    read_remaining_frames(camera)

    assert device.capture.properties == {
        cv2.CAP_PROP_FRAME_WIDTH: settings.resolution[0],
        cv2.CAP_PROP_FRAME_HEIGHT: settings.resolution[1],
        cv2.CAP_PROP_FPS: frame_rate,
    }
    assert format_issues(camera.get_issues()) == expected_problem
    assert messages == ([f"camera:0: {expected_problem}."] if expected_problem else [])


@pytest.mark.parametrize(("resolution", "frame_rate"), [("720p", None), ("0x0", None), (None, 0), (None, np.nan)])
def test_parse_camera_settings_rejects_invalid_values(resolution, frame_rate):
    with pytest.raises(InputError, match="--camera-"):
        parse_camera_settings(resolution, frame_rate)


@pytest.mark.parametrize(
    "url",
    [
        f"rtsp://admin:{PASSWORD}@127.0.0.1:554/live",
        f"RTSP:/admin:a@{PASSWORD}@127.0.0.1:554",
        f"rtsp://127.0.0.1:554/user=admin&password={PASSWORD}?key={PASSWORD}",
    ],
)
def test_parse_camera_source_shows_only_the_host(url):
    source = parse_camera_source(url, CameraSettings())

    assert source.name == "camera_127.0.0.1_554"
    assert str(source) == "rtsp://127.0.0.1:554"
    assert PASSWORD not in repr(source)


@pytest.mark.parametrize(
    "url",
    [
        f"rtsp://admin:12/{PASSWORD}@127.0.0.1/live",
        f"rtsp://admin:a@{PASSWORD}#b@127.0.0.1/live",
        f"rtsp://admin:{PASSWORD}",
        f"rtps://admin:{PASSWORD}@127.0.0.1/live",
    ],
)
def test_parse_camera_source_rejects_malformed_url_without_quoting_it(url):
    with pytest.raises(InputError, match="A camera's URL") as error_info:
        parse_camera_source(url)

    assert PASSWORD not in "".join(traceback.format_exception(error_info.value))


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(camera_module, "RECONNECT_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(camera_module, "MAX_LATENCY_SECONDS", 1000)


@pytest.mark.parametrize("failure", ["disconnection", "silence"])
def test_read_frames_reconnects_to_rtsp_stream(short_timeouts, monkeypatch, failure):
    if failure == "silence":
        monkeypatch.setattr(camera_module, "READ_TIMEOUT_SECONDS", 0.5)
    connections = [[make_frame(50)] * 8, [make_frame(200)] * 8]
    with RtspServer(f"admin:{PASSWORD}/@", connections) as server:
        if failure == "disconnection":
            server.disconnect_event.set()

        with Camera(parse_camera_source(f"rtsp://admin:{PASSWORD}%2F%40@{server.host}/live")) as camera:
            gray_levels = []
            for frame in camera.read_frames(threading.Event()):
                gray_levels.append(round(frame.pixels.mean(), -1))
                if gray_levels[-1] == 200:
                    break
            status = camera.get_status()

    assert gray_levels[:7] == [50] * 7
    assert status.reconnect_count == 1


def test_read_frames_counts_frames_that_rtsp_timestamps_skip(short_timeouts):
    frames = [make_frame(50)] * 6 + [None] * 3 + [make_frame(200)] * 4
    with RtspServer("a:b", [frames]) as server, Camera(parse_camera_source(f"rtsp://a:b@{server.host}")) as camera:
        actual = list(islice(camera.read_frames(threading.Event()), 8))

    assert [frame.dropped_count for frame in actual] == [0] * 6 + [3, 0]


@pytest.mark.parametrize(("password", "reason"), [(f"{PASSWORD}x", "401"), (PASSWORD, "timed out")])
def test_read_frames_reports_failed_rtsp_connection_without_password(monkeypatch, capfd, password, reason):
    monkeypatch.setattr(camera_module, "OPEN_TIMEOUT_SECONDS", 5 if reason == "401" else 0.3)
    monkeypatch.setattr(camera_module, "READ_TIMEOUT_SECONDS", 0.1)
    with RtspServer(f"admin:{PASSWORD}", connections=[]) as server:
        source = parse_camera_source(f"rtsp://admin:{password}@{server.host}/live")
        with Camera(source) as camera, pytest.raises(InputError, match=f"{server.host} .*{reason}") as error_info:
            next(camera.read_frames(threading.Event()))

    assert PASSWORD not in "".join([*traceback.format_exception(error_info.value), *capfd.readouterr()])
