from fractions import Fraction

import av
import numpy as np
import pytest

from d2agri import InputError
from d2agri.io.video import open_video

CODEC_BY_SUFFIX = {
    ".mp4": "libx264",
    ".mkv": "libx264",
    ".ts": "libx264",
    ".avi": "mpeg4",
    ".webm": "libvpx",
    ".mpg": "mpeg2video",
    ".wmv": "wmv2",
    ".flv": "flv",
}
FRAME_COUNT = 50
FRAME_RATE = 25
AUDIO_SAMPLE_RATE = 8000


def write_video(path, first_timestamp=0, pixel_aspect_ratio=1, audio_seconds=0):
    """Write `FRAME_COUNT` frames of noise. Those with negative timestamps are stored, but hidden by an edit list."""
    rng = np.random.default_rng(0)
    container_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=container_options) as container:
        stream = container.add_stream(CODEC_BY_SUFFIX[path.suffix], FRAME_RATE, {"g": "10"}, width=96, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect_ratio)
        if audio_seconds:
            add_silent_audio(container, audio_seconds)
        for timestamp in range(first_timestamp, first_timestamp + FRAME_COUNT):
            frame = av.VideoFrame.from_ndarray(rng.integers(0, 255, (64, 96, 3), np.uint8), format="bgr24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def add_silent_audio(container, seconds):
    stream = container.add_stream("aac", AUDIO_SAMPLE_RATE)
    frame = av.AudioFrame.from_ndarray(np.zeros((1, AUDIO_SAMPLE_RATE * seconds), np.float32), "fltp", "mono")
    frame.rate = AUDIO_SAMPLE_RATE
    frame.pts = 0
    container.mux(stream.encode(frame) + stream.encode())


def read_frames(path):
    with open_video(path) as video:
        return [frame.pixels for frame in video.frames]


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_open_video_reads_complete_file_and_rejects_truncated_one(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_video(path)
    assert len(read_frames(path)) == FRAME_COUNT

    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 6 // 10])
    with pytest.raises(InputError, match=rf"a\{suffix}: truncated"):
        read_frames(path)


def test_open_video_accepts_file_trimmed_by_edit_list(tmp_path):
    write_video(tmp_path / "a.mp4", first_timestamp=-25)

    assert len(read_frames(tmp_path / "a.mp4")) == FRAME_COUNT - 25


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv"])
def test_open_video_accepts_audio_longer_than_video(tmp_path, file_name):
    write_video(tmp_path / file_name, audio_seconds=4)

    assert len(read_frames(tmp_path / file_name)) == FRAME_COUNT


def test_open_video_resizes_to_square_pixels(tmp_path):
    write_video(tmp_path / "a.mp4", pixel_aspect_ratio=Fraction(4, 3))

    assert read_frames(tmp_path / "a.mp4")[0].shape == (64, 128, 3)
