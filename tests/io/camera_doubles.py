"""Stand-ins for cameras: a mock `cv2.VideoCapture`, and an RTSP server on loopback."""

import base64
import math
import queue
import socketserver
import struct
import threading
import time
from contextlib import suppress

import av
import cv2
import numpy as np

from d2agri.io.camera import Camera

RTP_CLOCK_RATE = 90000
RTP_PAYLOAD_TYPE = 96
SESSION_DESCRIPTION = "v=0\r\ns=test\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


def wait_until(predicate, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, "The condition was not met."
        time.sleep(0.002)


def synchronize_cameras(monkeypatch):
    """Make each `Camera` capture a frame only after the previous one has been processed, so that none is dropped."""
    add_frame = Camera._add_frame
    read_frames = Camera.read_frames
    processed_counts = {}

    def add_frame_and_wait(camera, pixels, capture_time):
        add_frame(camera, pixels, capture_time)
        captured_count = camera.get_status().captured_count
        wait_until(lambda: processed_counts.get(camera) == captured_count or camera.get_status().state == "closed")

    def read_and_count_frames(camera, stop_event):
        for frame_count, frame in enumerate(read_frames(camera, stop_event), 1):
            yield frame
            if not stop_event.is_set():
                processed_counts[camera] = frame_count

    monkeypatch.setattr("d2agri.io.camera.ARRIVAL_JITTER_SECONDS", math.inf)
    monkeypatch.setattr("d2agri.io.camera.STALL_SECONDS", math.inf)
    monkeypatch.setattr(Camera, "_add_frame", add_frame_and_wait)
    monkeypatch.setattr(Camera, "read_frames", read_and_count_frames)


class MockCapture:
    """A `cv2.VideoCapture` whose `read` blocks until a frame is put into `frames`. None makes the read fail."""

    def __init__(self):
        self.frames = queue.Queue()
        self.properties = {}
        self.is_released = False

    def isOpened(self):
        return True

    def set(self, property_id, value):
        self.properties[property_id] = value

    def get(self, property_id):
        return self.properties.get(property_id, 25 if property_id == cv2.CAP_PROP_FPS else 0)

    def read(self):
        frame = self.frames.get()
        return frame is not None, frame

    def release(self):
        self.is_released = True


class RtspServer(socketserver.ThreadingTCPServer):
    """Serves H.264 over RTSP's interleaved TCP transport, with basic authentication.

    Args:
        credentials: "USER:PASSWORD".
        connections: the BGR frames that each connection sends. It then stays silent until `disconnect_event` is set.
    """

    daemon_threads = True

    def __init__(self, credentials, connections, frame_rate=25):
        super().__init__(("127.0.0.1", 0), _RtspHandler)
        self.authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self.connections = iter(connections)
        self.frame_rate = frame_rate
        self.disconnect_event = threading.Event()
        self.host = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception_info):
        self.disconnect_event.set()
        self.shutdown()
        self.server_close()


class _RtspHandler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            while request_line := self.rfile.readline().decode():
                headers = dict(line.decode().strip().split(": ", 1) for line in iter(self.rfile.readline, b"\r\n"))
                if headers.get("Authorization") != self.server.authorization:
                    self.send_response(headers, "401 Unauthorized", ['WWW-Authenticate: Basic realm="test"'])
                    continue
                body = SESSION_DESCRIPTION if request_line.startswith("DESCRIBE") else ""
                self.send_response(headers, "200 OK", ["Session: 1", "Transport: RTP/AVP/TCP;interleaved=0-1"], body)
                if request_line.startswith("PLAY"):
                    self.send_frames(next(self.server.connections, []))
                    self.server.disconnect_event.wait()
                    return

    def send_response(self, request_headers, status, headers, body=""):
        lines = [f"RTSP/1.0 {status}", f"CSeq: {request_headers['CSeq']}", f"Content-Length: {len(body)}", *headers]
        self.wfile.write("\r\n".join([*lines, "", body]).encode())

    def send_frames(self, frames):
        encoder = av.CodecContext.create("libx264", "w")
        encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "threads": "1"}
        encoder.pix_fmt = "yuv420p"
        sequence_number = 0
        for frame_index, frame in enumerate(frames):
            if frame is None:  # the camera skips it
                continue
            if not encoder.is_open:
                encoder.height, encoder.width = frame.shape[:2]
            (packet,) = encoder.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="bgr24"))
            nal_units = [unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:]]
            timestamp = (frame_index + 1) * RTP_CLOCK_RATE // self.server.frame_rate
            for unit_count, nal_unit in enumerate(nal_units, 1):
                marker_bit = 0x80 if unit_count == len(nal_units) else 0
                sequence_number += 1
                header = struct.pack("!BBHII", 0x80, marker_bit | RTP_PAYLOAD_TYPE, sequence_number, timestamp, 1)
                self.wfile.write(b"$\0" + struct.pack("!H", len(header) + len(nal_unit)) + header + nal_unit)
