"""Start `d2agri review`, and drive its page in Chromium with real mouse and keyboard events."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

TIMEOUT_MS = 3_600_000  # must cover a whole training run
GET_IMAGE_TRANSFORM_SCRIPT = """async (image) => {
  await image.decode();
  const box = image.getBoundingClientRect();
  return [box.x, box.y, box.width / image.naturalWidth];
}"""

type Point = tuple[float, float]


def _read_server_url(log_lines: Iterable[str]) -> str:
    for line in log_lines:
        if match := re.search(r"http://\S+", line):
            return match[0]
    raise RuntimeError("d2agri review exited before it logged its URL.")


@contextmanager
def open_review_page(directory: Path) -> Iterator[Page]:
    """Run `d2agri review` on `directory`, and yield its page once the first image is visible."""
    expect.set_options(timeout=TIMEOUT_MS)
    command = [sys.executable, "-m", "d2agri", "review", str(directory), "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            url = _read_server_url(server.stderr or ())
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1440, "height": 860})
            page.set_default_timeout(TIMEOUT_MS)
            page.goto(url)
            expect(page.locator("#viewport img")).to_be_visible()
            yield page
        finally:
            server.terminate()
            _, server_log = server.communicate()
            print(server_log, end="", file=sys.stderr)


def image_to_window(page: Page, x: float, y: float) -> Point:
    """Convert a point from the pixels of the open image to window coordinates, in CSS pixels."""
    left, top, scale = page.locator("#viewport img").evaluate(GET_IMAGE_TRANSFORM_SCRIPT)
    return left + x * scale, top + y * scale


def drag_mouse(page: Page, start: Point, end: Point, step_count: int = 3) -> None:
    """Drag from `start` to `end`, in window coordinates, with `step_count` mousemove events."""
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=step_count)
    page.mouse.up()


def activate_prompt_tool(page: Page) -> None:
    """Select the prompt tool, and wait until the server has encoded the visible region."""
    with page.expect_response("**/prepare"):
        page.keyboard.press("b")
