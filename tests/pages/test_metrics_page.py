"""The page that `write_metrics_page` writes, in a browser."""

from dataclasses import replace

import numpy as np
import pytest

from d2agri.data.records import LabeledImage
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.evaluation.metrics import compute_metrics
from d2agri.io.images import write_image
from d2agri.reporting.metrics_page import write_metrics_page
from d2agri.structures import Detections

IMAGE_HEIGHT = 120
IMAGE_WIDTH = 360
SCORE_THRESHOLD = 0.5
PHONE_VIEWPORT = {"width": 360, "height": 700}
NUT_COUNT = 4
CLASS_NAMES = ["nut"] * NUT_COUNT + ["<b>shell"] * 3
OBJECTS = [SyntheticObject(name, 30 + 50 * index, 40, 36, 24) for index, name in enumerate(CLASS_NAMES)]


def make_predictions_with_errors(labels):
    """Miss the first nut, add a false positive, and classify the three shells as nuts."""
    all_as_nuts = replace(labels[1:], classes=np.ones(6, int))
    _, false_positive = draw_scene([SyntheticObject("nut", 100, 95, 30, 20)], IMAGE_HEIGHT, IMAGE_WIDTH)
    # These have the correct class and a score below the threshold, which COCO's recall still counts.
    low_score_shells = replace(labels[NUT_COUNT:], scores=np.full(3, 0.1))
    return Detections.concatenate([all_as_nuts, false_positive.with_classes(labels.class_names), low_score_shells])


def write_test_page(directory, with_errors):
    """Write the page for an image of all OBJECTS and one with only the nuts labeled, and return its URL."""
    samples = []
    predictions_by_image = {}
    for index, label_count in enumerate([len(OBJECTS), NUT_COUNT]):
        image, labels = draw_scene(OBJECTS, IMAGE_HEIGHT, IMAGE_WIDTH, seed=index)
        labels = labels[:label_count]
        image_path = directory / f"{index}.png"
        write_image(image_path, image)
        samples.append(LabeledImage(image_path.name, image_path, labels, labels[:0]))
        if with_errors and index == 0:
            predictions_by_image[image.tobytes()] = make_predictions_with_errors(labels)
        else:
            predictions_by_image[image.tobytes()] = labels

    def predict_objects(image):
        predictions = predictions_by_image[image.tobytes()]
        return predictions[predictions.scores > SCORE_THRESHOLD]

    metrics = compute_metrics(samples, list(predictions_by_image.values()), SCORE_THRESHOLD, masks=True)
    page_path = directory / "report.html"
    write_metrics_page(page_path, metrics, samples, predict_objects)
    return page_path.as_uri()


def read_table(page, title):
    """Return a dict from the first cell of each row to the row's other cells."""
    table = {}
    for row in page.get_by_role("region", name=title).locator("tbody tr").all():
        key, *values = row.locator("td").all_text_contents()
        table[key] = values
    return table


def test_write_metrics_page_reports_same_errors_in_text_tables_and_figure(open_page, tmp_path):
    page = open_page(write_test_page(tmp_path, with_errors=True))

    expected_heading = "Not yet good for counting; it often confuses the classes (judged on only 11 objects)"
    assert page.inner_text("h1") == expected_heading
    findings = page.inner_text("#findings")
    assert "Of 11 labelled objects, it gets 7 right, gets the class of 3 wrong and misses 1." in findings
    assert "It takes “<b>shell” for “nut” in 3 of 3 cases." in findings
    assert "never gets “<b>shell” right" in findings
    first_recommendation = page.locator("#recommendations li").first.inner_text()
    assert first_recommendation.startswith("Label more of “<b>shell” and “nut”")

    assert read_table(page, "At scores from 0.5") == {
        "all": ["11", "7", "3", "1", "1", "63.6", "63.6"],
        "<b>shell": ["3", "0", "3", "0", "0", "", "0.0"],
        "nut": ["8", "7", "0", "1", "1", "63.6", "87.5"],
    }
    assert read_table(page, "Confusion") == {
        "<b>shell": ["0", "3", "0"],
        "nut": ["0", "7", "1"],
        "(nothing)": ["0", "1", "0"],
    }
    assert page.get_by_role("columnheader", name="recall").count() == 1

    assert page.locator("figcaption").all_inner_texts() == ["0.png: 1 missed, 3 wrong class, 1 false"]
    image_box = page.locator(".error-figure image").bounding_box()
    missed_box = page.locator(".detection-error.missed").bounding_box()
    actual_relative_x = (missed_box["x"] + missed_box["width"] / 2 - image_box["x"]) / image_box["width"]
    assert actual_relative_x == pytest.approx(OBJECTS[0].x / IMAGE_WIDTH, abs=0.005)

    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_write_metrics_page_has_no_error_figures_for_perfect_predictions(open_page, tmp_path):
    page = open_page(write_test_page(tmp_path, with_errors=False))

    assert page.inner_text("h1") == "Good for counting; it tells the classes apart (judged on only 11 objects)"
    assert page.locator("figure").count() == 0
