"""Measures `grains` in production use. The HTTP service runs on the loopback interface.

python benchmarks/service_throughput.py request | load [MINUTES] | frames [COUNT] | kills [COUNT] | files FILE...
"""

import argparse
import csv
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from process_memory import read_resident_mb
from timing import TableRow, print_table

import d2agri
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, generate_nut_scene
from d2agri.io.camera_source import CameraFrame, CameraSettings, CameraSource
from d2agri.io.images import EmbeddedImage, encode_image, read_image, write_image
from d2agri.service.camera_watcher import CameraWatcher
from d2agri.service.inspection_service import InspectionService
from d2agri.service.result_log import ResultLog

type LogEntry = dict[str, Any]

D2AGRI_COMMAND = [sys.executable, "-m", "d2agri"]
MM_PER_PX = 0.5
JOB_OPTIONS = ["--job", "pecan", "--mm-per-px", str(MM_PER_PX)]
INSPECT_ROUTE = "/v1/inspect"
CLIENT_COUNT = 8
REQUEST_COUNT = 200
MEMORY_SAMPLE_COUNT = 5
IMAGES_PER_KILL = 12
FILE_REPEATS = 3

# The synthetic conveyor belt is a periodic image that moves down through the frame. Sizes are in pixels.
BELT_SEED_COUNT = 8
BELT_SEED_LENGTH = 42
BELT_SEED_WIDTH = 26
BELT_SEED_SPACING = 60
BELT_WIDTH = 120
BELT_SPEED = 2  # per frame
FRAME_HEIGHT = 160
# The belt stops for the last twentieth of each cycle.
CYCLE_FRAME_COUNT = 20_000
MOVING_FRAME_COUNT = 19_000


def generate_jpegs() -> list[bytes]:
    """Return one encoded image of synthetic pecans for each client."""
    return [encode_image(generate_nut_scene(seed)[0]) for seed in range(CLIENT_COUNT)]


def read_server_url(log_lines: Iterable[str]) -> str:
    """Consume the server's standard error until it prints its URL."""
    for line in log_lines:
        match = re.search(r"http://[\d.:]+", line)
        if match:
            return match[0]
    raise RuntimeError("`d2agri serve` exited without printing its URL.")


@contextmanager
def start_server(output_directory: Path) -> Iterator[tuple[subprocess.Popen, httpx.Client]]:
    """Run `d2agri serve` on a free port, and yield its process and a client for it."""
    command = [*D2AGRI_COMMAND, "serve", "grains", "--out", str(output_directory), "--port", "0", *JOB_OPTIONS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            with httpx.Client(base_url=read_server_url(server.stderr), trust_env=False, timeout=60) as client:
                yield server, client
        finally:
            server.terminate()


def read_log_entries(output_directory: Path) -> list[LogEntry]:
    return list(ResultLog(output_directory).read_entries())


def has_consistent_numbering(entries: list[LogEntry]) -> bool:
    """Return whether the objects are numbered consecutively from 1, and no frame number is repeated."""
    object_numbers = [row["nut"] for entry in entries for row in entry["objects"]]
    frame_numbers = {entry["frame"] for entry in entries}
    return object_numbers == list(range(1, len(object_numbers) + 1)) and len(frame_numbers) == len(entries)


def read_object_rows(output_directory: Path) -> list[list[str]]:
    """Return the rows of objects.csv without the header, or none if the file does not exist."""
    csv_path = output_directory / "objects.csv"
    if not csv_path.exists():
        return []
    return list(csv.reader(csv_path.read_text("utf-8-sig").splitlines()))[1:]


def measure_request_overhead(work_directory: Path) -> TableRow:
    """Time HTTP requests against decoding and inspecting the same images in this process."""
    jpegs = generate_jpegs()
    inspector = d2agri.Inspector("grains", "pecan", mm_per_px=MM_PER_PX)
    inspector_ms = []
    request_ms = []
    with start_server(work_directory) as (_, client):
        # Unlike httpx, http.client has a negligible overhead.
        connection = HTTPConnection(client.base_url.host, client.base_url.port)
        for request_index in range(REQUEST_COUNT):
            jpeg = jpegs[request_index % len(jpegs)]
            start_time = time.perf_counter()
            inspector(read_image(EmbeddedImage(work_directory, jpeg)))
            inspector_ms.append(1000 * (time.perf_counter() - start_time))

            start_time = time.perf_counter()
            connection.request("POST", INSPECT_ROUTE, jpeg)
            response_body = connection.getresponse().read()
            request_ms.append(1000 * (time.perf_counter() - start_time))
            assert b'"objects"' in response_body, response_body
    return {
        "Inspector, ms": f"{np.median(inspector_ms):.1f}",
        "request, ms": f"{np.median(request_ms):.1f}",
        "overhead, ms": f"{np.median(np.subtract(request_ms, inspector_ms)):.1f}",
        "99th percentile over the median": f"{np.quantile(request_ms, 0.99) / np.median(request_ms):.2f}",
    }


def run_load_test(work_directory: Path, minutes: float) -> TableRow:
    """Send requests from concurrent clients for `minutes`, and compare the responses with the service's log."""
    jpegs = generate_jpegs()
    seconds = 60 * minutes
    with start_server(work_directory) as (server, client), ThreadPoolExecutor(CLIENT_COUNT) as executor:
        deadline = time.monotonic() + seconds

        def post_until_deadline(jpeg: bytes) -> list[httpx.Response]:
            client_responses = []
            while time.monotonic() < deadline:
                client_responses.append(client.post(INSPECT_ROUTE, content=jpeg))
            return client_responses

        responses_per_client = executor.map(post_until_deadline, jpegs)
        memory_samples_mb = []
        for _ in range(MEMORY_SAMPLE_COUNT):
            time.sleep(seconds / MEMORY_SAMPLE_COUNT)
            memory_samples_mb.append(round(read_resident_mb(server.pid)))
        responses = [response for client_responses in responses_per_client for response in client_responses]

    results = [response.json() for response in responses if response.is_success]
    results.sort(key=lambda result: result["frame"])
    log_entries = read_log_entries(work_directory)
    return {
        "requests": len(responses),
        "errors": len(responses) - len(results),
        "log equals the responses": results == log_entries and has_consistent_numbering(log_entries),
        "MB, at each fifth": memory_samples_mb,
    }


def draw_belt() -> np.ndarray:
    """Return one period of the belt, with seeds in two alternating lanes."""
    seeds = []
    for seed_index in range(BELT_SEED_COUNT):
        x = 40 + 40 * (seed_index % 2)
        y = BELT_SEED_SPACING * (seed_index + 0.5)
        seeds.append(SyntheticObject("", x, y, BELT_SEED_LENGTH, BELT_SEED_WIDTH, angle=40 * seed_index))
    return draw_scene(seeds, BELT_SEED_COUNT * BELT_SEED_SPACING, BELT_WIDTH)[0]


def count_visible_seeds(belt_offset: int) -> int:
    """Return how many seeds have been at least partly in the frame, once the belt has moved by `belt_offset` pixels."""
    # Coordinates on the belt, on which the frame's top edge has moved from 0 to -belt_offset.
    first_center_y = FRAME_HEIGHT // BELT_SEED_SPACING * BELT_SEED_SPACING + BELT_SEED_SPACING // 2
    min_center_y = -belt_offset - BELT_SEED_LENGTH // 2
    return len(range(first_center_y, min_center_y, -BELT_SEED_SPACING))


def run_camera_test(work_directory: Path, frame_count: int) -> TableRow:
    """Track the seeds in `frame_count` frames of the belt, and compare the log with the number that was visible."""
    belt_image = draw_belt()
    belt_offset = 0
    memory_samples_mb = []

    def generate_frames() -> Iterator[np.ndarray]:
        nonlocal belt_offset
        for frame_number in range(1, frame_count + 1):
            if frame_number % CYCLE_FRAME_COUNT < MOVING_FRAME_COUNT or frame_number == frame_count:
                belt_offset += BELT_SPEED
            yield np.take(belt_image, np.arange(FRAME_HEIGHT) - belt_offset, axis=0, mode="wrap")
            if frame_number % (frame_count // MEMORY_SAMPLE_COUNT) == 0:
                memory_samples_mb.append(round(read_resident_mb()))

    service = InspectionService(d2agri.Inspector("grains", "pecan", mm_per_px=1), ResultLog(work_directory))
    watcher = CameraWatcher(service, CameraSource("camera0", "camera:0", 0, CameraSettings()))
    watcher.process_frames(CameraFrame(pixels, time.time(), time.monotonic(), 0) for pixels in generate_frames())
    log_entries = read_log_entries(work_directory)
    return {
        "frames": log_entries[-1]["frame"],
        "visible seeds": count_visible_seeds(belt_offset),
        "logged seeds": sum(len(entry["objects"]) for entry in log_entries),
        "consistent numbering": has_consistent_numbering(log_entries),
        "MB, at each fifth": memory_samples_mb,
    }


def run_and_kill(command: list[str], rng: np.random.Generator) -> int:
    """Kill `command` at a random time, and return the number of lines that it printed."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        # Half of the kills follow the first line of output. The others are timed from the start-up.
        first_line = process.stdout.readline() if rng.random() < 0.5 else b""
        max_delay_seconds = 0.6 if first_line else 2
        time.sleep(rng.uniform(0, max_delay_seconds))
        process.kill()
        output = first_line + process.stdout.read()
    return output.count(b"\n")


def run_predict_kill_test(work_directory: Path, kill_count: int, rng: np.random.Generator) -> TableRow:
    """Kill and resume `d2agri predict`. Every row that it streamed must be saved, as in an uninterrupted run."""
    jpegs = generate_jpegs()
    input_directory = work_directory / "images"
    for image_index in range(IMAGES_PER_KILL * kill_count):
        write_image(input_directory / f"{image_index:03}.jpg", jpegs[image_index % len(jpegs)])

    command = [*D2AGRI_COMMAND, "predict", "grains", str(input_directory), *JOB_OPTIONS, "--stream", "--resume"]
    killed_directory = work_directory / "killed"
    lost_row_count = 0
    for _ in range(kill_count):
        initial_row_count = len(read_object_rows(killed_directory))
        streamed_row_count = run_and_kill([*command, "--out", str(killed_directory)], rng)
        saved_row_count = len(read_object_rows(killed_directory)) - initial_row_count
        lost_row_count += max(streamed_row_count - saved_row_count, 0)

    uninterrupted_directory = work_directory / "uninterrupted"
    for output_directory in (killed_directory, uninterrupted_directory):
        subprocess.run([*command, "--out", output_directory], check=True, capture_output=True)
    has_equal_rows = read_object_rows(killed_directory) == read_object_rows(uninterrupted_directory)
    has_temporary_files = any(work_directory.rglob(".partial*"))
    is_consistent = has_equal_rows and not has_temporary_files
    return {"command": "predict", "kills": kill_count, "rows lost": lost_row_count, "consistent": is_consistent}


def run_serve_kill_test(work_directory: Path, kill_count: int, rng: np.random.Generator) -> TableRow:
    """Kill and restart `d2agri serve` during requests. Every response must be in its log."""
    jpeg = generate_jpegs()[0]
    output_directory = work_directory / "served"
    results = []
    for _ in range(kill_count):
        with start_server(output_directory) as (server, client), suppress(httpx.TransportError):
            threading.Timer(rng.uniform(0, 1), server.kill).start()
            while True:
                results.append(client.post(INSPECT_ROUTE, content=jpeg).json())

    log_entries = read_log_entries(output_directory)
    lost_row_count = sum(result not in log_entries for result in results)
    is_consistent = has_consistent_numbering(log_entries)
    return {"command": "serve", "kills": kill_count, "rows lost": lost_row_count, "consistent": is_consistent}


def time_predict_command(work_directory: Path, input_path: Path) -> TableRow:
    """Return the median wall time of `d2agri predict`, from the start of the process until it exits."""
    command = [*D2AGRI_COMMAND, "predict", "grains", str(input_path), "--out", str(work_directory)]
    durations = []
    for _ in range(FILE_REPEATS):
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        durations.append(time.perf_counter() - start_time)
    return {
        "input": input_path.name,
        "objects": len(read_object_rows(work_directory)),
        "seconds": f"{statistics.median(durations):.2f}",
    }


def run_part(args: argparse.Namespace, work_directory: Path) -> Iterator[TableRow]:
    match args.part:
        case "request":
            yield measure_request_overhead(work_directory)
        case "load":
            yield run_load_test(work_directory, args.minutes)
        case "frames":
            yield run_camera_test(work_directory, args.count)
        case "kills":
            rng = np.random.default_rng(0)
            yield run_predict_kill_test(work_directory, args.count, rng)
            yield run_serve_kill_test(work_directory, args.count, rng)
        case "files":
            for input_path in args.files:
                yield time_predict_command(work_directory, input_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="part", required=True)
    subparsers.add_parser("request", help="the overhead of an HTTP request")
    load_parser = subparsers.add_parser("load", help="errors and memory with concurrent clients")
    load_parser.add_argument("minutes", nargs="?", type=float, default=10)
    frames_parser = subparsers.add_parser("frames", help="counts and memory over a long camera stream")
    frames_parser.add_argument("count", nargs="?", type=int, default=100_000)
    kills_parser = subparsers.add_parser("kills", help="recovery of `predict` and `serve` from SIGKILL")
    kills_parser.add_argument("count", nargs="?", type=int, default=20)
    files_parser = subparsers.add_parser("files", help="the wall time of `predict`")
    files_parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_table(args.part.title(), run_part(args, Path(temporary_directory)))


if __name__ == "__main__":
    main()
