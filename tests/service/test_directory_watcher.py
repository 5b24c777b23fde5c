"""`DirectoryWatcher`, whose scans the tests run themselves."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from d2agri.io.images import encode_image, resize_image
from d2agri.service import directory_watcher, result_log
from d2agri.service.directory_watcher import DirectoryWatcher
from d2agri.service.file_index import INDEX_FILENAME
from d2agri.service.inspection_service import InspectionService
from d2agri.service.result_log import ResultLog
from tests.service.helpers import IMAGE, NUT_COUNT, PNG_BYTES, TIMEOUT_SECONDS, encode_nuts, read_log


@pytest.fixture
def start_watcher(inspector, input_directory, output_directory, monkeypatch):
    """Return a function that closes the previous watcher, as a restart does, and returns a new one."""
    monkeypatch.setattr(directory_watcher, "PARTIAL_FILE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    watchers = []

    def start(inspector=inspector):
        if watchers:
            watchers.pop().close()
        watchers.append(DirectoryWatcher(InspectionService(inspector, ResultLog(output_directory)), input_directory))
        return watchers[0]

    yield start
    watchers[0].close()


def run_scans(watcher):
    for _ in range(3):
        watcher.process_scan()


def write_in_order(directory, contents):
    for modification_time, (name, content) in enumerate(contents.items(), start=1):
        (directory / name).write_bytes(content)
        os.utime(directory / name, (modification_time, modification_time))


def summarize_log(directory):
    return [(entry["photo"], len(entry["objects"])) for entry in read_log(directory)]


def test_process_scan_logs_backlog_by_modification_time_and_waits_for_partial_file(
    start_watcher, input_directory, output_directory
):
    contents = {
        "partial.png": PNG_BYTES[:5000],
        "older.png": encode_nuts(40, 40, 41),
        "newer.png": encode_nuts(40, 40, 42),
    }
    write_in_order(input_directory, contents)
    watcher = start_watcher()
    run_scans(watcher)
    (input_directory / "partial.png").write_bytes(PNG_BYTES)
    run_scans(watcher)

    expected = [("older.png", NUT_COUNT), ("newer.png", NUT_COUNT), ("partial.png", NUT_COUNT)]
    assert summarize_log(output_directory) == expected


@pytest.mark.parametrize("image_format", ["bmp", "png", "jpeg", "tiff", "ppm", "webp", "gif", "tga"])
def test_process_scan_logs_partially_written_file_once(start_watcher, input_directory, output_directory, image_format):
    buffer = io.BytesIO()
    Image.fromarray(IMAGE).save(buffer, image_format)
    content = buffer.getvalue()
    first_half = content[: len(content) // 2]
    watcher = start_watcher()

    for stage in (b"", first_half, first_half.ljust(len(content), b"\0"), content[:-1], content):
        (input_directory / f"a.{image_format}").write_bytes(stage)
        run_scans(watcher)

    assert summarize_log(output_directory) == [(f"a.{image_format}", NUT_COUNT)]


def test_process_scan_waits_while_writer_has_file_open(start_watcher, input_directory, output_directory):
    watcher = start_watcher()
    with (input_directory / "a.bmp").open("wb", buffering=0) as file:
        file.write(encode_nuts(40, suffix=".bmp"))
        run_scans(watcher)
        file.seek(0)
        file.write(encode_nuts(40, 40, suffix=".bmp"))
    run_scans(watcher)

    assert summarize_log(output_directory) == [("a.bmp", 2)]


def test_process_scan_distinguishes_black_border_and_padding_from_unwritten_end(
    start_watcher, input_directory, output_directory, monkeypatch
):
    monkeypatch.setattr(directory_watcher, "PARTIAL_FILE_TIMEOUT_SECONDS", 0)
    contents = {
        "border.bmp": encode_image(np.pad(IMAGE, ((2, 2), (8, 8), (0, 0))), ".bmp"),
        "padded.jpg": encode_image(IMAGE, ".jpg") + bytes(500),
        "unwritten.bmp": encode_image(IMAGE, ".bmp")[:-5000] + bytes(5000),
    }
    write_in_order(input_directory, contents)
    run_scans(start_watcher())

    assert summarize_log(output_directory) == [("border.bmp", NUT_COUNT), ("padded.jpg", NUT_COUNT)]


def test_process_scan_inspects_replacement_with_same_signature_and_reports_copy(
    start_watcher, input_directory, output_directory
):
    watcher = start_watcher()
    for lengths in ([40], [40, 40]):
        write_in_order(input_directory, {"a.bmp": encode_nuts(*lengths, suffix=".bmp")})
        run_scans(watcher)
    shutil.copy2(input_directory / "a.bmp", input_directory / "b.bmp")
    run_scans(watcher)
    run_scans(start_watcher())

    assert summarize_log(output_directory) == [("a.bmp", 1), ("a.bmp", 2), ("b.bmp", 0)]
    assert read_log(output_directory)[-1]["issue_codes"] == "duplicate_image"


@pytest.mark.parametrize("seed", range(3))
def test_process_scan_logs_each_content_once_over_random_operations(
    start_watcher, input_directory, output_directory, monkeypatch, seed
):
    monkeypatch.setattr(result_log, "ROTATION_THRESHOLD_BYTES", 1500)
    rng = np.random.default_rng(seed)
    watcher = start_watcher()
    expected_names = []
    deleted_entries = []
    for step in range(30):
        paths = sorted(input_directory.rglob("*.png"))
        operation = rng.choice(["add", "move", "replace", "touch", "delete_logs"]) if paths else "add"
        path = input_directory / f"{step}.png" if operation == "add" else rng.choice(paths)
        if operation in ("add", "replace"):
            path.write_bytes(encode_nuts(30 + step))
            expected_names.append(path.relative_to(input_directory).as_posix())
        elif operation == "move":
            (path.parent / "done").mkdir(exist_ok=True)
            path.rename(path.parent / "done" / f"{step}.png")
        elif operation == "touch":
            path.touch()
        else:
            for log_path in sorted(output_directory.glob("log-*.jsonl")):
                deleted_entries += map(json.loads, log_path.read_text().splitlines())
                log_path.unlink()
        if rng.random() < 0.3:
            watcher = start_watcher()
        run_scans(watcher)

    assert [entry["photo"] for entry in deleted_entries + read_log(output_directory)] == expected_names


@pytest.mark.parametrize("removed_keys", [(), ("sha256", "setup", "issue_codes")], ids=["current", "format1"])
def test_file_index_is_rebuilt_from_log(start_watcher, input_directory, output_directory, removed_keys):
    write_in_order(input_directory, {"a.png": encode_nuts(40), "b.png": encode_nuts(41)})
    watcher = start_watcher()
    run_scans(watcher)
    watcher.close()
    (output_directory / INDEX_FILENAME).unlink()
    entries = [{key: entry[key] for key in entry if key not in removed_keys} for entry in read_log(output_directory)]
    (output_directory / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    for name in ("a.png", "b.png"):
        (input_directory / name).rename(input_directory / f"renamed_{name}")
        run_scans(start_watcher())

    assert read_log(output_directory) == entries


def test_process_scan_compares_resized_image_with_rest_of_backlog(start_watcher, input_directory, output_directory):
    write_in_order(
        input_directory, {"resized.png": encode_image(resize_image(IMAGE, 64, 128), ".png"), "a.png": PNG_BYTES}
    )
    run_scans(start_watcher())

    actual = {entry["photo"]: entry["issue_codes"] for entry in read_log(output_directory)}
    assert actual == {"a.png": None, "resized.png": "no_scale"}


def test_process_scan_votes_over_views_after_invalid_name_is_corrected(
    start_watcher, three_view_inspector, input_directory, output_directory
):
    write_in_order(input_directory, {"x_3.png": encode_nuts(50), "x2.png": encode_nuts(37), "x_1.png": encode_nuts(51)})
    watcher = start_watcher(three_view_inspector)
    run_scans(watcher)
    (input_directory / "x2.png").rename(input_directory / "x_2.png")
    run_scans(watcher)

    entries = read_log(output_directory)
    assert [entry["issue_codes"] for entry in entries] == [None, "view_name_invalid", None, None]
    assert [decision["bin"] for decision in entries[-1]["decisions"]] == ["1"]


def test_process_scan_recognizes_copied_files_of_format_1_log(start_watcher, input_directory, output_directory):
    write_in_order(input_directory, {"a.png": PNG_BYTES, "b.bmp": encode_nuts(40, suffix=".bmp")})
    run_scans(start_watcher())
    entries = [{key: entry[key] for key in entry.keys() - {"sha256"}} for entry in read_log(output_directory)]
    (output_directory / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    for path in output_directory.glob(f"{INDEX_FILENAME}*"):
        path.unlink()
    (input_directory / "a.png").touch()
    (input_directory / "b.bmp").write_bytes(encode_nuts(40, 40, suffix=".bmp"))

    run_scans(start_watcher())

    assert summarize_log(output_directory) == [("a.png", NUT_COUNT), ("b.bmp", 1), ("b.bmp", 2)]
