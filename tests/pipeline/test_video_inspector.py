"""Inspection of synthetic videos, with a predictor that thresholds the red channel."""

import json
import math
import os
import signal
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

import d2agri
from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.camera_source import CameraFrame
from d2agri.io.video import VideoWriter, open_video
from d2agri.pipeline.video_inspector import VideoInspector
from d2agri.workflows import inspection
from tests.io.camera_doubles import RtspServer, synchronize_cameras

FRAME_RATE = 25
BELT_FRAME_COUNT = 64
PART = SyntheticObject("a", 128, 96, 34, 20, 0, (230, 230, 230), "plain")
UNDETECTABLE_PART = replace(PART, color=(230, 200, 60))


def write_video(path, scenes, height):
    with closing(VideoWriter(path, Fraction(FRAME_RATE))) as writer:
        for objects in scenes:
            frame, _ = draw_scene(objects, height, 256)
            writer.write(frame)


def make_belt_scenes(objects, speed, frame_count):
    """Place the objects in three lanes above the frame, 45 px apart, and move them down by `speed` px per frame."""
    return [
        [
            replace(part, x=50 + index % 3 * 75, y=speed * frame_index - 30 - 45 * index)
            for index, part in enumerate(objects)
        ]
        for frame_index in range(frame_count)
    ]


@pytest.fixture
def belt_video(tmp_path, monkeypatch, make_threshold_predictor):
    """The path of a video with 9 long and 6 short objects. `predict` uses the threshold predictor."""
    rng = np.random.default_rng(0)
    objects = [replace(PART, length=length, width=16, angle=rng.uniform(0, 180)) for length in [34] * 9 + [22] * 6]
    path = tmp_path / "带.mp4"
    write_video(path, make_belt_scenes(objects, 15, BELT_FRAME_COUNT), 256)
    monkeypatch.setattr(inspection, "load", Mock(return_value=make_threshold_predictor()))
    return path


@pytest.fixture
def predict_scenes(tmp_path, monkeypatch, make_threshold_predictor, read_output):
    """Run `predict` on a video with one frame for each list of objects."""

    def run(scenes, predictor=None):
        write_video(tmp_path / "a.mp4", scenes, 192)
        monkeypatch.setattr(inspection, "load", Mock(return_value=predictor or make_threshold_predictor()))
        inspection.predict("grains", [tmp_path / "a.mp4"], tmp_path / "out")
        (video_row,) = read_output(tmp_path / "out/photos.csv")
        return SimpleNamespace(objects=read_output(tmp_path / "out/objects.csv"), video=video_row)

    return run


def inspect_belt(predictor, speed, frame_count, job="count"):
    """Return the instances of a belt with nine parts, and the index of the frame that returned each."""
    video_inspector = VideoInspector("a", d2agri.Inspector(predictor, job, mm_per_px=1))
    instances = []
    frame_indices = []
    for frame_index, objects in enumerate(make_belt_scenes([PART] * 9, speed, frame_count)):
        frame, _ = draw_scene(objects, 192, 256)
        decided_instances = video_inspector.process_frame(frame, frame_index / FRAME_RATE)
        instances += decided_instances
        frame_indices += [frame_index] * len(decided_instances)
    return instances + video_inspector.flush_tracks(), frame_indices


def test_predict_makes_one_decision_for_each_nut_in_video(belt_video, tmp_path, read_output):
    output_directory = tmp_path / "out"
    decisions = []

    summary = inspection.predict(
        "grains", [belt_video], output_directory, "pecan", FixedScale(1.7), on_decision=decisions.append
    )

    assert summary["bins"] == {"1": 9, "3": 6}
    assert decisions == read_output(output_directory / "decisions.jsonl")
    for row in read_output(output_directory / "objects.csv"):
        assert int(row["views"]) > 10
        assert row["cut_by_edge"] == "false"
    for decision in decisions:
        assert decision["time"] == decision["frame"] / FRAME_RATE
        assert decision["y_px"] > 200
    with open_video(output_directory / "overlays/带.mp4") as overlay_video:
        assert sum(1 for _ in overlay_video.frames) == BELT_FRAME_COUNT


def test_predict_reads_camera_until_sigint(belt_video, tmp_path, monkeypatch, read_output):
    file_capture = cv2.VideoCapture(str(belt_video))

    def read_frame():
        if camera.read.call_count == BELT_FRAME_COUNT:
            os.kill(os.getpid(), signal.SIGINT)
        return file_capture.read()

    synchronize_cameras(monkeypatch)
    camera = Mock(wraps=file_capture, read=Mock(side_effect=read_frame))
    monkeypatch.setattr(cv2, "VideoCapture", Mock(return_value=camera))

    summary = inspection.predict("grains", ["camera:0"], tmp_path / "out", camera_resolution="640x480")

    assert summary["objects"] == 15
    assert summary["failed"] == []
    (camera_row,) = read_output(tmp_path / "out/photos.csv")
    assert camera_row["dropped_frames"] == "0"
    assert camera_row["issue_codes"] == "camera_resolution_differs"


def test_predict_lists_truncated_and_invalid_videos_as_failed(belt_video, tmp_path, read_output):
    content = belt_video.read_bytes()
    (tmp_path / "truncated.mp4").write_bytes(content[: len(content) * 2 // 3])
    (tmp_path / "invalid.mp4").write_text("not a video")

    summary = inspection.predict("grains", [tmp_path], tmp_path / "out")

    assert summary["failed"] == ["invalid.mp4", "truncated.mp4"]
    assert [row["issue_codes"] for row in read_output(tmp_path / "out/photos.csv")] == ["unreadable", "unreadable", ""]


@pytest.mark.parametrize(("visible_count", "gap_count"), [(8, 3), (8, 35), (12, 12)])
def test_predict_counts_successive_parts_at_one_position_separately(predict_scenes, visible_count, gap_count):
    outputs = predict_scenes(([[PART]] * visible_count + [[]] * gap_count) * 3)

    assert [row["views"] for row in outputs.objects] == [str(visible_count)] * 3
    assert outputs.video["problem"] == ""


@pytest.mark.parametrize("occluder", [UNDETECTABLE_PART, replace(UNDETECTABLE_PART, length=150, width=100)])
def test_predict_counts_stationary_part_once_while_missed_or_occluded(predict_scenes, occluder):
    outputs = predict_scenes([[PART]] * 4 + [[occluder]] * 10 + [[PART]] * 4 + [[occluder]] * 32)

    assert len(outputs.objects) == 1


def test_predict_reports_video_in_which_nothing_is_found(predict_scenes):
    outputs = predict_scenes([[UNDETECTABLE_PART]] * 3)

    assert outputs.video["issue_codes"] == "nothing_found"
    assert outputs.video["problem"] == "nothing was found, though the picture is not blank in 3 frames"


def test_predict_does_not_keep_input_scale_of_debris_in_first_frames(predict_scenes, grains_predictor):
    color = (110, 170, 210)
    debris = [SyntheticObject("a", 30, 30, 12, 8, 0, color)]
    nuts = [SyntheticObject("a", x, 96, 150, 95, 90, color) for x in (68, 188)]

    outputs = predict_scenes([debris] * 2 + [nuts] * 6, grains_predictor)

    lengths = [float(row["length_px"]) for row in outputs.objects]
    assert [round(length, -1) for length in lengths if length > 20] == [150, 150]


def test_process_frame_skips_frames_of_slow_belt_without_losing_objects(make_threshold_predictor):
    instances, _ = inspect_belt(make_threshold_predictor(), speed=4, frame_count=160)

    assert [instance.pixel_size.length for instance in instances] == pytest.approx([34] * 9, abs=0.5)
    assert 8 <= instances[-1].track.observation_count <= 16


@pytest.mark.parametrize("speed", [4, 17])
def test_process_frame_decides_each_object_once_at_decision_line(make_threshold_predictor, tmp_path, speed):
    settings_path = tmp_path / "job.yaml"
    settings_path.write_text("job: pecan\ndecide_at: {y_px: 120}")

    instances, frame_indices = inspect_belt(make_threshold_predictor(), speed, 640 // speed, settings_path)

    expected_frame_indices = [math.ceil((150 + 45 * index) / speed) for index in range(9)]
    assert frame_indices == pytest.approx(expected_frame_indices, abs=1)
    for instance, frame_index in zip(instances, frame_indices, strict=True):
        row = instance.to_row()
        assert row["decided_frame"] == frame_index
        assert row["decided_time"] == frame_index / FRAME_RATE
        assert 119 < row["decided_y_px"] < 121 + speed
        assert row["grade"] == "4"


def test_predict_gives_timestamps_of_variable_frame_rate_to_rows_and_overlay(belt_video, tmp_path, read_output):
    frame_indices = [*range(20), *range(20, BELT_FRAME_COUNT, 2)]
    with open_video(belt_video) as video, closing(VideoWriter(tmp_path / "a.mp4", Fraction(FRAME_RATE))) as writer:
        for frame_index, frame in enumerate(video.frames):
            if frame_index in frame_indices:
                writer.write(frame.pixels, frame.time)

    inspection.predict("grains", [tmp_path / "a.mp4"], tmp_path / "out")

    expected_times = np.divide(frame_indices, FRAME_RATE)
    rows = read_output(tmp_path / "out/objects.csv")
    assert len(rows) == 15
    for row in rows:
        assert float(row["decided_time"]) == pytest.approx(expected_times[int(row["decided_frame"])])
    with open_video(tmp_path / "out/overlays/a.mp4") as overlay_video:
        assert [frame.time for frame in overlay_video.frames] == pytest.approx(expected_times)


def test_process_frame_counts_each_object_once_if_belt_reverses_while_frames_are_skipped(make_threshold_predictor):
    scenes = make_belt_scenes([PART] * 6, speed=6, frame_count=90)
    video_inspector = VideoInspector("a", d2agri.Inspector(make_threshold_predictor(), mm_per_px=1))
    instances = []
    for scene_index in [*range(60), *[60] * 3, *range(60, 20, -1), *range(20, 90)]:
        frame, _ = draw_scene(scenes[scene_index], 192, 256)
        instances += video_inspector.process_frame(frame, 0)

    assert [instance.number for instance in instances] == [1, 2, 3, 4, 5, 6]
    assert not any(instance.is_truncated for instance in instances)


@pytest.mark.parametrize(
    ("frame_indices", "expected_codes"),
    [(range(0, 44, 2), []), ([*range(10), *range(24, 44)], ["frames_dropped"]), (range(0, 44, 9), ["frames_dropped"])],
)
def test_process_camera_frame_reports_only_drops_that_could_change_the_count(
    make_threshold_predictor, frame_indices, expected_codes
):
    scenes = make_belt_scenes([PART] * 9, speed=15, frame_count=44)
    video_inspector = VideoInspector("a", d2agri.Inspector(make_threshold_predictor(), mm_per_px=1))
    instances = []
    for previous_index, frame_index in pairwise([-1, *frame_indices]):
        pixels, _ = draw_scene(scenes[frame_index], 192, 256)
        seconds = frame_index / FRAME_RATE
        frame = CameraFrame(pixels, seconds, seconds, dropped_count=frame_index - previous_index - 1)
        instances += video_inspector.process_camera_frame(frame)
    instances += video_inspector.flush_tracks()

    assert [issue.code for issue in video_inspector.pop_drop_issues()] == expected_codes
    assert expected_codes or len(instances) == 9
    assert video_inspector.build_result([]).row["dropped_frames"] == frame_indices[-1] + 1 - len(frame_indices)


@pytest.mark.parametrize("password", ["hunter2", "hunter2-wrong"])
def test_predict_reads_rtsp_stream_and_never_shows_its_password(belt_video, tmp_path, monkeypatch, run_cli, password):
    with open_video(belt_video) as video:
        frames = [frame.pixels for frame in video.frames]
    process_camera_frame = VideoInspector.process_camera_frame

    def process_frame_and_stop(video_inspector, frame):
        if video_inspector.frame_count == BELT_FRAME_COUNT - 2:
            os.kill(os.getpid(), signal.SIGINT)
        return process_camera_frame(video_inspector, frame)

    monkeypatch.setattr(VideoInspector, "process_camera_frame", process_frame_and_stop)
    monkeypatch.setattr("d2agri.io.camera.MAX_LATENCY_SECONDS", math.inf)
    monkeypatch.setattr("d2agri.io.camera.STALL_SECONDS", math.inf)
    with RtspServer("admin:hunter2", [frames]) as server:
        url = f"rtsp://admin:{password}@{server.host}/live?key={password}"
        process = run_cli("predict", "grains", url, "--out", tmp_path / "out")

    assert "hunter2" not in process.stdout + process.stderr
    for path in (tmp_path / "out").rglob("*"):
        assert "hunter2" not in path.name
        assert path.is_dir() or b"hunter2" not in path.read_bytes()
    if password == "hunter2":
        assert process.returncode == 0
        assert json.loads((tmp_path / "out/summary.json").read_text())["objects"] == 15
    else:
        assert process.returncode == 1
