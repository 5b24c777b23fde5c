"""A model's metrics as tables for the terminal, and as the HTML page of `d2agri eval` and `d2agri train`."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.data.records import LabeledImage
from d2agri.evaluation.error_analysis import ConfusionMatrix, DetectionError, ErrorCounts, find_detection_errors
from d2agri.evaluation.metrics import compute_percentage, get_primary_metric
from d2agri.io.images import read_image
from d2agri.reporting.advice import generate_findings, generate_recommendations, summarize_metrics
from d2agri.reporting.columns import format_heading
from d2agri.reporting.overlays import build_detection_shapes
from d2agri.reporting.pages import build_line_chart, embed_image, write_page
from d2agri.reporting.polygon_encoding import encode_svg_path
from d2agri.structures import Detections

MAX_WORST_IMAGES = 4
MAX_IMAGE_BYTES = 500_000
MAX_CROPS_PER_IMAGE = 12
# The size of the crop around an error, relative to the longer side of its box, which counts as at least this long.
CROP_SIZE_FACTOR = 1.5
MIN_CROPPED_BOX_SIZE = 4

# COCO's recall is omitted. It counts detections of any score, and would be confused with the recall at the threshold.
AP_COLUMN_TITLES = {"ap": "AP", "ap50": "AP50", "ap75": "AP75"}
CURVE_TITLES = {"ap": "AP", "ap50": "AP50", "f1": "F1"}

type TableRows = list[dict[str, Any]]


def format_metrics(metrics: dict[str, Any]) -> str:
    """Format the primary AP in the result of `compute_metrics` as one line, without a final period."""
    task, ap = get_primary_metric(metrics)
    ap50 = metrics[task]["ap50"] or 0
    text = f"{task.title()} AP {ap:.1f} and AP50 {ap50:.1f} on {metrics['photos']} photos"
    if metrics.get("chose_the_model"):
        return f"{text}. These chose the weights and the score threshold, so expect larger errors on new photos"
    return text


def build_metric_tables(metrics: dict[str, Any]) -> dict[str, TableRows]:
    """Arrange the result of `compute_metrics` as tables.

    Returns:
        The rows of each table by its title, in display order. A row maps column titles to values.
    """
    confusion_matrix = ConfusionMatrix(metrics)
    tables = {
        f"At scores from {metrics['min_score']:g}": _build_count_table(confusion_matrix),
        "Confusion": _build_confusion_table(confusion_matrix),
        "Totals": [{"count error %": metrics["count_error"], "F1 %": metrics["f1"]}],
        "Errors of the objects found": _build_measurement_error_table(metrics),
    }
    if "by_grade" in metrics:
        tables["Grades"] = [{"grade": grade, **values} for grade, values in metrics["by_grade"].items()]
    for task in ("mask", "box"):
        if metrics[task]:
            tables[f"{task.title()} AP, over all scores"] = _build_ap_table(metrics[task])
    return tables


def write_metrics_page(
    path: Path,
    metrics: dict[str, Any],
    samples: Sequence[LabeledImage],
    predict: Callable[[np.ndarray], Detections],
    history: dict[str, Any] | None = None,
) -> None:
    """Write a self-contained HTML page with the metrics, advice, and the images with the most errors.

    Args:
        path: the file to write.
        metrics: the result of `compute_metrics`.
        samples: the images that `metrics` was computed on, in the same order.
        predict: returns the final detections of a BGR image.
        history: the history of a training run, which adds its loss and validation curves.
    """
    losses = history["losses"] if history else []
    validations = history["validations"] if history else []
    charts = []
    if losses:
        charts.append(_build_history_chart("Losses", losses))
    if validations:
        charts.append(_build_history_chart("Validation", validations))
    for task in ("mask", "box"):
        if metrics[task] and metrics[task]["precision_by_recall"]:
            charts.append(_build_precision_recall_chart(task, metrics[task]["precision_by_recall"]))
    write_page(
        path,
        "metrics.html",
        title="Training" if history else "Evaluation",
        conclusion=summarize_metrics(metrics),
        headline=format_metrics(metrics),
        findings=list(generate_findings(metrics)),
        next_steps=list(generate_recommendations(metrics, validations)),
        charts=charts,
        tables=build_metric_tables(metrics),
        worst=_build_worst_image_figures(metrics, samples, predict),
        cut_outs=MAX_CROPS_PER_IMAGE,
    )


def _build_count_table(confusion_matrix: ConfusionMatrix) -> TableRows:
    rows = [_build_count_row("all", confusion_matrix.total)]
    if len(confusion_matrix.class_names) > 1:
        rows += [_build_count_row(name, counts) for name, counts in confusion_matrix.by_class.items()]
    return rows


def _build_count_row(class_name: str, counts: ErrorCounts) -> dict[str, Any]:
    precision = compute_percentage(counts.true_positives, counts.prediction_count)
    recall = compute_percentage(counts.true_positives, counts.gt_count)
    return {
        "class": class_name,
        "labelled": counts.gt_count,
        "right": counts.true_positives,
        "wrong class": counts.wrong_class,
        "missed": counts.false_negatives,
        "false": counts.false_positives,
        "precision %": precision if counts.prediction_count else None,
        "recall %": recall if counts.gt_count else None,
    }


def _build_confusion_table(confusion_matrix: ConfusionMatrix) -> TableRows:
    row_titles = [*confusion_matrix.class_names, "(nothing)"]
    column_titles = [f"as {name}" for name in confusion_matrix.class_names] + ["missed"]
    return [
        {"labelled": row_title, **dict(zip(column_titles, counts, strict=True))}
        for row_title, counts in zip(row_titles, confusion_matrix.counts.tolist(), strict=True)
    ]


def _build_measurement_error_table(metrics: dict[str, Any]) -> TableRows:
    rows = []
    for key, statistics in metrics.items():
        is_measurement_error = "_error_" in key or "_offset_" in key
        if is_measurement_error and statistics["median"] is not None:
            rows.append({"error": format_heading(key), **statistics})
    return rows


def _build_ap_table(ap_metrics: dict[str, Any]) -> TableRows:
    subsets = [("all", ap_metrics), *ap_metrics["by_class"].items()]
    subsets += [(f"({size})", values) for size, values in ap_metrics["by_size"].items() if values["ap"] is not None]
    return [
        {"objects": subset_name, **{title: values[key] for key, title in AP_COLUMN_TITLES.items()}}
        for subset_name, values in subsets
    ]


def _build_history_chart(title: str, records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Plot each key of `records` against "step"."""
    steps = [record["step"] for record in records]
    series = {}
    for key in records[0]:
        if key != "step":
            curve_title = CURVE_TITLES.get(key) or format_heading(key)
            series[curve_title] = (steps, [record[key] for record in records])
    return build_line_chart(title, "step", series)


def _build_precision_recall_chart(task: str, precisions_by_class: dict[str, list[float]]) -> dict[str, Any]:
    recalls = np.linspace(0, 1, 101).tolist()
    series = {class_name: (recalls, precisions) for class_name, precisions in precisions_by_class.items()}
    return build_line_chart(f"{task.title()} precision at IoU 0.5, over all scores", "recall", series)


def _build_worst_image_figures(
    metrics: dict[str, Any], samples: Sequence[LabeledImage], predict: Callable[[np.ndarray], Detections]
) -> list[dict[str, Any]]:
    """Return the template variables of the images with the most unmatched objects. Correct images are omitted."""
    unmatched_counts = [counts["labelled"] + counts["found"] - 2 * counts["correct"] for counts in metrics["by_photo"]]
    ranked_indices = sorted(np.flatnonzero(unmatched_counts), key=lambda index: -unmatched_counts[index])
    figures = []
    for index in ranked_indices[:MAX_WORST_IMAGES]:
        sample = samples[index]
        image = read_image(sample.image_source)
        errors = find_detection_errors(sample, predict(image))
        if not errors:
            continue
        counts_by_kind = Counter(error.kind for error in errors)
        summary = ", ".join(f"{count} {kind}" for kind, count in counts_by_kind.items())
        annotations = {
            "caption": f"{sample.name}: {summary}",
            "labels": _to_svg_path(sample.labels),
            "mistakes": [_build_error_annotation(error) for error in errors],
        }
        figures.append(embed_image(image, MAX_IMAGE_BYTES) | annotations)
    return figures


def _build_error_annotation(error: DetectionError) -> dict[str, Any]:
    """Return the template variables of one error. Its crop is centered on the label, and it outlines the prediction."""
    instances = [instance for instance in (error.label, error.prediction) if instance is not None]
    if len(instances) == 2:
        caption = f"{instances[0].names[0]} taken for {instances[1].names[0]}"
    else:
        caption = f"{error.kind} {instances[0].names[0]}"
    x1, y1, x2, y2 = instances[0].boxes[0].round(1).tolist()
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    crop_size = CROP_SIZE_FACTOR * max(x2 - x1, y2 - y1, MIN_CROPPED_BOX_SIZE)
    view_box = (center_x - crop_size / 2, center_y - crop_size / 2, crop_size, crop_size)
    return {
        "kind": error.kind,
        "caption": caption,
        "path": _to_svg_path(instances[-1]),
        "top": (center_x, y1),
        "window": " ".join(f"{value:.1f}" for value in view_box),
    }


def _to_svg_path(detections: Detections) -> str:
    return encode_svg_path(shape.polygon for shape in build_detection_shapes(detections))
