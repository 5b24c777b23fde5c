"""`d2agri table`: trains a paper's network, its ablations and a baseline on the user's labels, and compares them.

Accuracy and speed are those of each network alone, without d2agri's post-processing.
"""

import re
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from d2agri.checkpoint.model_file import load_model
from d2agri.config.keys import get_config_value
from d2agri.config.loading import read_config
from d2agri.config.validation import validate_choice
from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.records import Dataset, LabeledImage
from d2agri.data.splits import assign_splits
from d2agri.engine.run_directory import RunDirectory
from d2agri.engine.time_budget import STEP_SIZE_KEYS
from d2agri.errors import InputError
from d2agri.evaluation.metrics import compute_box_and_mask_ap
from d2agri.inference.backends.torch_backend import to_input_tensor
from d2agri.inference.postprocess_config import PostprocessConfig
from d2agri.inference.predictor import Predictor, load
from d2agri.io.images import read_image
from d2agri.modeling.complexity import count_flops, count_parameters
from d2agri.reporting.paper_table import summarize_runs, write_table
from d2agri.utils import distributed
from d2agri.utils.filesystem import CONFIG_DIRECTORY, read_json, to_json, write_text
from d2agri.utils.output_protection import lock_directory, validate_empty_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress
from d2agri.workflows.training import train

TIMED_IMAGE_COUNT = 5
# Marks a result.json that was measured without post-processing. One from before 0.2.0 includes it.
NETWORK_ONLY_KEY = "network_only"


def table(
    data: Path,
    out: Path,
    paper: str | None = None,
    val: Path | None = None,
    minutes: float | None = None,
    seeds: int = 3,
    models: Sequence[str] = (),
    resume: bool = False,
    settings: Sequence[str] = (),
    labels: LabelOptions = DEFAULT_LABEL_OPTIONS,
    progress: Progress = NULL_PROGRESS,
) -> list[dict[str, Any]]:
    """Train each model with each seed, and tabulate the results. The table is rewritten after every run.

    Args:
        data: a directory of labeled images, or a label file. Its test split is scored, or else its validation split.
        out: the output directory.
        paper: the paper whose network, ablations and baseline are compared.
        val: validation images, instead of a part of `data`.
        minutes: the time budget of each run. By default, each config's schedule applies.
        seeds: the number of runs of each model.
        models: the names or config files of additional rows. Without `paper`, these are all rows.
        resume: continue the table in `out`, to which seeds and models may be added.
        settings: config overrides for all runs, as alternating keys and values.
        labels: options for reading the labels.
        progress: receives the progress and messages.

    Returns:
        The rows of `out`/table.csv.
    """
    paper_models = list_paper_models(paper) if paper else []
    models = list(dict.fromkeys([*paper_models, *models]))
    _validate_arguments(models, seeds, minutes, settings)
    comparison = ModelComparison(Path(data), val, Path(out), minutes, settings, labels, progress)

    runs: list[dict[str, Any]] = []
    errors: dict[str, str] = {}
    with lock_directory(comparison.output_directory):
        comparison.prepare_output_directory(resume)
        duration = f", about {len(models) * seeds * minutes:g} minutes in all" if minutes else ""
        progress.log_message(f"{len(models)} models with {seeds} seeds each{duration}.")
        for seed, model in product(range(seeds), models):
            if model in errors:
                continue
            try:
                runs.append(comparison.complete_run(model, seed))
            except InputError as error:
                if not runs:  # The other runs would most likely fail for the same reason.
                    raise
                errors[model] = str(error)
                progress.log_message(f"{model} is skipped: {error}")
            rows = summarize_runs(models, runs, errors)
            write_table(comparison.output_directory, rows, runs, comparison.describe_method())
    return summarize_runs(models, runs, errors)


def list_paper_models(paper: str) -> list[str]:
    """Return the config names of a paper's network, of the ablations that differ from it, and of the stock baseline."""
    paper_names = sorted(path.parent.name for path in CONFIG_DIRECTORY.glob("*/paper.yaml"))
    validate_choice("--paper", paper, *paper_names)
    paper_cfg = read_config(f"{paper}/paper")
    ablation_paths = sorted((CONFIG_DIRECTORY / paper).glob("ablation/*.yaml"))
    ablations = [f"{paper}/ablation/{path.stem}" for path in ablation_paths]
    distinct_ablations = [ablation for ablation in ablations if read_config(ablation) != paper_cfg]
    baseline = "stock/mask_rcnn" if paper_cfg.MODEL.MASK_ON else "stock/faster_rcnn"
    return [f"{paper}/paper", *distinct_ablations, baseline]


def _validate_arguments(models: Sequence[str], seeds: int, minutes: float | None, settings: Sequence[str]) -> None:
    if not models:
        raise InputError("The table has no rows. Pass --paper, --model or both.")
    if seeds < 1:
        raise InputError(f"--seeds must be positive, got {seeds}.")
    if minutes is not None and not minutes > 0:
        raise InputError(f"--minutes must be positive, got {minutes}.")
    if "SEED" in settings[::2]:
        raise InputError("SEED cannot be overridden, as the table sets it for each run. Use --seeds.")
    world_size = distributed.get_launcher_world_size()
    if world_size > 1:
        raise InputError(f"A table runs in one process, got a world size of {world_size}.")
    for model in models:
        read_config(model, settings)  # Reject an invalid name or setting before any training.


class ModelComparison:
    """The training runs of one table, and the options that they share. The arguments are those of `table`."""

    def __init__(
        self,
        data_path: Path,
        val_path: Path | None,
        output_directory: Path,
        minutes: float | None,
        overrides: Sequence[str],
        label_options: LabelOptions,
        progress: Progress,
    ) -> None:
        self.data_path = data_path
        self.val_path = val_path
        self.output_directory = output_directory
        self.minutes = minutes
        self.overrides = overrides
        self.label_options = label_options
        self.progress = progress

        val_dataset = None if val_path is None else read_dataset(val_path, label_options)
        self.dataset = assign_splits(read_dataset(data_path, label_options), val_dataset)
        self.evaluation_split = "test" if self.dataset.select_splits("test").samples else "val"
        # The batch and image sizes that the time budget selected in the first run. All later runs use them, so that
        # the rows differ only by their networks.
        self._step_size_overrides: list[str] = []

    def prepare_output_directory(self, resume: bool) -> None:
        """Write options.json, or verify it when resuming.

        Raises:
            InputError: if the table would overwrite other files, or mix runs with different options.
        """
        directory = self.output_directory
        options_path = directory / "options.json"
        options = {
            "minutes": self.minutes,
            "settings": list(self.overrides),
            "labels": self.dataset.compute_fingerprint(),
            "images or masks": self.dataset.compute_content_fingerprint(),
        }
        if not options_path.exists():
            validate_empty_directory(directory)
            if resume:
                raise InputError(f"{directory} has no table to resume. Omit --resume.")
        # A table whose first run failed to start has nothing to preserve.
        has_runs = any(directory.glob("*/seed*/config.yaml"))
        if not has_runs:
            write_text(options_path, to_json(options, indent=1))
            return
        if not resume:
            raise InputError(f"{directory} holds another table. Continue it with --resume, or choose another --out.")
        for name, stored_value in read_json(options_path).items():
            if options.get(name) != stored_value:
                raise InputError(f"The table in {directory} was started with other {name}. Choose another --out.")

    def complete_run(self, model: str, seed: int) -> dict[str, Any]:
        """Train and measure one run, as far as an earlier call has not, and return its row of runs.csv."""
        model_directory_name = re.sub(r"[^\w-]+", "-", model).strip("-")
        run_directory = RunDirectory(self.output_directory / model_directory_name / f"seed{seed}")
        result_path = run_directory.path / "result.json"
        if result_path.exists():
            result = read_json(result_path)
        else:
            self._train_model(model, seed, run_directory)
            result = {}
        if not result.pop(NETWORK_ONLY_KEY, False):
            result = {"model": model, "seed": seed, **self._measure_run(run_directory)}
            write_text(result_path, to_json(result | {NETWORK_ONLY_KEY: True}, indent=1))
        run_directory.checkpoint_path.unlink(missing_ok=True)  # It is four times as large as the model.

        if not self._step_size_overrides and self._uses_time_budget(model):
            cfg = read_config(run_directory.config_path)
            for key in STEP_SIZE_KEYS:
                self._step_size_overrides += [key, str(get_config_value(cfg, key))]
        return result

    def describe_method(self) -> str:
        """Return the paragraph that follows the table in table.md."""
        duration = f"for {self.minutes:g} minutes" if self.minutes else "by its config's schedule"
        selection_caveat = ", which also selected each run's weights" if self.evaluation_split == "val" else ""
        train_count = len(self.dataset.select_splits("train").samples)
        evaluation_count = len(self.dataset.select_splits(self.evaluation_split).samples)
        return (
            f"Each run trained {duration} on {train_count} photos. AP is COCO's, without its cap of 100 detections, on "
            f"{evaluation_count} {self.evaluation_split} photos{selection_caveat}: the mean ± the standard deviation "
            "over the seeds. AP and speed are the network's own, without contour refinement or other post-processing. "
            "A FLOP is a multiply-add, for one of those photos. Frames a second are from a decoded photo to its "
            "objects, one photo at a time."
        )

    def _uses_time_budget(self, model: str) -> bool:
        return bool(self.minutes) and any(read_config(model).SHORT_RECIPE.values())

    def _train_model(self, model: str, seed: int, run_directory: RunDirectory) -> None:
        self.progress.log_message(f"\n{model}, seed {seed}")
        step_size_overrides = self._step_size_overrides if self._uses_time_budget(model) else []
        train(
            self.data_path,
            run_directory.path,
            val=self.val_path,
            model=model,
            minutes=self.minutes,
            resume=run_directory.checkpoint_path.exists(),
            settings=[*step_size_overrides, *self.overrides, "SEED", str(seed)],
            labels=self.label_options,
            progress=self.progress,
        )

    def _measure_run(self, run_directory: RunDirectory) -> dict[str, Any]:
        device = read_config(run_directory.config_path).MODEL.DEVICE
        dataset = self.dataset.select_splits(self.evaluation_split)
        history = read_json(run_directory.metrics_path)
        return {
            **measure_network_accuracy(run_directory.model_path, device, dataset),
            **measure_network_cost(run_directory.model_path, device, dataset.samples),
            "steps": history["step"],
            "minutes": history["seconds"] / 60,
            "device": device,
        }


def measure_network_accuracy(model_path: Path, device: str, dataset: Dataset) -> dict[str, float | None]:
    """Return "box_ap", "box_ap50", "mask_ap" and "mask_ap50" in percent, without post-processing."""
    predictor = Predictor(load(model_path, device).backend, min_score=0, postprocess_config=PostprocessConfig())
    samples = dataset.with_classes(predictor.class_names).samples
    predictions = [predictor(read_image(sample.image_source)) for sample in samples]
    accuracy = {}
    for task, task_metrics in compute_box_and_mask_ap(samples, predictions, predictor.has_masks).items():
        accuracy[f"{task}_ap"] = task_metrics["ap"] if task_metrics else None
        accuracy[f"{task}_ap50"] = task_metrics["ap50"] if task_metrics else None
    return accuracy


def measure_network_cost(model_path: Path, device: str, samples: Sequence[LabeledImage]) -> dict[str, float]:
    """Return "parameters", "gflops" for the first sample, and "fps" without post-processing."""
    images = [read_image(sample.image_source) for sample in samples[:TIMED_IMAGE_COUNT]]
    predictor = Predictor(load(model_path, device).backend, postprocess_config=PostprocessConfig())
    predictor(images[0])  # Warm up the kernels and the allocator.
    latencies = []
    for image in images:
        start_time = time.perf_counter()
        predictor(image)
        latencies.append(time.perf_counter() - start_time)

    # The predictor's layers are folded, so count an unmodified copy.
    model, cfg, _ = load_model(model_path, "cpu")
    flop_count = count_flops(model, to_input_tensor(images[0], cfg))
    return {"parameters": count_parameters(model), "gflops": flop_count / 1e9, "fps": 1 / median(latencies)}
