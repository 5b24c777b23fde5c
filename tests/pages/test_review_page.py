"""The page of `d2agri review`, in a browser."""

import math
import queue
import webbrowser
import zipfile
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from d2agri.inference.prompts import PromptSegmenter
from d2agri.pipeline.corrections import CorrectionStore
from d2agri.review.server import open_in_browser
from d2agri.structures.polygons import box_to_ellipse
from d2agri.workflows.inspection import measure

IMAGE_WIDTH = 400  # of the images in `results_directory`
WORKER_TIMEOUT_MS = 300_000  # for results that come from a worker process
KEYBOARD_PAN_CSS_PX = 80  # Leaflet's step for an arrow key
PHONE_VIEWPORT = {"width": 360, "height": 700}


class ReviewPage:
    """Page object of the review page. Points are in image pixels."""

    def __init__(self, page, image_to_window):
        self.page = page
        self._image_to_window = image_to_window
        expect(page.locator("#viewport img")).to_be_visible()

    def to_window(self, point):
        return self._image_to_window(self.page, *point, IMAGE_WIDTH)

    def click_points(self, *points):
        for point in points:
            self.page.mouse.click(*self.to_window(point))

    def drag_along(self, points):
        start, *waypoints = [self.to_window(point) for point in points]
        self.page.mouse.move(*start)
        self.page.mouse.down()
        for waypoint in waypoints:
            self.page.mouse.move(*waypoint)
        self.page.mouse.up()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def pan_with_key(self, arrow_key):
        """Press an arrow key, and wait until the pan animation is within one pixel of its end."""
        initial_origin = self.to_window((0, 0))
        self.press_keys(arrow_key)
        while math.dist(self.to_window((0, 0)), initial_origin) < KEYBOARD_PAN_CSS_PX - 1:
            self.page.wait_for_timeout(50)

    def expect_legend(self, *expected_entries):
        expect(self.page.locator("#legend li")).to_have_text(list(expected_entries))


class EllipseSegmenter(PromptSegmenter):
    """Replaces only the network: the mask of a box prompt is the box's inscribed ellipse."""

    LOGIT_SIZE = 256

    def _encode_image(self, crop):
        return None

    def _predict_logits(self, window, prompt):
        top_left, bottom_right = (prompt.reshape(2, 2) - window.box[:2]) * self.LOGIT_SIZE / window.size
        indices = np.arange(self.LOGIT_SIZE)
        cell_centers = np.stack(np.meshgrid(indices, indices), axis=2) + 0.5
        normalized_offsets = (2 * cell_centers - top_left - bottom_right) / (bottom_right - top_left)
        return (1 - np.linalg.norm(normalized_offsets, axis=2)).astype(np.float32)


def test_review_page_writes_every_kind_of_edit_to_outputs(
    open_page, serve_review, results_directory, image_to_window, read_output
):
    with serve_review(results_directory, EllipseSegmenter()) as url:
        page = open_page(url)
        review = ReviewPage(page, image_to_window)
        expect(page.locator("#image-list [aria-current]")).to_contain_text("b.png4 objects · 1 flagged")

        # Redraw the flagged object with a coarse polygon, which is refined to the object's edge.
        review.press_keys("n")
        expect(page.locator("#details")).to_contain_text("box_only")
        review.press_keys("r", "0")
        review.drag_along(box_to_ellipse((33, 198, 112, 238))[::8])
        expect(page.locator("#image-corrections")).to_contain_text("Your objects")

        # Add the unlabeled nut with a box prompt.
        review.press_keys("b")
        review.drag_along([(250, 195), (350, 245)])
        review.expect_legend("nut (5)")

        # Split a nut, merge the halves, and undo the merge.
        review.press_keys("x")
        review.drag_along([(70, 20), (70, 60), (70, 100)])
        review.expect_legend("nut (6)")
        review.press_keys("j")
        review.expect_legend("nut (5)")
        review.press_keys("Control+z")
        review.expect_legend("nut (6)")

        # Remove a nut.
        review.press_keys("v")
        review.click_points((190, 60))
        review.press_keys("Delete")
        review.expect_legend("nut (5)")

        # Reclassify both halves.
        review.click_points((50, 60))
        page.keyboard.down("Shift")
        review.click_points((90, 60))
        page.keyboard.up("Shift")
        page.fill("#class-name", "<b>half")
        review.press_keys("Enter", "k")
        review.expect_legend("nut (3)", "<b>half (2)")

        # Exclude the region around the nut at (310, 60).
        review.press_keys("l")
        review.click_points((260, 20), (360, 20), (360, 100), (260, 100))
        review.press_keys("Enter")

        # Set the scale to 50 mm per 200 px.
        review.press_keys("m")
        review.click_points((100, 150), (300, 150))
        page.keyboard.type("50")
        page.get_by_label("For all photos").check()
        review.press_keys("Enter")
        expect(page.locator("#image-corrections")).to_contain_text("Scale: 50 mm, for all")

        page.check("#image-checked")
        with page.expect_download(timeout=WORKER_TIMEOUT_MS) as download:
            page.get_by_role("link", name="Workbook").click()
        with zipfile.ZipFile(download.value.path()) as workbook:
            assert any(b"&lt;b&gt;half" in workbook.read(name) for name in workbook.namelist())

        review.click_points((300, 220))
        expect(page.locator("#details div", has_text="Corrected")).to_contain_text("added")
        review.expect_legend("not counted (1)", "nut (2)", "<b>half (2)")
        report_page = open_page(f"{url}/files/report.html")
        expect(report_page.locator("#correction-summary")).to_contain_text("corrected: 4, removed: 1, left out: 1")

    object_rows = read_output(results_directory / "objects.csv")
    assert [(row["photo"], row["class"], row["corrected"]) for row in object_rows] == [
        *[("a.png", "nut", "")] * 4,
        ("b.png", "nut", "redrawn"),
        ("b.png", "nut", "added"),
        *[("b.png", "<b>half", "split")] * 2,
    ]
    assert [float(row["length_mm"]) for row in object_rows[3:6]] == pytest.approx([20, 20, 25], rel=0.02)
    expected_half_area = np.pi * 10 * 5 / 2
    assert [float(row["area_mm2"]) for row in object_rows[6:]] == pytest.approx([expected_half_area] * 2, rel=0.06)
    image_row = read_output(results_directory / "photos.csv")[1]
    assert [image_row[column] for column in ("checked", "corrected", "removed", "left_out")] == ["true", "4", "1", "1"]


def test_review_page_synchronizes_tabs_and_draws_with_keyboard(
    open_page, serve_review, results_directory, image_to_window
):
    with serve_review(results_directory) as url:
        first_tab = ReviewPage(open_page(url), image_to_window)
        second_tab = ReviewPage(open_page(url), image_to_window)
        first_tab.press_keys("n", "Delete")
        second_tab.expect_legend("nut (3)")
        second_tab.press_keys("Control+z")
        first_tab.expect_legend("nut (4)")

        # Draw a triangle. The space bar adds a vertex at the center of the viewport.
        first_tab.page.uncheck("#refine-new-masks")
        first_tab.press_keys("0", "d")
        first_tab.page.focus("#viewport")
        for arrow_key in ("ArrowRight", "ArrowDown"):
            first_tab.press_keys("Space")
            first_tab.pan_with_key(arrow_key)
        first_tab.press_keys("Space", "Enter")
        second_tab.expect_legend("nut (5)")

        first_tab.page.set_viewport_size(PHONE_VIEWPORT)
        assert first_tab.page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_tab_of_earlier_server_reports_restart_and_cannot_edit(
    open_page, serve_review, results_directory, image_to_window, monkeypatch
):
    with serve_review(results_directory) as url:
        review = ReviewPage(open_page(url), image_to_window)
        review.press_keys("n")

    with serve_review(results_directory, port=urlsplit(url).port) as new_url:
        review.press_keys("Delete")
        expect(review.page.locator("#notice")).to_contain_text("has been restarted")

        # The redirect file that the browser receives leads to the new server.
        opened_urls = queue.Queue()
        monkeypatch.setattr(webbrowser, "open", opened_urls.put)
        with open_in_browser(f"{new_url}/"):
            review.page.goto(opened_urls.get())
            review.expect_legend("nut (4)")
    assert not CorrectionStore.read(results_directory).by_name


def test_review_page_hides_outlines_of_image_that_is_replaced_while_open(
    open_page, serve_review, results_directory, image_to_window, save_nut_image
):
    image_directory = results_directory.with_name("images")
    with serve_review(results_directory) as url:
        page = open_page(url)
        review = ReviewPage(page, image_to_window)
        review.expect_legend("nut (4)")

        save_nut_image(image_directory / "b.png", 2)
        expect(page.locator("#notice")).to_contain_text("b.png cannot be shown or edited: its file has been replaced")
        review.expect_legend()

        measure(image_directory, results_directory)
        expect(page.locator("#notice")).to_contain_text("b.png has been replaced and predicted again")
        page.get_by_role("button", name="b.png").click()
        review.expect_legend("nut (2)")
        expect(page.locator("#notice")).to_be_hidden()


def test_training_dialog_trains_on_checked_images_and_predicts_others(
    open_page, serve_review, results_directory, image_to_window, read_output, tmp_path_factory
):
    # Training works after the results have been moved along with their images.
    results_directory = results_directory.parent.rename(tmp_path_factory.mktemp("moved") / "lot") / "out"
    with serve_review(results_directory) as url:
        page = open_page(url)
        review = ReviewPage(page, image_to_window)
        review.press_keys("n", "Delete", "c")

        page.click("#open-training-dialog")
        page.fill("#training-minutes", "0.01")
        page.click("#start-training")
        expect(page.locator("#training-progress")).to_be_visible()
        expect(page.locator("#training-status")).to_contain_text("The model is in", timeout=WORKER_TIMEOUT_MS)
        report_path = page.get_attribute("#training-report", "href")
        assert page.request.get(f"{url}/{report_path}").ok
        review.expect_legend("nut (3)")

    labels = read_output(results_directory / "trained_models/1/labels.json")
    assert [image["file_name"] for image in labels["images"]] == ["b.png"]
    assert len(labels["annotations"]) == 3
    assert read_output(results_directory / "summary.json")["model"]["file"] == "model.safetensors"

    # The checked image keeps its labels, which score 1. The other has the new model's predictions, if any.
    object_rows = read_output(results_directory / "objects.csv")
    assert {row["score"] for row in object_rows if row["photo"] != "a.png"} == {"1.0"}
    assert all(row["score"] != "1.0" for row in object_rows if row["photo"] == "a.png")
