"""The `d2agri train` workflow."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.model_file import build_detector, read_model
from d2agri.config.defaults import get_default_config
from d2agri.config.loading import apply_overrides, is_bundled_config_name, read_config
from d2agri.config.validation import find_unused_keys, validate_config
from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.records import Dataset
from d2agri.data.splits import assign_splits
from d2agri.data.validation import find_dataset_warnings
from d2agri.engine.auto_config import (
    MAX_COARSE_CLASS_COUNT,
    configure_from_labels,
    count_box_only_objects,
    reset_derived_keys,
)
from d2agri.engine.initial_weights import build_initial_model
from d2agri.engine.run_directory import RunDirectory
from d2agri.engine.time_budget import fit_to_time_budget
from d2agri.engine.trainer import History, Trainer
from d2agri.engine.validation import get_validation_scale
from d2agri.errors import InputError
from d2agri.inference.predictor import load, resolve_model_path
from d2agri.reporting.metrics_page import write_metrics_page
from d2agri.structures import Detections
from d2agri.utils import distributed
from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY
from d2agri.utils.progress import NULL_PROGRESS, Progress

WEIGHTS_FILE_SUFFIXES = (".safetensors", ".pkl", ".pth", ".pt")


def train(
    data: Path,
    out: Path,
    val: Path | None = None,
    model: str | None = None,
    minutes: float | None = None,
    resume: bool = False,
    settings: Sequence[str] = (),
    labels: LabelOptions = DEFAULT_LABEL_OPTIONS,
    progress: Progress = NULL_PROGRESS,
    started: float | None = None,
) -> dict[str, Any]:
    """Train a model, and write it with its config, metrics and report into a run directory.

    Args:
        data: a labeled dataset in any supported format.
        out: the run directory.
        val: a validation dataset. Defaults to the validation split of `data`, or else to images held out from it.
        model: a model name, a config file, or a trained model to fine-tune. By default it is chosen from the labels.
        minutes: a time budget, which replaces SOLVER.MAX_ITER.
        resume: continue from the checkpoint in `out`.
        settings: KEY VALUE pairs that override the config.
        labels: options for reading the labels.
        progress: receives the progress and messages.
        started: the `time.monotonic()` value from which `minutes` counts. Defaults to the time of the call.

    Returns:
        The validation metrics of the saved model. In distributed training, an empty dict except in the main process.
    """
    start_time = started or time.monotonic()
    overrides = list(settings)
    if minutes is not None:
        if not minutes > 0:
            raise InputError(f"--minutes must be positive, got {minutes}.")
        overrides += ["SOLVER.MINUTES", str(float(minutes))]
    if resume:
        _validate_resumable(RunDirectory(out))

    dataset = read_dataset(data, labels)
    val_dataset = None if val is None else read_dataset(val, labels)
    if model is None and resume:
        model = "pecan"  # A placeholder: the checkpoint's config replaces it.
    elif model is None:
        model, reason = choose_model(dataset, overrides)
        progress.log_message(f"Model: {model}, because {reason}. Use --model to choose another.")
    cfg = _read_initial_config(model, overrides)
    with distributed.init_process_group():
        return train_from_config(cfg, dataset, val_dataset, out, resume, overrides, progress, start_time)


def _validate_resumable(run_directory: RunDirectory) -> None:
    if run_directory.checkpoint_path.exists():
        return
    advice = "Omit that option"
    if run_directory.model_path.exists():
        advice = f"To fine-tune its model, use --model {run_directory.model_path}"
    raise InputError(f"{run_directory.path} has no checkpoint for --resume. {advice}.")


def choose_model(dataset: Dataset, overrides: Sequence[str]) -> tuple[str, str]:
    """Choose the default model for a dataset and the user's KEY VALUE pairs.

    Returns:
        The model name, and the reason for the choice as a clause.
    """
    if not any(any(sample.labels.masks) for sample in dataset.samples):
        return "tomato", "the labels are boxes"
    if len(dataset.class_names) > MAX_COARSE_CLASS_COUNT:
        return "filter_bag", "there are many classes"
    if any(key.startswith("MODEL.") and key != "MODEL.DEVICE" for key in overrides[::2]):
        return "pecan", "the MODEL overrides may not match the weights of grains"
    return "grains", "fine-tuning it converges fastest on masks"


def _read_initial_config(model: str, overrides: Sequence[str]) -> CfgNode:
    """Read the config of a model name, a config file or a trained model.

    A name such as `tomato` is never taken for a directory of that name, which is written `./tomato`.
    """
    weights_path = BUNDLED_MODEL_DIRECTORY / "grains.safetensors" if model == "grains" else resolve_model_path(model)
    if is_bundled_config_name(model) or weights_path.suffix not in WEIGHTS_FILE_SUFFIXES:
        return read_config(model, overrides)
    cfg, _, _ = read_model(weights_path)
    reset_derived_keys(cfg)
    apply_overrides(cfg, overrides)
    return cfg


def train_from_config(
    cfg: CfgNode,
    dataset: Dataset,
    val_dataset: Dataset | None,
    output_directory: Path,
    resume: bool,
    overrides: Sequence[str],
    progress: Progress,
    start_time: float,
) -> dict[str, Any]:
    """Train the model that a config describes. In distributed training, all processes must call this.

    Args:
        cfg: the config, with `overrides` applied. It is completed in place. A resumed run uses its checkpoint's config.
        dataset: the labeled images.
        val_dataset: the validation images, or None to take them from `dataset`.
        output_directory: the run directory.
        resume: continue from the checkpoint in `output_directory`, if there is one.
        overrides: the user's KEY VALUE pairs. They take precedence over a checkpoint's config and over SHORT_RECIPE.
        progress: receives the progress and messages of the main process.
        start_time: the `time.monotonic()` value from which the time budget counts.

    Returns:
        The validation metrics of the saved model in the main process, and an empty dict in the others.
    """
    validate_config(cfg)
    if not distributed.is_main_process():
        progress = NULL_PROGRESS
    dataset = _split_dataset(dataset, val_dataset, progress)
    run_directory = RunDirectory(output_directory)
    lock = run_directory.acquire_lock(resume) if distributed.is_main_process() else nullcontext()

    with lock, _annotate_interrupt(run_directory):
        trainer_state = None
        if resume and run_directory.checkpoint_path.exists():
            cfg, metadata, trainer_state = _restore_run(run_directory, overrides, progress)
        elif resume:
            progress.log_message(f"{output_directory} has no checkpoint, so training starts from the beginning.")

        if set(cfg.MODEL.CLASS_NAMES) == set(dataset.class_names):
            # Keep the class order of the trained weights.
            dataset = dataset.with_classes(cfg.MODEL.CLASS_NAMES)
        train_split = dataset.select_splits("train")
        val_split = dataset.select_splits("val")
        if trainer_state is None:
            metadata = _configure_new_run(cfg, train_split, val_split, overrides, progress)
        for line in _describe_run(cfg, dataset):
            progress.log_message(line)

        with _translate_out_of_memory(cfg):
            torch.manual_seed(cfg.SEED)
            model = build_initial_model(cfg, progress) if trainer_state is None else build_detector(cfg)
            # With these values in the saved config, `train_net.py --eval-only` finds this run's model.
            cfg.MODEL.WEIGHTS = ""
            cfg.OUTPUT_DIR = str(output_directory)
            trainer = Trainer(cfg, model, metadata, train_split, val_split, run_directory, progress)
            if trainer_state is not None:
                trainer.resume(trainer_state)
            history = trainer.run(start_time)
        _write_report(run_directory, history, val_split, cfg.MODEL.DEVICE)
    return history.best or {}


def _split_dataset(dataset: Dataset, val_dataset: Dataset | None, progress: Progress) -> Dataset:
    """Combine the datasets into one that has training and validation splits, and log the warnings about them."""
    split_dataset = assign_splits(dataset, val_dataset)
    lines = dataset.warnings.format_lines()
    if val_dataset is not None:
        lines += val_dataset.warnings.format_lines()
    lines += find_dataset_warnings(split_dataset).format_lines()
    for line in lines:
        progress.log_message(line)
    return split_dataset


def _restore_run(
    run_directory: RunDirectory, overrides: Sequence[str], progress: Progress
) -> tuple[CfgNode, ModelMetadata, dict[str, Any]]:
    """Read the checkpoint, and adapt its config to this machine and to `overrides`."""
    cfg, metadata, trainer_state = run_directory.read_checkpoint()
    cfg.MODEL.DEVICE = get_default_config().MODEL.DEVICE
    # A non-empty value keeps the backbone from downloading pretrained weights.
    cfg.MODEL.WEIGHTS = str(run_directory.checkpoint_path)
    apply_overrides(cfg, overrides)

    history = History(**trainer_state["history"])
    if history.share == 1:
        progress.log_message(
            f"This run is complete. To train further, pass --model {run_directory.model_path} and another directory."
        )
    else:
        progress.log_message(f"Resuming at step {history.step}, {history.share:.0%} complete.")
    validate_config(cfg)
    return cfg, metadata, trainer_state


def _configure_new_run(
    cfg: CfgNode, train_split: Dataset, val_split: Dataset, overrides: Sequence[str], progress: Progress
) -> ModelMetadata:
    """Complete `cfg` in place with a seed, the recipe for its time budget and the keys derived from the labels."""
    if cfg.SEED < 0:
        cfg.SEED = distributed.broadcast_object(np.random.randint(2**31))
    with _translate_out_of_memory(cfg):
        changes = fit_to_time_budget(cfg, train_split, val_split, overrides)
    if changes:
        heading = f"To fit {cfg.SOLVER.MINUTES:g} minutes, the recipe is changed:"
        progress.log_message("\n  ".join([heading, *changes]))
    return configure_from_labels(cfg, train_split, val_split)


def _describe_run(cfg: CfgNode, dataset: Dataset) -> Iterator[str]:
    """Yield the lines that summarize a run before it starts."""
    meta_architecture = cfg.MODEL.META_ARCHITECTURE
    train_split = dataset.select_splits("train")
    box_only_count = count_box_only_objects(train_split)
    if box_only_count and cfg.MODEL.MASK_ON:
        yield f"{box_only_count} objects have only a box: its inscribed ellipse is used as their mask."
    unused_keys = find_unused_keys(cfg)
    if unused_keys:
        yield f"{meta_architecture} does not use {', '.join(unused_keys)}."

    val_count = len(dataset.select_splits("val").samples)
    test_count = len(dataset.select_splits("test").samples)
    test_note = f"; {test_count} test images are not used" if test_count else ""
    yield f"{len(train_split.samples)} training images and {val_count} validation images{test_note}."
    yield f"Classes: {', '.join(dataset.class_names)}."

    duration = f"{cfg.SOLVER.MINUTES:g} minutes" if cfg.SOLVER.MINUTES else f"{cfg.SOLVER.MAX_ITER} steps"
    yield (
        f"{meta_architecture} on {cfg.MODEL.DEVICE} for {duration}: images at {cfg.INPUT.MAX_SIZE_TEST} px, "
        f"{cfg.SOLVER.IMS_PER_BATCH} crops of {cfg.INPUT.CROP_SIZE} px per step, "
        f"at most {cfg.TEST.DETECTIONS_PER_IMAGE} detections per image."
    )
    anchors = cfg.MODEL.YOLO.ANCHORS if meta_architecture == "YOLOv3" else cfg.MODEL.ANCHOR_GENERATOR.SIZES
    anchor_sizes = [size for sizes in anchors for size in sizes]
    yield f"Anchors from {min(anchor_sizes):.0f} to {max(anchor_sizes):.0f} px. config.yaml lists all settings."


def _write_report(run_directory: RunDirectory, history: History, val_split: Dataset, device: str) -> None:
    """Write the HTML report, with the saved model's predictions on the validation images."""
    if history.best is None:  # Only the main process has validation results.
        return
    predictor = load(run_directory.model_path, device)

    def predict_image(image: np.ndarray) -> Detections:
        return predictor(image, get_validation_scale(predictor, image))

    write_metrics_page(run_directory.report_path, history.best, val_split.samples, predict_image, asdict(history))


@contextmanager
def _annotate_interrupt(run_directory: RunDirectory) -> Iterator[None]:
    """Add a note to a `KeyboardInterrupt` that says whether the run can be resumed."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if run_directory.checkpoint_path.exists():
            interrupt.add_note("--resume continues from the last checkpoint.")
        else:
            interrupt.add_note("No checkpoint has been saved yet.")
        raise


@contextmanager
def _translate_out_of_memory(cfg: CfgNode) -> Iterator[None]:
    """Convert a failed allocation into an `InputError` that names the keys to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
        if not is_out_of_memory:
            raise
        raise InputError(
            f"Out of memory. Lower SOLVER.IMS_PER_BATCH (currently {cfg.SOLVER.IMS_PER_BATCH}) or INPUT.CROP_SIZE "
            f"(currently {cfg.INPUT.CROP_SIZE})."
        ) from error
