"""Training on the checked images of a review, followed by prediction with the new model."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from d2agri.data.formats.coco import to_coco
from d2agri.data.records import LabeledImage
from d2agri.errors import InputError
from d2agri.inference.predictor import resolve_model_path
from d2agri.io.sources import list_inputs
from d2agri.pipeline.corrections import CorrectionStore, ImageCorrections, to_detections
from d2agri.reporting.advice import summarize_metrics
from d2agri.review.source_verifier import describe_unavailable_file
from d2agri.review.stored_run import DEFAULT_MODEL, StoredRun
from d2agri.review.worker_process import WorkerProcess
from d2agri.structures import Detections, Mask
from d2agri.utils.filesystem import to_json, write_text
from d2agri.utils.progress import Progress

# In the output directory. It has one subdirectory for each training run, numbered from 1.
MODELS_DIRECTORY = "trained_models"


def _create_labeled_image(
    name: str, image_path: Path, corrections: ImageCorrections, class_names: list[str]
) -> LabeledImage:
    """Excluded regions become crowd regions, which training treats as neither foreground nor background."""
    height, width = corrections.size
    objects = corrections.objects or []
    boxes = np.reshape([stored.box for stored in objects], (-1, 4))
    included_objects = list(itertools.compress(objects, corrections.is_included(boxes)))
    labels = to_detections(included_objects, class_names, height, width)

    crowd_masks = [Mask.from_polygons([polygon], height, width) for polygon in corrections.get_excluded_polygons()]
    crowd_boxes = [mask.box for mask in crowd_masks]
    crowd_classes = [0] * len(crowd_masks)
    crowds = Detections.from_arrays(crowd_boxes, crowd_classes, class_names, height, width, masks=crowd_masks)
    return LabeledImage(name, image_path, labels, crowds)


def _find_unused_model_directory(output_directory: Path) -> Path:
    candidates = (output_directory / MODELS_DIRECTORY / str(number) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def write_training_labels(run: StoredRun, correction_store: CorrectionStore) -> tuple[Path, list[str]]:
    """Write the objects of the checked images as COCO labels, in the directory of a new training run.

    Returns:
        The path of the label file, and a message for each checked image that is omitted because it is unavailable.

    Raises:
        InputError: if no checked image is available and has an object.
    """
    checked_images = []
    messages = []
    for name, stored_name in correction_store.match_images(run.results).items():
        corrections = correction_store.by_name[stored_name]
        if not corrections.checked:
            continue
        source_file = run.source_files[name]
        image_path = source_file.find_path()
        if image_path is None:
            messages.append(f"{name} is not used for training: {describe_unavailable_file(source_file)}.")
        else:
            checked_images.append((name, image_path, corrections))

    class_names = sorted({stored.name for _, _, corrections in checked_images for stored in corrections.objects or ()})
    if not class_names:
        hint = "Mark at least one photo with objects as checked. Training learns from those only."
        raise InputError(" ".join([*messages, hint]))

    samples = [_create_labeled_image(*checked_image, class_names) for checked_image in checked_images]
    model_directory = _find_unused_model_directory(run.directory)
    labels_path = model_directory / "labels.json"
    write_text(labels_path, to_json(to_coco(samples, class_names, model_directory)))
    return labels_path, messages


def _get_initial_model(run: StoredRun) -> str | None:
    """Return the run's model if it is the user's and can be fine-tuned. None lets `train` select one."""
    model = run.setup.arguments.get("model", DEFAULT_MODEL)
    if model == DEFAULT_MODEL:
        return None
    model_path = resolve_model_path(model)
    return model if model_path.suffix == ".safetensors" and model_path.exists() else None


def _validate_inputs_are_available(run: StoredRun) -> None:
    """Raise `InputError` if predicting again would lose a result whose file is not among the inputs."""
    inputs = list_inputs(run.input_paths)
    listed_paths = {*inputs.images.values(), *inputs.videos.values()}
    for name, result in run.results.items():
        if result.failed or result.is_duplicate:
            continue
        if result.source_file is None or result.source_file.find_path() not in listed_paths:
            raise InputError(f"{name} cannot be read again.")


class _PipeProgress(Progress):
    """Sends progress reports to the parent process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def log_message(self, text: str) -> None:
        self._connection.send(text)

    def update(self, task: str, fraction: float | None, status: str = "") -> None:
        self._connection.send({"task": task, "fraction": fraction, "status": status})


def _train_and_predict(connection: Connection, output_directory: Path, labels_path: Path, minutes: float) -> None:
    """Entry point of the worker process.

    Each message that it sends is a log line, or a dict of new values for fields of `TrainingState`. The last one
    sets `outcome`.
    """
    progress = _PipeProgress(connection)
    run = StoredRun.read(output_directory)
    model_directory = labels_path.parent
    try:
        from d2agri.workflows.training import train

        initial_model = _get_initial_model(run)
        metrics = train(labels_path, model_directory, model=initial_model, minutes=minutes, progress=progress)
        report_path = (model_directory / "report.html").relative_to(output_directory)
        connection.send({"report_path": report_path.as_posix()})

        try:
            _validate_inputs_are_available(run)
            run.rerun_prediction(progress, model_directory)
        except InputError as error:
            raise InputError(
                f"The model is in {model_directory}. The photos were not predicted again: {error}"
            ) from error
        connection.send({"outcome": f"{summarize_metrics(metrics)}. The model is in {model_directory}."})
    except (InputError, OSError) as error:
        connection.send({"outcome": str(error), "has_failed": True})


@dataclass
class TrainingState:
    """The state of a training job. The field names are the keys of `training` in /api/status.

    Attributes:
        task, fraction, status: the last arguments of `Progress.update`.
        report_path: of the metrics page, relative to the output directory. It is set when prediction starts.
        outcome: the final message, once the job has succeeded, failed or been stopped.
    """

    is_running: bool = False
    task: str = ""
    fraction: float | None = None
    status: str = ""
    log_lines: list[str] = field(default_factory=list)
    report_path: str | None = None
    outcome: str | None = None
    has_failed: bool = False


def _monitor_worker(worker: WorkerProcess, state: TrainingState) -> None:
    """Apply the worker's messages to `state` until it has an outcome."""
    try:
        while state.outcome is None:
            message = worker.connection.recv()
            if isinstance(message, str):
                state.log_lines.append(message)
            else:
                vars(state).update(message)
    except EOFError, OSError:
        if state.outcome is None:
            state.outcome = "Training ended unexpectedly. The terminal may say why."
            state.has_failed = True
    worker.kill()
    state.is_running = False


class TrainingJob:
    """Runs one training at a time in a worker process.

    Attributes:
        state: of the current or last training. A background thread updates it.
    """

    def __init__(self) -> None:
        self.state = TrainingState()
        self._worker: WorkerProcess | None = None

    def start(self, output_directory: Path, labels_path: Path, minutes: float, log_lines: Sequence[str]) -> None:
        """Start training, and return immediately. No training may be running.

        Args:
            output_directory: of the run, whose inputs are then predicted with the new model.
            labels_path: from `write_training_labels`. The model is written to its directory.
            minutes: the time budget of the training.
            log_lines: the first lines of its log.
        """
        self._worker = WorkerProcess(_train_and_predict, output_directory, labels_path, minutes)
        self.state = TrainingState(is_running=True, task="Starting", log_lines=list(log_lines))
        threading.Thread(target=_monitor_worker, args=(self._worker, self.state), daemon=True).start()

    def stop(self) -> None:
        """Kill the worker process, if one is running."""
        if self._worker is not None and self.state.is_running:
            self.state.outcome = "Stopped."
            self._worker.kill()
