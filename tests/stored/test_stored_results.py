"""Output directories in format 1, written before 0.2.0, which every later version must open.

They are never regenerated. Each directory of `results_format1` was written as `/data/lot/NAME`, and holds:

- `in/`, `job.yaml` and `weights.csv`: the generated inputs.
- `out/`: the journal, the manifest, the corrections and the overlays, or the service's log and counters.
- `expected/`: the tables that the release wrote from these, and in `resume.json` the command that wrote them.

The journals store each issue as an English sentence, which decides whether a sample gets a thousand-kernel weight.

| Directory   | Contents                                                                                          |
|-------------|---------------------------------------------------------------------------------------------------|
| rice        | Sample weights, object corrections of each kind, unreadable, empty and resized images, a wrong dpi |
| coin        | A reference that is missing, ambiguous or of another size, in images and in videos                 |
| pecan_video | Decisions; videos that are complete, truncated, unreadable, or were interrupted and then removed   |
| sheet       | A sheet that is missing, bent, cropped, overexposed or duplicated                                  |
| seedling    | No resolution tag; a tray and a region outside the image                                           |
| tomato      | No depth image; a calibration for another image size                                               |
| two_points  | A scale from two points for all images; a corrected image that was removed                         |
| labels      | Written by `measure`: each reason to reject a labelled reference                                   |
| service     | A log that was rotated once, and its counters                                                      |
"""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from PIL import Image

DIRECTORY = Path(__file__).parent / "results_format1"
ORIGINAL_ROOT = "/data/lot"
JOURNAL_NAME = ".d2agri-journal.jsonl"
MANIFEST_NAME = ".d2agri-outputs.json"
PREDICT_RUNS = ["rice", "coin", "pecan_video", "sheet", "seedling", "tomato", "two_points"]
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def shipped_model_hash(tmp_path_factory):
    """The SHA-256 of `grains`. `--resume` requires the journal's model, and a later release may ship another."""
    directory = tmp_path_factory.mktemp("shipped_model")
    Image.new("RGB", (32, 32)).save(directory / "blank.png")
    command = ["predict", "grains", directory / "blank.png", "--out", directory / "out"]
    subprocess.run([sys.executable, "-m", "d2agri", *command], check=True, capture_output=True)
    return json.loads((directory / "out/summary.json").read_text())["model"]["sha256"]


def set_modification_time(path, time_ns):
    if path.exists():
        os.utime(path, ns=(time_ns, time_ns))


def restore_run(name, root, model_hash=None):
    """Copy the stored run `name` into `root`, as if it had been written there, and return its directory.

    Git does not store modification times, so they are restored from the journal and the manifest.
    """
    directory = shutil.copytree(DIRECTORY / name, root / name, ignore=shutil.ignore_patterns("expected"))
    journal_path = directory / "out" / JOURNAL_NAME
    journal = journal_path.read_text().replace(ORIGINAL_ROOT, root.as_posix())
    # The text after the last newline is empty, or a line that an interruption truncated.
    header, *records = map(json.loads, journal.split("\n")[:-1])
    if model_hash:
        journal = journal.replace(header["origin"]["model"]["sha256"], model_hash)
    journal_path.write_text(journal)
    for record in records:
        if record["stamp"]:
            set_modification_time(Path(record["source"]), record["stamp"][1])

    manifest_path = directory / "out" / MANIFEST_NAME
    manifest = json.loads(manifest_path.read_text())
    manifest["files"][JOURNAL_NAME][0] = journal_path.stat().st_size
    manifest_path.write_text(json.dumps(manifest))
    for file_name, (_, time_ns) in manifest["files"].items():
        set_modification_time(directory / "out" / file_name, time_ns)
    return directory


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        return list(csv.DictReader(file))


def parse_cell(column, value):
    """Convert a cell to what must be reproduced: a number, a name, or the issue count of a `problem`."""
    if column == "problem":
        return len(value.split("; ")) if value else 0
    if column == "verdict":
        return bool(value)
    try:
        return float(value)
    except TypeError, ValueError:
        return value


def assert_tables_match(name, output_directory):
    """Compare with the stored tables. Sentences may be reworded, and columns may be added."""
    for expected_path in (DIRECTORY / name / "expected").iterdir():
        if expected_path.name == "resume.json":
            continue
        expected_rows = read_rows(expected_path)
        actual_rows = read_rows(output_directory / expected_path.name)
        assert len(actual_rows) == len(expected_rows), expected_path.name
        for index, (actual_row, expected_row) in enumerate(zip(actual_rows, expected_rows, strict=True)):
            for column, expected_cell in expected_row.items():
                if column == "time" and expected_path.suffix == ".csv":  # in the local time zone
                    continue
                expected = parse_cell(column, expected_cell)
                actual = parse_cell(column, actual_row[column])
                if isinstance(expected, float):
                    # Failed and revised inputs go through the network again, whose output depends on the CPU.
                    expected = pytest.approx(expected, rel=1e-3, abs=0.01)
                assert actual == expected, f"{expected_path.name}, row {index}, column {column}"


@contextmanager
def run_server(*arguments):
    """Run a `d2agri` command on a free loopback port, yield a client, and stop the command with SIGINT."""
    command = [sys.executable, "-m", "d2agri", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = ""
            match = None
            while match is None:
                line = process.stdout.readline()
                assert line, f"The command ended before it listened: {output}"
                output += line
                match = re.search(r"http://127\.0\.0\.1:\d+(/\w+/)?", line)
            with httpx.Client(base_url=match[0], trust_env=False, timeout=TIMEOUT_SECONDS) as client:
                yield client
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()


@pytest.mark.parametrize("name", PREDICT_RUNS)
def test_predict_resume_keeps_stored_rows_corrections_and_weights(
    name, shipped_model_hash, run_cli, tmp_path, monkeypatch
):
    expected = json.loads((DIRECTORY / name / "expected/resume.json").read_text())
    directory = restore_run(name, tmp_path, shipped_model_hash)
    output_directory = directory / "out"
    overlay_paths = [output_directory / file_name for file_name in expected["unchanged_overlays"]]
    expected_overlay_times = [path.stat().st_mtime_ns for path in overlay_paths]
    stored_table_time = (output_directory / "samples.csv").stat().st_mtime_ns
    monkeypatch.chdir(directory)

    result = run_cli(*expected["command"].split())

    assert result.returncode == expected["exit_status"], result.stderr
    assert (output_directory / "samples.csv").stat().st_mtime_ns != stored_table_time, result.stderr
    assert_tables_match(name, output_directory)
    # An input that is processed again gets a new overlay.
    assert [path.stat().st_mtime_ns for path in overlay_paths] == expected_overlay_times
    # A file that the manifest fails to identify is kept as the user's own.
    assert not list(output_directory.rglob("*.edited*"))


def test_predict_resumes_copy_of_stored_run_with_renamed_image(shipped_model_hash, run_cli, tmp_path, monkeypatch):
    command = json.loads((DIRECTORY / "two_points/expected/resume.json").read_text())["command"]
    original_directory = restore_run("two_points", tmp_path, shipped_model_hash)
    directory = shutil.copytree(original_directory, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(original_directory)
    (directory / "in/c.jpg").rename(directory / "in/renamed.jpg")
    monkeypatch.chdir(directory)

    run_cli(*command.split())

    expected_rows = read_rows(DIRECTORY / "two_points/expected/photos.csv")
    expected = {row["photo"].replace("c.jpg", "renamed.jpg"): row["objects"] for row in expected_rows}
    assert {row["photo"]: row["objects"] for row in read_rows(directory / "out/photos.csv")} == expected


def test_predict_resume_archives_stored_rows_of_deleted_corrected_image(
    shipped_model_hash, run_cli, tmp_path, monkeypatch
):
    command = json.loads((DIRECTORY / "two_points/expected/resume.json").read_text())["command"]
    directory = restore_run("two_points", tmp_path, shipped_model_hash)
    expected = (directory / "out/objects.csv").read_bytes()
    (directory / "in/a.jpg").unlink()
    monkeypatch.chdir(directory)

    run_cli(*command.split())

    assert [path.read_bytes() for path in directory.glob("out/earlier_results/*/objects.csv")] == [expected]


def test_review_rewrites_tables_from_stored_measure_journal(tmp_path):
    output_directory = restore_run("labels", tmp_path) / "out"
    for path in output_directory.glob("*.csv"):
        path.unlink()

    with run_server("review", output_directory, "--no-browser") as client:
        assert client.get("/").status_code == 200
        # Only an edit writes the outputs. This one changes no correction.
        summary = next(summary for summary in client.get("/api/status").json()["images"] if summary["is_checked"])
        body = {"version": summary["version"], "edit": {"kind": "set_checked", "is_checked": True}}
        assert client.post(f"/api/photos/{summary['id']}/edits", json=body).status_code == 200

    assert_tables_match("labels", output_directory)


@pytest.mark.parametrize("deleted_files", ["log*.jsonl", ".d2agri-counters.json"])
def test_serve_continues_numbering_from_stored_log_or_counters(deleted_files, tmp_path):
    output_directory = shutil.copytree(DIRECTORY / "service/out", tmp_path / "out")
    for path in output_directory.glob(deleted_files):
        path.unlink()
    log_path = output_directory / "log.jsonl"
    stored_entries = read_rows(log_path) if log_path.exists() else []

    with run_server("serve", "grains", "--job", "pecan", "--mm-per-px", "0.8", "--out", output_directory) as client:
        actual = client.post("/v1/inspect", content=(DIRECTORY / "service/in/a.jpg").read_bytes()).json()

    assert actual["frame"] == 5
    assert [row["nut"] for row in actual["objects"]] == [10, 11, 12]
    assert read_rows(log_path) == [*stored_entries, actual]
