"""`d2agri eval`: scores a model, with its post-processing, against labeled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from d2agri.calibration.scale import PIXEL_SCALE, Scale, validate_reference
from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.records import Dataset
from d2agri.data.splits import select_evaluation_split
from d2agri.evaluation.grade_agreement import GradedDetections, compute_grade_agreement
from d2agri.evaluation.metrics import compute_metrics
from d2agri.inference.predictor import Predictor, load
from d2agri.io.images import read_image_with_metadata
from d2agri.io.prefetch import prefetch_map
from d2agri.jobs.base import Job
from d2agri.pipeline.inspector import Inspector
from d2agri.reporting.metrics_page import write_metrics_page
from d2agri.results import ImageResult
from d2agri.structures import Detections
from d2agri.utils.filesystem import to_json, write_text
from d2agri.utils.output_protection import stage_output_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress


def evaluate(
    model: Path,
    data: Path,
    scale: Scale = PIXEL_SCALE,
    job: str | None = None,
    split: str | None = None,
    min_score: float | None = None,
    out: Path | None = None,
    device: str | None = None,
    labels: LabelOptions = DEFAULT_LABEL_OPTIONS,
    progress: Progress = NULL_PROGRESS,
    exact: bool = False,
    refine: bool = True,
) -> dict[str, Any]:
    """Score a model against labeled images.

    Args:
        model: as for `d2agri.load`.
        data: a directory of labeled images, or a label file.
        scale: determines the unit of the size errors.
        job: a job's name or settings file, whose grades are scored too.
        split: "train", "val", "test" or "all". By default "val", else "test", else "all".
        min_score: the score threshold. By default, the model's.
        out: a directory that receives metrics.json and report.html.
        device: by default, a GPU if there is one.
        labels: options for reading the labels.
        progress: receives the progress and warnings.
        exact: compute in fp32, as for `d2agri.load`.
        refine: if False, contour refinement is off, and the network's masks are scored.

    Returns:
        The result of `compute_metrics`, with "split" and, if `job` is given, "by_grade".
    """
    dataset, split = select_evaluation_split(read_dataset(data, labels), split)
    predictor = load(model, device, min_score, exact, refine)
    validate_reference(scale, predictor.class_names)
    samples = map_to_model_classes(predictor, dataset, progress).samples
    inspector = Inspector(predictor, job or "count", scale=scale)
    for line in dataset.warnings.format_lines():
        progress.log_message(line)

    predictions = []
    graded_predictions = []
    graded_labels = []
    images = prefetch_map(read_image_with_metadata, [sample.image_source for sample in samples])
    for sample, image in zip(samples, images, strict=True):
        candidates = predictor.detect_candidates(image.pixels, 0, retry_score_threshold=predictor.min_score)
        predictions.append(inspector.rescore_detections(candidates))
        if job:
            predicted_result = inspector.inspect_candidates(sample.name, sample.image_source, image, candidates)
            gt_result = inspector.inspect(sample.name, sample.image_source, image, sample.labels)
            graded_predictions.append(_to_graded_detections(predicted_result, inspector.job, inspector.class_names))
            graded_labels.append(_to_graded_detections(gt_result, inspector.job, inspector.class_names))
        progress.update("Photos", len(predictions) / len(samples), sample.name)

    metrics = {"split": split, **compute_metrics(samples, predictions, predictor.min_score, predictor.has_masks, scale)}
    if job:
        metrics["by_grade"] = compute_grade_agreement(graded_predictions, graded_labels)
    if out:
        with stage_output_directory(out, "eval") as staging_directory:
            write_text(staging_directory / "metrics.json", to_json(metrics, indent=1))
            write_metrics_page(staging_directory / "report.html", metrics, samples, predictor)
    return metrics


def map_to_model_classes(predictor: Predictor, dataset: Dataset, progress: Progress) -> Dataset:
    """Return `dataset` with the classes of `predictor`.

    If the model has one class and the labels lack its name, as with `grains`, all objects are assigned to that class.
    """
    class_names = predictor.class_names
    if len(class_names) == 1 and class_names[0] not in dataset.class_names:
        progress.log_message(f"The model has one class, so {', '.join(dataset.class_names)} count as {class_names[0]}.")
        return dataset.merge_classes(class_names[0])
    return dataset.with_classes(class_names)


def _to_graded_detections(result: ImageResult, job: Job, class_names: Sequence[str]) -> GradedDetections:
    """Return the counted objects of `result`, and the grade that `job` gave each."""
    boxes = [instance.box for instance in result.instances]
    classes = [class_names.index(instance.class_name) for instance in result.instances]
    scores = [instance.score for instance in result.instances]
    detections = Detections.from_arrays(boxes, classes, class_names, result.height, result.width, scores)
    return GradedDetections(detections, [job.get_category(instance) for instance in result.instances])
