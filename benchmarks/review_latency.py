"""Input latency and frame times of the review page, on a synthetic scan of 18 megapixels with 3,000 grains.

    python benchmarks/review_latency.py

Latency is measured in the page, from the input event to the end of the frame that shows its result.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, expect
from review_driver import activate_prompt_tool, drag_mouse, image_to_window, open_review_page
from timing import print_table

from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene, scatter_objects
from d2agri.workflows.inspection import measure

IMAGE_HEIGHT = 3600
IMAGE_WIDTH = 5100
GRAIN_COUNT = 3000
TRIAL_COUNT = 40
TRIAL_INTERVAL_MS = 500

# Sets window.latencyMs to a promise of the time from the next event of a type to the paint of an element's change.
OBSERVE_LATENCY_SCRIPT = """([eventType, elementId]) => {
  window.latencyMs = new Promise((resolve) => {
    const observeElement = (event) => {
      const observer = new MutationObserver(() => {
        observer.disconnect();
        // A task queued in an animation frame runs after that frame is painted.
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - event.timeStamp)));
      });
      observer.observe(document.getElementById(elementId), { childList: true });
    };
    addEventListener(eventType, observeElement, { once: true, capture: true });
  });
}"""
START_FRAME_RECORDING_SCRIPT = """() => {
  window.frameTimestamps = [];
  const recordFrame = (timestamp) => {
    window.frameTimestamps.push(timestamp);
    window.frameRequestId = requestAnimationFrame(recordFrame);
  };
  window.frameRequestId = requestAnimationFrame(recordFrame);
}"""
STOP_FRAME_RECORDING_SCRIPT = """() => {
  cancelAnimationFrame(window.frameRequestId);
  return window.frameTimestamps;
}"""


def measure_latency(page: Page, event_type: str, element_id: str, send_input: Callable[[], None]) -> float:
    """Return the milliseconds from the `event_type` event of `send_input` until `element_id` is repainted."""
    page.evaluate(OBSERVE_LATENCY_SCRIPT, [event_type, element_id])
    send_input()
    latency_ms = page.evaluate("window.latencyMs")
    page.wait_for_timeout(TRIAL_INTERVAL_MS)
    return latency_ms


def measure_click_latency(page: Page, grain: SyntheticObject, element_id: str) -> float:
    """Return the milliseconds from a click on `grain` until `element_id` is repainted."""
    x, y = image_to_window(page, grain.x, grain.y)
    return measure_latency(page, "pointerup", element_id, partial(page.mouse.click, x, y))


def measure_pan_frame_times(page: Page) -> list[float]:
    """Pan back and forth twice, and return the duration of each frame in milliseconds."""
    page.evaluate(START_FRAME_RECORDING_SCRIPT)
    for _ in range(2):
        drag_mouse(page, (600, 400), (800, 500), step_count=40)
        drag_mouse(page, (800, 500), (600, 400), step_count=40)
    timestamps = page.evaluate(STOP_FRAME_RECORDING_SCRIPT)
    return np.diff(timestamps).tolist()


def run_trials(page: Page, target_grains: Sequence[SyntheticObject]) -> dict[str, list[float]]:
    """Remove each target grain and add it again with a prompt. Return the times in milliseconds, by action."""
    times_ms: dict[str, list[float]] = defaultdict(list)
    press_delete = partial(page.keyboard.press, "Delete")
    for trial_index, grain in enumerate(target_grains):
        times_ms["Click on an object"].append(measure_click_latency(page, grain, "selection-count"))
        # The selection is cleared at once, and the legend is updated when the server has responded.
        if trial_index % 2 == 0:
            latency_ms = measure_latency(page, "keydown", "selection-count", press_delete)
            times_ms["Remove, until it is gone from view"].append(latency_ms)
        else:
            latency_ms = measure_latency(page, "keydown", "legend", press_delete)
            times_ms["Remove, until it is saved"].append(latency_ms)
    expect(page.locator("#save-status")).to_have_text("Saved.")
    times_ms["Frame while panning the whole scan"] = measure_pan_frame_times(page)

    # Center the image, and zoom to 1:1.
    page.keyboard.press("0")
    page.keyboard.press("1")
    activate_prompt_tool(page)
    for grain in target_grains:
        times_ms["Prompt by a click"].append(measure_click_latency(page, grain, "legend"))
    expect(page.locator("#legend")).to_have_text(f"grain ({GRAIN_COUNT})", timeout=5000)

    page.keyboard.press("v")
    expect(page.locator("#save-status")).to_have_text("Saved.")
    times_ms["Frame while panning at 1:1"] = measure_pan_frame_times(page)
    return times_ms


def compute_distance_from_center(grain: SyntheticObject) -> float:
    return np.hypot(grain.x - IMAGE_WIDTH / 2, grain.y - IMAGE_HEIGHT / 2)


def main() -> None:
    template = SyntheticObject("grain", 0, 0, 70, 22, color=(190, 205, 215))
    grains = scatter_objects([template] * GRAIN_COUNT, IMAGE_HEIGHT, IMAGE_WIDTH, np.random.default_rng(0))
    # The grains nearest to the center are in the viewport at 1:1.
    target_grains = sorted(grains, key=compute_distance_from_center)[:TRIAL_COUNT]

    with tempfile.TemporaryDirectory() as temporary_directory:
        input_directory = Path(temporary_directory, "in")
        output_directory = Path(temporary_directory, "out")
        save_scene(input_directory / "scan.jpg", *draw_scene(grains, IMAGE_HEIGHT, IMAGE_WIDTH))
        measure(input_directory, output_directory)
        with open_review_page(output_directory) as page:
            times_ms = run_trials(page, target_grains)

    rows = [
        {"action": action, "median ms": np.median(values), "95th percentile": np.quantile(values, 0.95)}
        for action, values in times_ms.items()
    ]
    print_table("The review page", rows)


if __name__ == "__main__":
    main()
