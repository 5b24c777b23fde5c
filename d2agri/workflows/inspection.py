"""`d2agri predict` and `d2agri measure`: a job over a model's detections, or over labels."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath
from threading import Event
from typing import Any

from d2agri.calibration.scale import PIXEL_SCALE, Scale
from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.inference.predictor import Predictor, load, resolve_runtime_model_path
from d2agri.io.camera_source import CameraSource, parse_camera_settings
from d2agri.io.images import ImageSource, ImageWithMetadata
from d2agri.io.sample_table import read_sample_table
from d2agri.io.sources import InputSources, list_inputs
from d2agri.jobs import Job
from d2agri.pipeline.grading import DetectedImage, measure_and_grade
from d2agri.pipeline.image_processor import ImageProcessor
from d2agri.pipeline.inspector import Inspector, LabelInspector
from d2agri.pipeline.journal import JOURNAL_FILENAME
from d2agri.pipeline.resume import resume_run
from d2agri.pipeline.run_setup import RunSetup
from d2agri.reporting.output_directory import MANIFEST_COMMAND, render_image
from d2agri.results import ImageResult, Row
from d2agri.utils import distributed
from d2agri.utils.filesystem import format_timestamp, to_absolute_path
from d2agri.utils.output_protection import OutputDirectory, lock_output_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress
from d2agri.utils.signals import stop_on_signals
from d2agri.workflows.runner import InspectionRun

BOX_ONLY_NOTE = "The model predicts only boxes, so sizes are those of the ellipse inscribed in each box."
MAX_LISTED_SKIPPED_FILES = 10
# From either size on, a GPU repays its start-up time with the shipped model.
MIN_GPU_IMAGE_COUNT = 100
MIN_GPU_INPUT_BYTES = 50 * 2**20


def _is_large_workload(inputs: InputSources) -> bool:
    if inputs.videos or len(inputs.images) >= MIN_GPU_IMAGE_COUNT:
        return True
    return sum(path.stat().st_size for path in inputs.images.values() if path.exists()) >= MIN_GPU_INPUT_BYTES


def _create_setup(job: Job, subdirectories: Mapping[str, str], sample_table_path: Path | None) -> RunSetup:
    return RunSetup(
        class_names=job.class_names,
        scale=job.scale.to_dict(),
        settings=job.settings.model_dump(mode="json"),
        origin={"model": None},
        subdirectories=subdirectories,
        sample_table=read_sample_table(sample_table_path) if sample_table_path else {},
        start_time=format_timestamp(),
    )


def _describe_model(predictor: Predictor, model_path: Path, exact: bool, refine: bool) -> dict[str, Any]:
    description = {
        "model": {"file": model_path.name, "sha256": hashlib.sha256(model_path.read_bytes()).hexdigest()},
        "learned": asdict(predictor.metadata),
        "min_score": predictor.min_score,
        "exact": exact,
    }
    # An absent key means True, as in journals of format 1.
    if not refine:
        description["refine"] = False
    return description


def _describe_arguments(model: Path, inputs: Sequence[str | Path], sample_table_path: Path | None) -> dict[str, Any]:
    """Only inputs that are existing paths are recorded, because a camera's URL may contain a password."""
    return {
        "model": str(to_absolute_path(Path(model)) if Path(model).exists() else model),
        "inputs": [str(to_absolute_path(Path(entry))) for entry in inputs if Path(entry).exists()],
        "samples": str(to_absolute_path(sample_table_path)) if sample_table_path else None,
    }


def _collect_prediction_notes(predictor: Predictor, skipped_names: Sequence[str], images: Iterable[str]) -> list[str]:
    notes = []
    # A file with the stem of an image, such as its labels, is expected to be skipped.
    image_stems = {PurePosixPath(name).stem for name in images}
    listed_names = [name for name in skipped_names if PurePosixPath(name).stem not in image_stems]
    if len(listed_names) > MAX_LISTED_SKIPPED_FILES:
        unlisted_count = len(listed_names) - MAX_LISTED_SKIPPED_FILES
        listed_names[MAX_LISTED_SKIPPED_FILES:] = [f"and {unlisted_count} more in summary.json"]
    if listed_names:
        notes.append(f"Not read as images or video: {', '.join(listed_names)}.")
    if predictor.metadata.from_boxes or not predictor.has_masks:
        notes.append(BOX_ONLY_NOTE)
    return notes


def _name_recordings(
    cameras: Mapping[str, Path | CameraSource], used_names: Collection[str]
) -> dict[str, Path | CameraSource]:
    """Name each camera's recording `camera0`, or `camera0_2` and so on if a resumed run has earlier ones."""
    recordings = {}
    for camera_name, camera in cameras.items():
        name = camera_name
        recording_number = 1
        while name in used_names:
            recording_number += 1
            name = f"{camera_name}_{recording_number}"
        recordings[name] = camera
    return recordings


def _create_model_processor(inspector: Inspector, setup: RunSetup, images: Mapping[str, Path]) -> ImageProcessor:
    render = partial(render_image, job=inspector.job, input_count=len(setup.subdirectories))
    return ImageProcessor(setup, images, inspector.detect_candidates, inspector.process_candidates, render)


@contextmanager
def _open_output_directory(path: Path, recovery_hint: str = "") -> Iterator[tuple[OutputDirectory, Event]]:
    """Lock the directory, and yield it with an event that SIGINT and SIGTERM set. Errors name partial results."""
    with lock_output_directory(path, MANIFEST_COMMAND) as directory, stop_on_signals() as stop_event:
        try:
            yield directory, stop_event
        except (KeyboardInterrupt, OSError) as error:
            if (path / JOURNAL_FILENAME).exists():
                error.add_note(f"The finished results are in {path}. {recovery_hint}".strip())
            raise


def _finish_run(run: InspectionRun) -> dict[str, Any]:
    summary = run.write_outputs()
    if not summary["complete"]:
        raise KeyboardInterrupt
    return summary


def _run_prediction(
    inspector: Inspector,
    setup: RunSetup,
    images: Mapping[str, Path],
    videos: Mapping[str, Path | CameraSource],
    output_directory: Path,
    sample_table_path: Path | None,
    resume: bool,
    progress: Progress,
    on_decision: Callable[[Row], None] | None,
) -> dict[str, Any]:
    """The main process's part of `predict`."""
    video_files = {name: source for name, source in videos.items() if isinstance(source, Path)}
    cameras = {name: source for name, source in videos.items() if name not in video_files}
    files = {**images, **video_files}
    recovery_hint = "Repeat the command with --resume to continue."
    with _open_output_directory(output_directory, recovery_hint) as (directory, stop_event):
        resumed_run = None
        reused_names = set()
        if resume and (output_directory / JOURNAL_FILENAME).is_file():
            resumed_run = resume_run(output_directory, setup, files)
            setup = resumed_run.setup
            reused_names = {result.name for result in resumed_run.results}
            directory.register_file(JOURNAL_FILENAME)
        recordings = _name_recordings(cameras, reused_names)
        setup = replace(
            setup,
            subdirectories={**setup.subdirectories, **dict.fromkeys(recordings, "")},
            video_names=[*setup.video_names, *recordings],
        )

        processor = _create_model_processor(inspector, setup, images)
        run = InspectionRun(directory, processor, inspector.job, progress, stop_event, on_decision, resumed_run)
        directory.validate_no_conflicts(run.writer.output_names, [*files.values(), sample_table_path])

        image_names = distributed.broadcast_object([name for name in images if name not in reused_names])
        with closing(distributed.map_distributed(processor.process_images, image_names)) as results:
            run.add_image_results(results, len(image_names))

        for name, source in {**video_files, **recordings}.items():
            if name in reused_names or stop_event.is_set():
                continue
            if isinstance(source, Path) and run.skip_duplicate_video(name, source):
                continue
            from d2agri.workflows.video_runner import inspect_video  # only video needs PyAV

            inspect_video(run, name, source, inspector)
        return _finish_run(run)


def predict(
    model: Path,
    inputs: Sequence[str | Path],
    out: Path,
    job: str = "count",
    scale: Scale = PIXEL_SCALE,
    min_score: float | None = None,
    device: str | None = None,
    progress: Progress = NULL_PROGRESS,
    on_decision: Callable[[Row], None] | None = None,
    exact: bool = False,
    samples: Path | None = None,
    resume: bool = False,
    one_setup: bool = False,
    refine: bool = True,
    camera_resolution: str | None = None,
    camera_fps: float | None = None,
) -> dict[str, Any]:
    """Detect, measure and grade the objects in images and video, and write the outputs.

    Under `torchrun`, the processes share the images, and the main process writes the outputs.

    Args:
        model: what `d2agri.load` accepts.
        inputs: images, videos, directories of them, `camera:0` or `rtsp://HOST/PATH`.
        out: the output directory. Its previous run is kept in `earlier_results`.
        job: a job's name, or a settings file.
        scale: the calibration from pixels to the unit of the sizes.
        min_score: passed to `d2agri.load`.
        device: passed to `d2agri.load`.
        progress: receives messages and progress updates.
        on_decision: receives each of the job's decisions as soon as it is final.
        exact: passed to `d2agri.load`.
        samples: a table of samples and their weights.
        resume: keeps the valid results of the previous run in `out`, and processes the remaining inputs.
        one_setup: reuses the network's input scale from image to image, while it explains them.
        refine: passed to `d2agri.load`. False turns contour refinement off.
        camera_resolution: the resolution to request from a camera, such as "1280x720".
        camera_fps: the frames per second to request from a camera.

    Returns:
        The content of summary.json, whose `failed` lists the unreadable inputs. It is empty in the other processes.

    Raises:
        KeyboardInterrupt: after the outputs are written, if a signal stopped the run.
        InputError: if no input can be read and `out` has results, which are left unchanged.
    """
    sources = list_inputs(inputs, parse_camera_settings(camera_resolution, camera_fps))
    with distributed.init_process_group():
        runtime_model_path = resolve_runtime_model_path(model, device, prefer_gpu=_is_large_workload(sources))
        predictor = load(runtime_model_path, device, min_score, exact, refine=refine)
        inspector = Inspector(predictor, job, scale=scale, one_setup=one_setup)
        if distributed.is_main_process():
            progress.log_message(f"Running on {predictor.backend.describe_device()}.")
            for line in inspector.job.describe_classes():
                progress.log_message(line)

        images = {name: path for name, path in sources.images.items() if not inspector.job.is_auxiliary_file(path)}
        video_names = [name for name, source in sources.videos.items() if isinstance(source, Path)]
        subdirectories = {name: sources.subdirectories[name] for name in (*images, *video_names)}
        skipped_names = [
            name for name, path in sources.skipped.items() if not path.is_relative_to(to_absolute_path(out))
        ]
        # The model's identity must not depend on the workload, or adding images would prevent --resume.
        model_path = resolve_runtime_model_path(model, device, prefer_gpu=False)
        setup = replace(
            _create_setup(inspector.job, subdirectories, samples),
            origin={**_describe_model(predictor, model_path, exact, refine), "skipped": skipped_names},
            notes=_collect_prediction_notes(predictor, skipped_names, sources.images),
            video_names=video_names,
            arguments=_describe_arguments(model, inputs, samples),
        )

        if distributed.is_main_process():
            return _run_prediction(
                inspector, setup, images, sources.videos, out, samples, resume, progress, on_decision
            )
        processor = _create_model_processor(inspector, setup, images)
        image_names: list[str] = distributed.broadcast_object([])
        deque(distributed.map_distributed(processor.process_images, image_names), maxlen=0)
        return {}


def measure(
    data: Path,
    out: Path,
    job: str = "count",
    scale: Scale = PIXEL_SCALE,
    labels: LabelOptions = DEFAULT_LABEL_OPTIONS,
    progress: Progress = NULL_PROGRESS,
    on_decision: Callable[[Row], None] | None = None,
    samples: Path | None = None,
) -> dict[str, Any]:
    """Measure and grade labeled objects, and write the outputs of `predict`.

    Args:
        data: a directory of labels in any supported format, or a JSON label file.
        out: the output directory. Its previous run is kept in `earlier_results`.
        job: a job's name, or a settings file.
        scale: the calibration from pixels to the unit of the sizes.
        labels: the options for reading the labels.
        progress: receives messages and progress updates.
        on_decision: receives each of the job's decisions as soon as it is final.
        samples: a table of samples and their weights.

    Returns:
        The content of summary.json.

    Raises:
        KeyboardInterrupt: after the outputs are written, if a signal stopped the run.
    """
    dataset = read_dataset(data, labels, skip_unreadable=True)
    inspector = LabelInspector(dataset.class_names, job, scale)
    for line in inspector.job.describe_classes():
        progress.log_message(line)
    labels_by_name = {image.name: image.labels for image in dataset.samples}
    images = {image.name: image.image_source for image in dataset.samples} | dataset.unreadable

    notes = dataset.warnings.format_lines()
    box_only_count = sum(mask is None for image in dataset.samples for mask in image.labels.masks)
    if box_only_count:
        notes.append(f"{box_only_count} objects have only a box, so their sizes are those of the inscribed ellipse.")
    setup = replace(
        _create_setup(inspector.job, {name: name.rpartition("/")[0] for name in images}, samples),
        notes=notes,
        unlabeled_count=sum(not inspector.job.is_auxiliary_file(path) for path in dataset.unlabeled),
    )

    def attach_labels(name: str, source: ImageSource, image: ImageWithMetadata) -> DetectedImage:
        return inspector.attach_labels(name, source, image, labels_by_name[name])

    def grade_labels(detected: DetectedImage, image_scale: Scale | None) -> ImageResult:
        return measure_and_grade(detected, inspector.job, image_scale)

    render = partial(render_image, job=inspector.job, input_count=len(images))
    processor = ImageProcessor(setup, images, attach_labels, grade_labels, render)
    with _open_output_directory(out) as (directory, stop_event):
        run = InspectionRun(directory, processor, inspector.job, progress, stop_event, on_decision)
        directory.validate_no_conflicts(run.writer.output_names, [*dataset.files, samples])
        with closing(processor.process_images(list(images))) as results:
            run.add_image_results(results, len(images))
        return _finish_run(run)
