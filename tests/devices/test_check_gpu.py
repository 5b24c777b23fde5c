import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from scripts.check_gpu import Report, Step, run_steps

REPOSITORY = Path(__file__).parents[2]


def run_check_gpu(*arguments):
    command = [sys.executable, REPOSITORY / "scripts/check_gpu.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def build_shell_step(name, script, timeout=60, is_timed=False):
    return Step(name, ["sh", "-c", script], timeout, is_timed)


def test_check_gpu_copies_benchmark_table_into_report(tmp_path):
    process = run_check_gpu("--device", "cpu", "--out", tmp_path, "operator_times")
    report = (tmp_path / "report.md").read_text()
    assert process.returncode == 0
    assert report == process.stdout
    assert "| operator_times | passed |" in report
    assert "| bf16 | 1, 52, 69 |" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
def test_check_gpu_fails_without_gpu(tmp_path):
    process = run_check_gpu("--out", tmp_path / "out")
    assert process.returncode == 1
    assert "no GPU" in process.stderr
    assert not (tmp_path / "out").exists()


def test_run_steps_continues_after_timeout_and_failure(tmp_path):
    steps = [
        build_shell_step("slow", "echo started; sleep 600", timeout=1),
        build_shell_step("broken", "exit 3"),
        Step("absent", ["no-such-program"], 60),
        build_shell_step("timed", "echo '### Title'; echo '| 1 |'", is_timed=True),
    ]
    report = Report(tmp_path)
    run_steps(steps, report)

    text = report.path.read_text()
    assert report.has_failure
    assert "| slow | FAILED: timed out" in text
    assert "| broken | FAILED: see logs/broken.log" in text
    assert "| absent | not run: no-such-program is not installed" in text
    assert text.endswith("### Title\n\n| 1 |\n")
    with tarfile.open(report.archive_path) as archive:
        assert archive.extractfile("logs/slow.log").read() == b"started\n"
        assert archive.extractfile("report.md").read().decode() == text


def test_run_steps_overlaps_correctness_steps_and_archives_them_before_timed_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    # Opening a FIFO blocks until its other end is opened, so these two steps end only if they overlap.
    subprocess.run(["mkfifo", tmp_path / "fifo"], check=True)
    steps = [
        build_shell_step("timed", f"tar -xzOf {tmp_path}/logs.tar.gz logs/reader.log | grep message", is_timed=True),
        build_shell_step("reader", f"cat {tmp_path}/fifo"),
        build_shell_step("writer", f"echo message > {tmp_path}/fifo"),
    ]
    report = Report(tmp_path)
    run_steps(steps, report)
    assert report.path.read_text().count("| passed |") == 3


@pytest.mark.parametrize(
    ("dropped_count", "length_factor", "offset", "expected"),
    [(0, 1.0, 0, True), (2, 1.004, 1, True), (3, 1.0, 0, False), (0, 0.994, 0, False), (0, 1.0, 50, False)],
)
def test_compare_measurements_applies_count_and_length_tolerances(
    monkeypatch, dropped_count, length_factor, offset, expected
):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    from main_job import compare_measurements

    cpu_objects = np.array([[100.0 * index, 0, 30 + index % 7] for index in range(200)])
    gpu_objects = cpu_objects[dropped_count:][::-1] * [1, 1, length_factor] + [0, offset, 0]
    comparison = compare_measurements({"scan.png": gpu_objects}, {"scan.png": cpu_objects})
    assert comparison.is_within_tolerance == expected
