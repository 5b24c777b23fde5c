"""Fixtures of the browser tests."""

import os
import shutil
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.review.server import open_review_server
from d2agri.workflows.inspection import measure

CHROMIUM_EXECUTABLES = ["chromium", "chromium-browser", "google-chrome"]
DEFAULT_VIEWPORT = {"width": 1300, "height": 760}
NUT_COLOR = (170, 190, 210)


def find_chromium():
    for name in CHROMIUM_EXECUTABLES:
        if path := shutil.which(name):
            return path
    return None


@pytest.fixture(scope="module")
def browser():
    executable_path = find_chromium()
    if executable_path is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a new browser context.

    An uncaught exception, a console message, a dialog or a cross-origin request in the page fails the test.
    """
    contexts = []
    errors = []

    def record_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def record_console_message(message):
        # Some tests provoke HTTP errors and missing files, which the browser logs.
        if "Failed to load resource" not in message.text:
            errors.append(message.text)

    def open_url(url, viewport=DEFAULT_VIEWPORT, **context_options):
        url_parts = urlsplit(url)
        allowed_prefixes = ("file:", "data:", "blob:", f"{url_parts.scheme}://{url_parts.netloc}/")

        def record_cross_origin_request(request):
            if not request.url.startswith(allowed_prefixes):
                errors.append(request.url)

        context = browser.new_context(viewport=viewport, **context_options)
        contexts.append(context)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", record_dialog)
        page.on("console", record_console_message)
        page.on("request", record_cross_origin_request)
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture(scope="session")
def image_to_window():
    """A function that converts a point from the pixels of the viewer's image to window coordinates."""

    def convert_point(page, x, y, image_width):
        box = page.locator("#viewport img").bounding_box()
        scale = box["width"] / image_width
        return box["x"] + x * scale, box["y"] + y * scale

    return convert_point


@pytest.fixture(scope="session")
def serve_review():
    """A context manager that runs the review server on a thread, and yields its URL without the last slash."""

    @contextmanager
    def serve_directory(directory, prompt_segmenter=None, port=0):
        with open_review_server(directory, port, prompt_segmenter) as server:
            thread = threading.Thread(target=server.run_until_stopped)
            thread.start()
            try:
                yield server.url.removesuffix("/")
            finally:
                server.stop()
                thread.join()

    return serve_directory


@pytest.fixture(scope="session")
def save_nut_image():
    """A function that writes a labeled 400 x 300 image with up to six nuts."""

    def save_image(path, nut_count):
        centers = [(x, y) for y in (60, 220) for x in (70, 190, 310)]
        nuts = [SyntheticObject("nut", x, y, 80, 40, color=NUT_COLOR) for x, y in centers[:nut_count]]
        save_scene(path, *draw_scene(nuts, 300, 400, seed=nut_count))

    return save_image


@pytest.fixture
def results_directory(tmp_path):
    """The output of `measure` for a.png and b.png in `tmp_path / "images"`, each 400 x 300 with four labeled nuts.

    In b.png, the nut at (70, 220) has only a box, so it is flagged, and a fifth nut at (300, 220) has no label.
    """
    centers = [(70, 60), (190, 60), (310, 60), (70, 220)]
    nuts = [SyntheticObject("nut", x, y, 80, 40, color=NUT_COLOR) for x, y in centers]
    save_scene(tmp_path / "images/a.png", *draw_scene(nuts, 300, 400))

    unlabeled_nut = SyntheticObject("nut", 300, 220, 100, 50, color=NUT_COLOR)
    image, labels = draw_scene([*nuts, unlabeled_nut], 300, 400, seed=1)
    labels = labels[:4]
    labels.masks[3] = None
    save_scene(tmp_path / "images/b.png", image, labels)

    measure(tmp_path / "images", tmp_path / "out")
    return tmp_path / "out"
