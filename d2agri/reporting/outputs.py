"""Writes the tables, summary, workbook and page of an aggregated lot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.data.formats.coco import build_coco_dataset, to_coco_image
from d2agri.data.formats.polygons import mask_to_polygons
from d2agri.data.rle import decode_rle
from d2agri.io.images import ImageSource
from d2agri.pipeline.lot_result import LotResult
from d2agri.reporting.lot_page import write_report
from d2agri.reporting.report_data import ImagePreview, ReportData
from d2agri.reporting.summary import build_sample_row, build_summary
from d2agri.reporting.tables import collect_columns, to_csv
from d2agri.reporting.workbook import write_workbook
from d2agri.results import ImageResult
from d2agri.results.image_result import Rendering
from d2agri.structures.polygons import box_to_ellipse
from d2agri.utils.filesystem import to_absolute_path, to_json
from d2agri.utils.output_protection import OutputDirectory

OUTPUT_FILENAMES = (
    "objects.csv",
    "photos.csv",
    "samples.csv",
    "results.xlsx",
    "predictions.json",
    "summary.json",
    "report.html",
)


def _get_source_path(image: ImageResult) -> Path | None:
    return None if image.source_file is None else Path(image.source_file.path)


def _get_annotation_polygons(annotation: Mapping[str, Any]) -> list[np.ndarray]:
    """Return the (K, 2) contour of each component or, for a box, its inscribed ellipse."""
    segmentation = annotation.get("outline", annotation["segmentation"])
    if isinstance(segmentation, dict):
        return mask_to_polygons(decode_rle(segmentation))[0]
    if segmentation:
        return [np.reshape(polygon, (-1, 2)) for polygon in segmentation]
    x, y, width, height = annotation["bbox"]
    return [box_to_ellipse((x, y, x + width, y + height))]


def _build_preview(image: ImageResult, rendering: Rendering, source: ImageSource | None) -> ImagePreview:
    if image.encoded_detections is None:
        return ImagePreview(None, rendering.overlay_path, {}, dict(rendering.preview))
    annotations = image.encoded_detections.annotations
    polygons = {
        instance.number: _get_annotation_polygons(annotations[instance.detection_index])
        for instance in image.instances
        if instance.number is not None and instance.detection_index is not None
    }
    return ImagePreview(source or _get_source_path(image), rendering.overlay_path, polygons, dict(rendering.preview))


def _build_predictions(lot: LotResult, output_directory: Path) -> dict[str, Any]:
    """Return the detections in the still images as a COCO dataset."""
    coco_images: list[dict[str, Any]] = []
    annotations = []
    for image in lot.images:
        if image.encoded_detections is None:
            continue
        image_id = len(coco_images) + 1
        source_path = _get_source_path(image)
        coco_images.append(
            to_coco_image(image.name, image_id, image.height, image.width, source_path, output_directory)
        )
        annotations += [{**annotation, "image_id": image_id} for annotation in image.encoded_detections.annotations]
    return build_coco_dataset(coco_images, annotations, lot.setup.class_names, scored=True)


def write_outputs(directory: OutputDirectory, lot: LotResult, sources: Mapping[str, ImageSource]) -> dict[str, Any]:
    """Write all outputs except the overlays. summary.json is written last.

    Args:
        directory: the locked output directory.
        lot: the aggregated results.
        sources: the inputs by name, for those that the journal has no file for.

    Returns:
        The content of summary.json.
    """
    summary = build_summary(lot, to_absolute_path(directory.path).name, directory.notes)
    object_rows = [row for image in lot.images for row in image.rows]
    image_rows = [image.row for image in lot.images]
    sample_rows = [build_sample_row(sample) for sample in lot.samples]
    object_columns = collect_columns(object_rows, lot.job.get_object_columns(bool(lot.setup.video_names)))

    directory.write("objects.csv", to_csv(object_rows, object_columns))
    directory.write("photos.csv", to_csv(image_rows, ["photo"]))
    directory.write("samples.csv", to_csv(sample_rows, ["sample"]))
    for name, rows in lot.verdict.files.items():
        if name.endswith(".csv"):
            directory.write(name, to_csv(rows))
        else:
            directory.write(name, "".join(to_json(row) + "\n" for row in rows))
    directory.write("predictions.json", to_json(_build_predictions(lot, directory.path)))

    previews = {
        image.name: _build_preview(image, image.rendering, sources.get(image.name))
        for image in lot.images
        if image.rendering is not None
    }
    report = ReportData(
        output_directory=directory.path,
        job=lot.job,
        verdict=lot.verdict,
        summary=summary,
        object_columns=object_columns,
        object_rows=object_rows,
        image_rows=image_rows,
        sample_rows=sample_rows,
        previews=previews,
        distributions=lot.distributions,
    )
    with directory.atomic_write("results.xlsx") as temporary_path:
        write_workbook(temporary_path, report)
    with directory.atomic_write("report.html") as temporary_path:
        write_report(temporary_path, report)
    directory.write("summary.json", to_json(summary, indent=1))
    return summary
