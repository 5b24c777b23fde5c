"""Each test starts its own server on a free loopback port."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import d2agri
from d2agri.service.server import get_listener_url
from d2agri.workflows.serving import serve
from tests.service.helpers import TIMEOUT_SECONDS


@pytest.fixture
def inspector(make_threshold_predictor):
    return d2agri.Inspector(make_threshold_predictor(), "pecan", mm_per_px=1)


@pytest.fixture
def three_view_inspector(make_threshold_predictor, tmp_path):
    settings_path = tmp_path / "job.yaml"
    settings_path.write_text("job: pecan\nviews: 3")
    return d2agri.Inspector(make_threshold_predictor(), settings_path, mm_per_px=1)


@pytest.fixture
def input_directory(tmp_path):
    path = tmp_path / "input"
    path.mkdir()
    return path


@pytest.fixture
def output_directory(tmp_path):
    path = tmp_path / "output"
    path.mkdir()
    return path


@pytest.fixture
def run_server(inspector, output_directory):
    """A context manager that runs `serve` on a thread, and yields an HTTP client for it."""

    @contextmanager
    def run(inspector=inspector, **options):
        # Receives the server when it starts, or the future if `serve` fails before that.
        startup_queue = queue.Queue()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(serve, inspector, output_directory, port=0, on_start=startup_queue.put, **options)
            future.add_done_callback(startup_queue.put)
            server = startup_queue.get()
            if server is future:
                future.result()
            base_url = get_listener_url(server.listener)
            try:
                with httpx.Client(base_url=base_url, trust_env=False, timeout=TIMEOUT_SECONDS) as client:
                    yield client
            finally:
                server.stop()
            future.result()

    return run
