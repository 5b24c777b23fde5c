"""Container features: the display rotation that phones write, and fragments that survive a kill."""

from fractions import Fraction

import av
import numpy as np

from d2agri.io.video import VideoWriter, open_video


def test_open_video_applies_display_rotation(tmp_path):
    stored_frame = np.zeros((32, 64, 3), np.uint8)
    stored_frame[:, :16] = 255
    with av.open(tmp_path / "phone.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=32)
        stream.set_display_rotation(-90)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(stored_frame, format="bgr24")) + stream.encode())

    with open_video(tmp_path / "phone.mp4") as video:
        (actual,) = [frame.pixels for frame in video.frames]

    assert actual.shape == (64, 32, 3)
    assert actual[:12].min() > 200


def test_video_writer_output_is_readable_before_close(tmp_path):
    writer = VideoWriter(tmp_path / "live.mp4", Fraction(30))
    for gray_level in range(100):
        writer.write(np.full((64, 64, 3), gray_level, np.uint8))
    (tmp_path / "killed.mp4").write_bytes((tmp_path / "live.mp4").read_bytes())
    writer.close()

    with open_video(tmp_path / "killed.mp4") as video:
        assert sum(1 for _ in video.frames) >= 60
