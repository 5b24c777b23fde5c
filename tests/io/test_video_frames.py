"""Video as it is saved: interlaced, with a variable frame rate, or with a display matrix."""

from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from d2agri.io.deinterlacing import InterlaceDetector
from d2agri.io.video import VideoWriter, open_video

HEIGHT = 96
WIDTH = 160
DISC_RADIUS = 15


def write_video(path, frames, timestamps=None, options=None, orientation=None):
    """Write BGR frames with `timestamps` in thirtieths of a second."""
    height, width = frames[0].shape[:2]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "15", **(options or {})}, width=width, height=height)
        if orientation:
            stream.set_display_rotation(**orientation)
        for timestamp, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_frames(path):
    with open_video(path) as video:
        return list(video.frames)


def draw_disc(center):
    frame = np.full((HEIGHT, WIDTH, 3), 40, np.uint8)
    return cv2.circle(frame, np.add((25, 20), center).tolist(), DISC_RADIUS, (120, 190, 220), cv2.FILLED)


@pytest.mark.parametrize("x264_flag", ["tff=1", "bff=1", "interlaced=0"])
@pytest.mark.parametrize("later_field_row", [0, 1])
@pytest.mark.parametrize("field_displacement", [(6, 0), (0, 6)])
def test_open_video_shows_one_instant_of_interlaced_video(tmp_path, x264_flag, later_field_row, field_displacement):
    """The flag may be right, name the other field order, or be missing."""
    frames = []
    for frame_index in range(4):
        frame = draw_disc(np.multiply(field_displacement, 2 * frame_index))
        later_frame = draw_disc(np.multiply(field_displacement, 2 * frame_index + 1))
        frame[later_field_row::2] = later_frame[later_field_row::2]
        frames.append(frame)
    write_video(tmp_path / "a.mp4", frames, options={"x264-params": x264_flag})

    for frame in read_frames(tmp_path / "a.mp4"):
        _, _, width, height = cv2.boundingRect(cv2.inRange(frame.pixels[..., 1], 115, 255))
        assert frame.pixels.shape == (HEIGHT, WIDTH, 3)
        assert (width, height) == pytest.approx((2 * DISC_RADIUS + 1,) * 2, abs=2)


@pytest.mark.parametrize("background", ["plain", "noise", "stripes"])
def test_is_interlaced_is_false_for_progressive_video(background):
    rng = np.random.default_rng(0)
    detector = InterlaceDetector()
    for frame_index in range(10):
        frame = draw_disc((12 * frame_index, 0))
        if background == "noise":
            frame = (frame + rng.normal(0, 25, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8)
        elif background == "stripes":
            frame[60::2] = 200

        is_ambiguous = background == "stripes" and frame_index == 0
        assert detector.is_interlaced(frame) == is_ambiguous


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_open_video_and_video_writer_keep_variable_timestamps(tmp_path, suffix):
    timestamps = [*range(10), *range(10, 30, 2), 60, 61]
    expected_times = np.divide(timestamps, 30)
    write_video(tmp_path / f"a{suffix}", [draw_disc((index, 0)) for index in timestamps], timestamps)

    frames = read_frames(tmp_path / f"a{suffix}")
    with closing(VideoWriter(tmp_path / "overlay.mp4", Fraction(30))) as writer:
        for frame in frames:
            writer.write(frame.pixels, frame.time)

    assert [frame.time for frame in frames] == pytest.approx(expected_times, abs=0.001)
    assert [frame.interval for frame in frames[1:]] == pytest.approx(np.diff(timestamps), abs=0.05)
    assert [frame.time for frame in read_frames(tmp_path / "overlay.mp4")] == pytest.approx(expected_times, abs=0.001)


@pytest.mark.parametrize(("suffix", "repeat_count"), [(".avi", 1), (".h264", 1), (".ts", 2)])
def test_open_video_gives_even_times_if_timestamps_are_missing_or_restart(tmp_path, suffix, repeat_count):
    path = tmp_path / f"a{suffix}"
    write_video(path, [draw_disc((index, 0)) for index in range(20)])
    path.write_bytes(path.read_bytes() * repeat_count)

    with open_video(path) as video:
        actual = [next(video.frames).time for _ in range(20 * repeat_count)]

    assert actual == pytest.approx(np.arange(20 * repeat_count) / 30, abs=0.001)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_open_video_applies_each_display_matrix(tmp_path, degrees, is_mirrored):
    stored_frame = draw_disc((0, 0))
    write_video(tmp_path / "a.mp4", [stored_frame] * 2, orientation={"degrees": degrees, "hflip": is_mirrored})
    expected = np.rot90(stored_frame, degrees // 90)
    if is_mirrored:
        expected = np.fliplr(expected)

    for frame in read_frames(tmp_path / "a.mp4"):
        assert frame.pixels.shape == expected.shape
        assert np.abs(frame.pixels[..., 1] - expected[..., 1].astype(int)).max() < 60
