"""The report of a lot, in a browser."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.reporting import lot_page
from d2agri.reporting.columns import format_heading, format_table
from d2agri.workflows.inspection import measure

MARKUP_CLASS_NAME = "=1+1</script><img src=x onerror=alert(1)>"
LONG_FILENAME = "-番茄 #1 PXL_20250105_102231123_with_a_very_long_name_indeed.png"
CORRUPT_IMAGE_COUNT = 7
A4_CONTENT_WIDTH_PX = 688
PHONE_WIDTH_PX = 360


def save_test_images(directory):
    """Save two labeled images.

    LONG_FILENAME (300 x 200) has two diagonal objects with overlapping boxes, on white.
    b.png has 120 grains, of which every tenth is broken.
    """
    diagonal_objects = [
        SyntheticObject("碎米", 130, 100, 150, 24, 45),
        SyntheticObject(MARKUP_CLASS_NAME, 180, 100, 140, 24, 45),
    ]
    save_scene(directory / LONG_FILENAME, *draw_scene(diagonal_objects, 200, 300, background=(250, 250, 250)))

    grains = []
    for index in range(120):
        row, column = divmod(index, 15)
        length = 13 if index % 10 == 0 else 26 + index / 40
        grains.append(SyntheticObject("碎米", 20 + 40 * column, 20 + 40 * row, length, 9, color=(190, 190, 190)))
    save_scene(directory / "b.png", *draw_scene(grains, 340, 600, background=(20, 20, 20)))


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """The report of a rice job on the two test images and on CORRUPT_IMAGE_COUNT files that cannot be decoded."""
    directory = tmp_path_factory.mktemp("report")
    input_directory = directory / "in"
    save_test_images(input_directory)
    label_text = (input_directory / "b.json").read_text()
    for index in range(CORRUPT_IMAGE_COUNT):
        image_path = input_directory / f"corrupt{index}.png"
        image_path.write_bytes(b"invalid content")
        image_path.with_suffix(".json").write_text(label_text.replace("b.png", image_path.name))

    job_path = directory / "job.yaml"
    job_path.write_text("job: rice\nwhole_length: 7\nlimits: {broken: 2}")
    measure(input_directory, directory / "lot 7", str(job_path), FixedScale(0.25))
    return (directory / "lot 7/report.html").as_uri()


def capture_screenshot(locator):
    """Return the element's pixels as an (H, W, 3) RGB array."""
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))


def read_object_column(page, heading):
    column_index = page.locator("#object-table th").all_text_contents().index(heading)
    return page.locator(f"#object-table tbody td:nth-child({column_index + 1})").all_text_contents()


def sort_objects_by(page, heading):
    page.locator("#object-table").get_by_role("button", name=heading).click()


def overflows_horizontally(locator):
    return locator.evaluate("element => element.scrollWidth > element.clientWidth")


def overflows_vertically(locator):
    return locator.evaluate("element => element.scrollHeight > element.clientHeight")


def test_report_shows_verdict_lot_name_and_image_table(open_page, report_url):
    page = open_page(report_url)

    expect(page.locator("#verdict")).to_contain_text("122 grains")
    expect(page.locator("#lot")).to_contain_text("lot 7 · 20")
    image_rows = page.locator("#image-table tbody tr")
    assert image_rows.count() == 2 + CORRUPT_IMAGE_COUNT
    assert image_rows.nth(1).locator("td").all_text_contents()[:3] == ["b.png", "no", "120"]
    assert "Mean length (mm)" in page.locator("#image-table th").all_text_contents()
    decimal_counts = {len(text.partition(".")[2]) for text in read_object_column(page, "Length (mm)")}
    assert decimal_counts == {2}


def test_viewer_hover_hit_tests_polygons_and_details_do_not_overflow(open_page, report_url, image_to_window):
    page = open_page(report_url)
    page.locator("#object-browser").scroll_into_view_if_needed()
    details_card = page.locator(".viewer .card")
    assert not overflows_horizontally(details_card)
    assert LONG_FILENAME in details_card.inner_text()

    # All three points are inside the bounding boxes of both objects.
    for x, y, expected_title in [(145, 115, "Object 1"), (155, 100, "Point at an object"), (165, 85, "Object 2")]:
        page.mouse.move(*image_to_window(page, x, y, image_width=300))
        expect(page.locator("#details-title")).to_have_text(expected_title)
    assert not overflows_horizontally(details_card)
    assert MARKUP_CLASS_NAME in details_card.inner_text()


def test_object_table_click_zooms_to_object_despite_pointer_jitter(open_page, report_url):
    page = open_page(report_url)
    sort_objects_by(page, "Length (mm)")
    object_numbers = read_object_column(page, "Object")
    viewport = page.locator("#viewport")

    for row_index in (5, 14, 33):
        # The viewer starts above the window, so the click scrolls it under the pointer.
        row = page.locator("#object-table tbody tr").nth(row_index)
        row.evaluate("row => row.scrollIntoView({block: 'center'})")
        page.evaluate("offset => scrollBy(0, offset)", row.bounding_box()["y"] - 230)
        x = viewport.bounding_box()["width"] / 2 + 30 * (row_index % 3)
        y = row.bounding_box()["y"] + 10
        page.mouse.click(x, y)
        page.mouse.move(x + 2, y + 1)

        expect(page.locator("#details-title")).to_have_text(f"Object {object_numbers[row_index]}")
        expect(viewport).to_be_in_viewport(ratio=0.99)
        viewport_box = viewport.bounding_box()
        selection_box = page.locator(".selected.stroke").bounding_box()
        assert selection_box["width"] > 100
        actual_center_x = selection_box["x"] + selection_box["width"] / 2
        expected_center_x = viewport_box["x"] + viewport_box["width"] / 2
        assert actual_center_x == pytest.approx(expected_center_x, abs=3)


def test_viewer_selection_is_visible_on_white_background(open_page, report_url):
    page = open_page(report_url)
    page.locator("#object-table tbody tr").first.click()

    is_dark = capture_screenshot(page.locator("#viewport")).max(axis=2) < 20
    assert is_dark.sum() > 200


def test_report_restores_current_image_after_back_navigation(open_page, report_url):
    page = open_page(report_url)
    page.select_option("#image-select", index=1)
    expected_source = page.get_attribute("#viewport img", "src")

    page.click("#overlay-link")
    page.wait_for_url("**/overlays/b.png.jpg")
    page.go_back()

    expect(page.locator("#image-select")).to_have_value("b.png (120)")
    assert page.get_attribute("#viewport img", "src") == expected_source


def test_object_table_sorts_paginates_and_filters(open_page, report_url):
    page = open_page(report_url)
    sort_objects_by(page, "Length (mm)")
    sort_objects_by(page, "Length (mm)")  # the second click reverses the order
    assert read_object_column(page, "Length (mm)")[:2] == ["37.50", "35.00"]

    page.click("#next-page")
    expect(page.locator("#page-status")).to_have_text("101 to 122 of 122")

    page.get_by_label("Filter by kind").select_option(label="Broken")
    assert read_object_column(page, "Length (mm)") == ["3.25"] * 12

    page.get_by_label("Filter by kind").select_option(index=0)
    page.get_by_label("From", exact=True).press_sequentially("30")
    expect(page.locator("#page-status")).to_have_text("1 to 2 of 2")

    page.get_by_label("Filter by text").press_sequentially("onerror")
    assert read_object_column(page, "Class") == [MARKUP_CLASS_NAME]


def test_object_table_header_stays_visible_when_scrolled(open_page, report_url):
    page = open_page(report_url)
    container = page.locator("#object-table-container")
    container.hover()
    page.mouse.wheel(600, 600)

    expect(page.locator("#object-table tbody tr").first).not_to_be_in_viewport()
    assert container.evaluate("container => container.scrollLeft") > 100
    header_box = page.locator("#object-table th").first.bounding_box()
    container_box = container.bounding_box()
    assert header_box["x"] == pytest.approx(container_box["x"], abs=1)
    assert header_box["y"] == pytest.approx(container_box["y"], abs=1)


def test_report_keyboard_shortcuts_navigate_images_objects_and_rows(open_page, report_url):
    page = open_page(report_url)
    for key in ("]", "n", "n", "n", "p"):
        page.keyboard.press(key)
    expect(page.locator("#details-title")).to_have_text("Object 2")
    expect(page.locator("#legend")).to_contain_text("broken (12)")

    page.keyboard.press("1")
    expect(page.locator("#zoom-level")).to_have_text("100%")

    page.locator("#object-table th button").last.focus()
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#details-title")).to_have_text("Object 4")


def test_gallery_shows_crops_of_broken_grains(open_page, report_url):
    page = open_page(report_url)
    thumbnails = page.locator(".gallery", has_text="Broken").locator(".thumbnail-grid button")
    expect(thumbnails).to_have_text(["3.25 mm"] * 12)
    expect(page.locator("[aria-busy]")).to_have_count(0)

    crop = capture_screenshot(thumbnails.first.locator("canvas"))
    center = len(crop) // 2
    assert crop[center, center].min() > 150  # the grain
    assert crop[6, 6].max() < 50  # the background

    thumbnails.first.click()
    expect(page.locator("#details div", has_text="Broken")).to_contain_text("yes")


@pytest.mark.parametrize(
    ("media", "width", "expected_text_color"),
    [
        pytest.param("print", A4_CONTENT_WIDTH_PX, "rgb(32, 37, 31)", id="print"),
        pytest.param("screen", PHONE_WIDTH_PX, "rgb(230, 233, 227)", id="phone"),
    ],
)
def test_report_shows_result_and_all_issues_in_narrow_layouts(open_page, report_url, media, width, expected_text_color):
    page = open_page(report_url, viewport={"width": width, "height": 700}, color_scheme="dark")
    page.emulate_media(media=media)

    assert page.evaluate("document.documentElement.scrollWidth") <= width
    result_box = page.get_by_role("cell", name="fail", exact=True).bounding_box()
    assert result_box["x"] + result_box["width"] < width
    assert page.locator("#issues li:visible", has_text="not an image").count() == CORRUPT_IMAGE_COUNT
    assert page.locator("#verdict").evaluate("heading => getComputedStyle(heading).color") == expected_text_color
    if media == "print":
        for container in page.locator(".scroll-container:visible, #issues ul").all():
            assert not overflows_horizontally(container)
            assert not overflows_vertically(container)


def test_viewer_loads_original_of_downscaled_image_or_shows_notice(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(lot_page, "MAX_TOTAL_PREVIEW_BYTES", 5000)
    save_test_images(tmp_path / "in")
    measure(tmp_path / "in", tmp_path / "out")

    page = open_page((tmp_path / "out/report.html").as_uri())
    expect(page.locator("#viewport img")).to_have_js_property("naturalWidth", 300)

    shutil.rmtree(tmp_path / "in")
    page.keyboard.press("]")
    expect(page.locator("#resolution-notice")).to_contain_text("Reduced to")


def test_report_lists_regions_as_samples_and_shows_tray_map(open_page, tmp_path):
    plants = [SyntheticObject("plant", x, 30, 30, 20) for x in (30, 70, 150)]
    save_scene(tmp_path / "in/a.png", *draw_scene(plants, 120, 200))
    regions = "{left: {box: [0, 0, 100, 120]}, right: {box: [100, 0, 200, 120]}}"
    job_path = tmp_path / "job.yaml"
    job_path.write_text(f"job: seedling\ntray: {{rows: 2, columns: 2}}\nregions: {regions}")
    measure(tmp_path / "in", tmp_path / "out", str(job_path))

    page = open_page((tmp_path / "out/report.html").as_uri())
    expect(page.locator("#sample-table tbody td:nth-child(3)")).to_have_text(["2", "1"])
    expect(page.locator("#tray-map td")).to_contain_text(["plant", "plant", "empty", "empty"])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("length_mm_mean", "Mean length (mm)"),
        ("area_mm2", "Area (mm²)"),
        ("lab_l_mean", "Mean L*"),
        ("thousand_weight_g", "Thousand weight (g)"),
        ("cut_by_edge", "Cut by edge"),
        ("as my_class_mm", "As my_class_mm"),
    ],
)
def test_format_heading_converts_column_name_to_display_text(column, expected):
    assert format_heading(column) == expected


def test_format_table_uses_same_decimal_count_within_column():
    table = format_table([{"width_mm": 9.5, "objects": 3, "percent": 5.0}, {"width_mm": 12.126, "objects": 10}])

    actual = [[cell["text"] for cell in row] for row in table["rows"]]
    assert actual == [["9.50", "3", "5.0"], ["12.13", "10", ""]]
