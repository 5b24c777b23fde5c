"""A run loses no results, however it ends, and is the only writer of its output directory."""

import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest

from d2agri import InputError
from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import write_image
from d2agri.pipeline.journal import JOURNAL_FILENAME
from d2agri.utils.output_protection import stage_output_directory
from d2agri.utils.progress import Progress
from d2agri.workflows import inspection
from tests.io.camera_doubles import MockCapture, synchronize_cameras

TABLE_NAMES = ("objects.csv", "photos.csv", "samples.csv", "decisions.jsonl")
LIGHT_GRAY = (230, 230, 230)


def write_images(directory, numbers):
    """Each image has three objects, whose length depends on its number."""
    for number in numbers:
        objects = [
            SyntheticObject("a", 40 + 60 * index, 60, 36 + number % 9, 20, 30 * index, LIGHT_GRAY, "plain")
            for index in range(3)
        ]
        image, _ = draw_scene(objects, 128, 256)
        write_image(directory / f"{number:02}.png", image)


def read_tables(directory):
    return [(directory / name).read_bytes() for name in TABLE_NAMES]


def list_leftover_files(directory):
    patterns = (".partial*", "*.edited*")
    return [path.name for pattern in patterns for path in directory.rglob(pattern)]


class TriggerProgress(Progress):
    """Calls `action` once, after `update_count` images or frames."""

    def __init__(self, update_count, action):
        self.remaining_count = update_count
        self.action = action

    def update(self, task, fraction, status=""):
        self.remaining_count -= 1
        if self.remaining_count == 0:
            self.action()


@pytest.fixture
def run_predict(tmp_path, monkeypatch, make_threshold_predictor):
    """Run `predict`, by default with the pecan job on six images in `in`, into `out`."""
    monkeypatch.setattr(inspection, "load", Mock(return_value=make_threshold_predictor()))
    write_images(tmp_path / "in", range(1, 7))

    def run(output_name="out", inputs=(tmp_path / "in",), job="pecan", **options):
        return inspection.predict("grains", inputs, tmp_path / output_name, job, FixedScale(1), **options)

    return run


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_predict_resumes_interrupted_run_with_new_images(run_predict, tmp_path, read_output, signal_number):
    with pytest.raises(KeyboardInterrupt) as interruption:
        run_predict(progress=TriggerProgress(2, lambda: signal.raise_signal(signal_number)))
    summary = read_output(tmp_path / "out/summary.json")
    assert (summary["complete"], summary["passed"], summary["objects"]) == (False, False, 6)
    assert summary["verdict"].startswith("Incomplete: 4 of 6 inputs")
    assert "--resume" in interruption.value.__notes__[0]

    write_images(tmp_path / "in", [0, 9])
    overlay_path = tmp_path / "out/overlays/01.png.jpg"
    expected_overlay_time = overlay_path.stat().st_mtime_ns

    assert run_predict(resume=True)["complete"]
    assert run_predict("uninterrupted")["objects"] == 24
    assert read_tables(tmp_path / "out") == read_tables(tmp_path / "uninterrupted")
    assert overlay_path.stat().st_mtime_ns == expected_overlay_time


def test_resume_run_repeats_changed_image_and_keeps_removed_one(run_predict, tmp_path, read_output):
    run_predict()
    (tmp_path / "in/01.png").unlink()
    write_image(tmp_path / "in/02.png", np.zeros((128, 256, 3), np.uint8))

    run_predict(resume=True)

    assert [row["objects"] for row in read_output(tmp_path / "out/photos.csv")] == ["3", "0", "3", "3", "3", "3"]


def test_resume_run_rejects_different_job_or_different_file(run_predict, tmp_path):
    run_predict()
    write_images(tmp_path / "other", [7])
    (tmp_path / "other/07.png").rename(tmp_path / "other/01.png")

    with pytest.raises(InputError, match="used a different job"):
        run_predict(job="count", resume=True)
    with pytest.raises(InputError, match=r"a different 01\.png"):
        run_predict(inputs=[tmp_path / "other"], resume=True)


@pytest.mark.parametrize("refine", [True, False])
def test_resume_run_requires_same_refine_option(run_predict, refine):
    run_predict(refine=refine)
    assert inspection.load.call_args.kwargs["refine"] is refine

    with pytest.raises(InputError, match="used a different --no-refine"):
        run_predict(refine=not refine, resume=True)
    assert run_predict(refine=refine, resume=True)["complete"]


@pytest.mark.parametrize(
    "failing_function", ["d2agri.reporting.output_directory.append_bytes", "d2agri.reporting.outputs.write_workbook"]
)
def test_predict_keeps_current_and_previous_results_on_full_disk(run_predict, tmp_path, read_output, failing_function):
    output_directory = tmp_path / "out"
    run_predict()
    expected_tables = read_tables(output_directory)
    raise_disk_full = Mock(side_effect=OSError(28, "No space left on device"))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        run_predict(progress=TriggerProgress(2, lambda: patch.setattr(failing_function, raise_disk_full)))

    assert len(read_output(output_directory / "objects.csv")) >= 6
    (earlier_run_directory,) = output_directory.glob("earlier_results/*")
    assert read_tables(earlier_run_directory) == expected_tables
    assert read_output(output_directory / "summary.json")["complete"] is False

    assert run_predict(resume=True)["complete"]
    assert read_tables(output_directory) == expected_tables
    assert list_leftover_files(output_directory) == []
    assert list(output_directory.glob("earlier_results/*")) == [earlier_run_directory]


def test_predict_locks_output_directory_against_other_commands(run_predict, tmp_path):
    def start_other_writers():
        with pytest.raises(InputError, match="Another d2agri command"):
            run_predict()
        with (
            pytest.raises(InputError, match="Another d2agri command"),
            stage_output_directory(tmp_path / "out", "check"),
        ):
            pass

    assert run_predict(progress=TriggerProgress(1, start_other_writers))["objects"] == 18


def test_predict_backs_up_file_edited_during_run_and_rejects_one_edited_before(run_predict, tmp_path, read_output):
    output_directory = tmp_path / "out"

    summary = run_predict(progress=TriggerProgress(2, lambda: (output_directory / "objects.csv").write_text("edited")))

    assert (output_directory / "objects.edited.csv").read_text() == "edited"
    assert "objects.edited.csv" in summary["notes"][-1]
    assert len(read_output(output_directory / "objects.csv")) == 18

    (output_directory / "overlays/06.png.jpg").write_text("edited")
    with pytest.raises(InputError, match=r"06\.png\.jpg would be overwritten"):
        run_predict(progress=TriggerProgress(1, pytest.fail))


def test_stage_output_directory_backs_up_file_edited_during_command(tmp_path):
    with stage_output_directory(tmp_path, "convert") as staging_directory:
        (staging_directory / "a.json").write_text("first")

    with stage_output_directory(tmp_path, "convert") as staging_directory:
        (staging_directory / "a.json").write_text("second")
        (tmp_path / "a.json").write_text("edited")

    assert (tmp_path / "a.json").read_text() == "second"
    assert (tmp_path / "a.edited.json").read_text() == "edited"


def test_predict_keeps_streamed_rows_when_killed_and_resumes(tmp_path, run_cli, read_output):
    write_images(tmp_path / "in", range(16))
    output_directory = tmp_path / "out"
    arguments = ["predict", "grains", tmp_path / "in", "--job", "pecan", "--mm-per-px", "1"]
    command = [sys.executable, "-m", "d2agri", *arguments, "--out", output_directory, "--resume", "--stream"]

    for overlay_count in (2, 7):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while len(list(output_directory.glob("overlays/*"))) < overlay_count and process.poll() is None:
                time.sleep(0.002)
            process.kill()
            streamed_count = process.stdout.read().count(b"\n")
        assert read_output(output_directory / "summary.json")["complete"] is False
        assert len(read_output(output_directory / "objects.csv")) >= max(streamed_count, 3 * (overlay_count - 1))

    # What a kill in the middle of a write leaves.
    (output_directory / ".partial-0123abcd.csv").write_text("truncated")
    with (output_directory / JOURNAL_FILENAME).open("a") as journal:
        journal.write('{"name":"15.p')

    assert run_cli(*arguments, "--out", output_directory, "--resume").returncode == 0
    assert run_cli(*arguments, "--out", tmp_path / "uninterrupted").returncode == 0
    assert read_tables(output_directory) == read_tables(tmp_path / "uninterrupted")
    assert list_leftover_files(output_directory) == []
    assert not (output_directory / "earlier_results").exists()


class MockBeltCamera:
    """In place of `cv2.VideoCapture`. An object passes every six frames."""

    def __init__(self, camera_index):
        self.frame_count = 0

    def isOpened(self):
        return True

    def get(self, property_id):
        return 25  # the frame rate

    def read(self):
        self.frame_count += 1
        objects = [
            SyntheticObject("a", 60, 20 * self.frame_count - 120 * index, 36, 20, 0, LIGHT_GRAY, "plain")
            for index in range(50)
        ]
        frame, _ = draw_scene(objects, 128, 256)
        return True, frame

    def release(self):
        pass


def test_resume_run_keeps_interrupted_recording_and_continues_numbering(
    run_predict, tmp_path, monkeypatch, read_output
):
    monkeypatch.setattr("cv2.VideoCapture", MockBeltCamera)
    synchronize_cameras(monkeypatch)
    with pytest.raises(SystemExit):
        run_predict(inputs=["camera:0"], progress=TriggerProgress(25, sys.exit))
    assert len(read_output(tmp_path / "out/objects.csv")) == 3

    terminate_after_12_frames = TriggerProgress(12, lambda: os.kill(os.getpid(), signal.SIGTERM))
    run_predict(inputs=["camera:0"], resume=True, progress=terminate_after_12_frames)

    first_recording, second_recording = read_output(tmp_path / "out/photos.csv")
    assert first_recording["objects"] == "3"
    assert first_recording["issue_codes"] == "video_interrupted"
    assert first_recording["problem"].startswith("cut off")
    assert second_recording["photo"] == "camera0_2"
    assert [decision["nut"] for decision in read_output(tmp_path / "out/decisions.jsonl")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("can_be_opened", [False, True])
def test_predict_leaves_results_unchanged_if_camera_gives_no_frame(run_predict, tmp_path, monkeypatch, can_be_opened):
    def read_files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    run_predict()
    expected = read_files()
    capture = MockCapture()
    capture.isOpened = lambda: can_be_opened
    capture.frames.put(None)
    monkeypatch.setattr("cv2.VideoCapture", lambda index: capture)

    with pytest.raises(InputError, match="camera:0"):
        run_predict(inputs=["camera:0"])

    assert read_files() == expected
