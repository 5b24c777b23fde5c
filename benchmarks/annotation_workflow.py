"""From unlabeled images to a trained model and a workbook, using only the review page.

    python benchmarks/annotation_workflow.py LEAVES OUT

LEAVES has the splits `train` and `val`. The images of `train` are copied to OUT without their labels. In five evenly
spaced images, the shipped model's detections are removed, and each ground-truth box is dragged as a prompt.
"""

import shutil
import time
from pathlib import Path
from typing import Annotated

import typer
from playwright.sync_api import Page, expect
from review_driver import activate_prompt_tool, drag_mouse, image_to_window, open_review_page

from d2agri.data.dataset import read_dataset
from d2agri.data.records import LabeledImage
from d2agri.workflows.evaluation import evaluate


def annotate_image(page: Page, sample: LabeledImage) -> None:
    """Replace the image's detections with one box prompt per label, and mark the image as checked."""
    page.locator("#image-list button", has_text=sample.name).click()
    expect(page.locator("#details")).to_contain_text(sample.name)
    expect(page.locator("#viewport img")).to_be_visible()
    page.keyboard.press("Control+a")
    page.keyboard.press("Delete")

    activate_prompt_tool(page)
    for class_name, (x1, y1, x2, y2) in zip(sample.labels.names, sample.labels.boxes, strict=True):
        page.fill("#class-name", class_name)
        with page.expect_response("**/edits"):
            drag_mouse(page, image_to_window(page, x1, y1), image_to_window(page, x2, y2))

    with page.expect_response("**/edits"):
        page.keyboard.press("c")
    page.keyboard.press("v")


def run_training(page: Page, minutes: float | None) -> None:
    """Train from the dialog, wait until training has finished, and print its log."""
    page.click("#open-training-dialog")
    if minutes:
        page.fill("#training-minutes", str(minutes))
    page.click("#start-training")
    expect(page.locator("#stop-training")).to_be_visible()
    expect(page.locator("#stop-training")).to_be_hidden()
    print(page.inner_text("#training-log"))
    print(page.inner_text("#training-status"))
    page.keyboard.press("Escape")


def download_workbook(page: Page) -> None:
    with page.expect_download() as download:
        page.get_by_role("link", name="Workbook").click()
    print(f"{download.value.suggested_filename}: {page.inner_text('#verdict')}")


def main(
    dataset_directory: Path,
    output_directory: Path,
    image_count: Annotated[int, typer.Option("--photos", help="Number of images to annotate.")] = 5,
    minutes: Annotated[float | None, typer.Option(help="Training time. Defaults to the dialog's value.")] = None,
    refine_masks: Annotated[bool, typer.Option("--snap/--no-snap", help="Refine the contours of new masks.")] = True,
) -> None:
    samples = read_dataset(dataset_directory / "train").samples
    output_directory.mkdir(parents=True)
    for sample in samples:
        shutil.copy(str(sample.image_source), output_directory / sample.name)
    # The middle sample of each of `image_count` equal intervals.
    annotated_samples = [samples[(2 * index + 1) * len(samples) // (2 * image_count)] for index in range(image_count)]

    with open_review_page(output_directory) as page:
        start_time = time.monotonic()
        page.set_checked("#refine-new-masks", refine_masks)
        for sample in annotated_samples:
            annotate_image(page, sample)
        prompt_count = sum(len(sample.labels) for sample in annotated_samples)
        print(f"{prompt_count} prompts in {time.monotonic() - start_time:.0f} s")
        run_training(page, minutes)
        download_workbook(page)

    metrics = evaluate(output_directory / "results/trained_models/1", dataset_directory / "val")
    print(f"Mask AP {metrics['mask']['ap']:.1f} and AP50 {metrics['mask']['ap50']:.1f} on val")


if __name__ == "__main__":
    typer.run(main)
