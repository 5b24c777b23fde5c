"""The training loop of `d2agri train` and `train_net.py`."""

import math
import time
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.model_file import save_model
from d2agri.data.loader import load_batches
from d2agri.data.records import Dataset
from d2agri.data.resize import ResizeShortestEdge
from d2agri.engine.auto_config import learn_relative_sizes
from d2agri.engine.run_directory import RunDirectory
from d2agri.engine.solver import Solver
from d2agri.engine.validation import validate_model
from d2agri.errors import InputError
from d2agri.evaluation.metrics import get_primary_metric
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.modeling.targets import Batch
from d2agri.utils import distributed
from d2agri.utils.filesystem import to_json, write_text
from d2agri.utils.progress import Progress

MAX_CONSECUTIVE_SKIPPED_STEPS = 10
# In steps.
LOG_PERIOD = 20
# The fraction of a time budget that the validations before the final one may take.
MAX_VALIDATION_FRACTION = 0.08
# The step after which the duration is estimated. The first steps also initialize kernels and allocate memory.
DURATION_ESTIMATE_STEP = 3


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it spans at least two, such as "90 seconds" or "4 days"."""
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"


@dataclass
class History:
    """The progress of a run. The field names are keys of `metrics.json` and of checkpoints.

    Attributes:
        step: the number of completed steps.
        seconds: the elapsed time, summed over all resumed runs.
        share: the completed fraction of the run, in [0, 1].
        validation_seconds: the duration of each validation.
        losses: the step and the mean losses of each logging period.
        validations: the step, AP, AP50 and F1 of each validation.
        best: the validation metrics of the saved model.
    """

    step: int = 0
    seconds: float = 0.0
    share: float = 0.0
    validation_seconds: list[float] = field(default_factory=list)
    losses: list[dict[str, float]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] | None = None


class Trainer:
    """Trains for SOLVER.MINUTES, or else for SOLVER.MAX_ITER steps, and saves the model with the best validation AP.

    In distributed training every process runs a trainer. The main process makes the decisions that depend on time, and
    only it writes files.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: Detector,
        metadata: ModelMetadata,
        train_dataset: Dataset,
        val_dataset: Dataset,
        run_directory: RunDirectory,
        progress: Progress,
    ) -> None:
        """
        Args:
            cfg: a config that `configure_from_labels` has completed.
            model: the initialized model.
            metadata: the initial model metadata. Validation adds the score threshold and the relative sizes.
            train_dataset: the training split.
            val_dataset: the validation split.
            run_directory: the output directory, which the main process has locked.
            progress: receives the progress and messages.
        """
        self.cfg = cfg
        self.metadata = metadata
        self.train_dataset = train_dataset
        self.val_dataset = val_dataset
        self.run_directory = run_directory
        self.progress = progress
        self.solver = Solver(cfg, model.train())
        self.history = History()

        self._label_fingerprint = train_dataset.compute_fingerprint() + val_dataset.compute_fingerprint()
        self._content_fingerprint = (
            train_dataset.compute_content_fingerprint() + val_dataset.compute_content_fingerprint()
        )
        self._relative_sizes = learn_relative_sizes(cfg, train_dataset)
        self._skipped_batches: list[Batch] = []
        self._unlogged_losses: list[dict[str, float]] = []
        self._recent_step_seconds: deque[float] = deque(maxlen=LOG_PERIOD)
        self._status = ""

        resize_transform = ResizeShortestEdge.from_config(cfg)
        self._val_pixel_count = sum(
            math.prod(resize_transform(sample.labels.height, sample.labels.width)) for sample in val_dataset.samples
        )

    def resume(self, state: dict[str, Any]) -> None:
        """Restore the state that `RunDirectory.read_checkpoint` returned.

        Raises:
            InputError: if the images or labels differ from those that the run started with.
        """
        # Checkpoints from before 0.2.0 have no content fingerprint.
        is_content_changed = state.get("content", self._content_fingerprint) != self._content_fingerprint
        if state["labels"] != self._label_fingerprint or is_content_changed:
            raise InputError(
                f"The images or labels differ from those that the run in {self.run_directory.path} started with. To "
                f"fine-tune on the new data, train into another directory with --model {self.run_directory.model_path}."
            )
        self.solver.load_state_dict(state["solver"])
        self.history = History(**state["history"])
        if distributed.is_main_process():
            # The run may have been killed after writing the checkpoint and before writing the other files.
            self._save_results(state["is_best"])

    def run(self, start_time: float) -> History:
        """Train until the run is complete.

        Args:
            start_time: the `time.monotonic()` value from which the time budget counts.

        Returns:
            The history. Only that of the main process contains validation results.
        """
        history = self.history
        time_origin = start_time - history.seconds
        if self.cfg.CUDNN_BENCHMARK:
            torch.backends.cudnn.benchmark = True
        batches = load_batches(self.cfg, self.train_dataset.samples, history.step)
        setup_seconds = time.monotonic() - start_time if history.step == 0 else 0

        with EventStorage() as storage:  # Detectron2's heads require one.
            while history.share < 1:
                storage.iter = history.step
                previous_fraction = history.share
                self._run_step(next(batches))
                history.step += 1
                history.seconds = time.monotonic() - time_origin
                history.share = max(self._compute_completed_fraction(setup_seconds), previous_fraction)

                if history.step == DURATION_ESTIMATE_STEP and not self.cfg.SOLVER.MINUTES:
                    self._log_duration_estimate()
                if history.share == 1 or self._is_validation_due(previous_fraction):
                    self._run_validation()
                elif history.step % self.cfg.SOLVER.CHECKPOINT_PERIOD == 0:
                    self._save_checkpoint()
                self.progress.update("Training", history.share, self._status)

        if history.best and distributed.is_main_process():
            self._log_selected_postprocessing()
        return history

    def _compute_completed_fraction(self, setup_seconds: float) -> float:
        minutes = self.cfg.SOLVER.MINUTES
        if minutes:
            # Up to a third of the budget is reserved for the final validation and the report.
            reserved_seconds = min(1.3 * self._estimate_validation_seconds(), 20 * minutes)
            training_seconds = max(60 * minutes - reserved_seconds - setup_seconds, 1e-3)
            fraction = (self.history.seconds - setup_seconds) / training_seconds
        else:
            fraction = self.history.step / self.cfg.SOLVER.MAX_ITER
        return distributed.broadcast_object(min(fraction, 1.0))

    def _estimate_validation_seconds(self) -> float:
        """Return the duration of the last validation. Before the first, assume 1/3 of the training time per pixel."""
        if self.history.validation_seconds:
            return self.history.validation_seconds[-1]
        pixels_per_step = self.cfg.SOLVER.IMS_PER_BATCH * self.cfg.INPUT.CROP_SIZE**2
        return min(self._recent_step_seconds) * self._val_pixel_count / (3 * pixels_per_step)

    def _log_duration_estimate(self) -> None:
        step_count = self.cfg.SOLVER.MAX_ITER
        if self.history.step >= step_count:
            return
        step_seconds = min(self._recent_step_seconds)
        duration = format_duration(step_count * step_seconds)
        self.progress.log_message(
            f"A step takes {step_seconds:.2g} s, so {step_count:,} steps will take about {duration}. "
            "Use --minutes to set a time budget."
        )

    def _is_validation_due(self, previous_fraction: float) -> bool:
        if self.cfg.TEST.EVAL_PERIOD:
            return self.history.step % self.cfg.TEST.EVAL_PERIOD == 0
        previous_interval = int(previous_fraction * self.cfg.TEST.VALIDATIONS)
        current_interval = int(self.history.share * self.cfg.TEST.VALIDATIONS)
        return current_interval > previous_interval and self._has_time_to_validate()

    def _has_time_to_validate(self) -> bool:
        minutes = self.cfg.SOLVER.MINUTES
        if not minutes:
            return True
        total_seconds = sum(self.history.validation_seconds) + self._estimate_validation_seconds()
        return distributed.broadcast_object(total_seconds < MAX_VALIDATION_FRACTION * 60 * minutes)

    def _run_step(self, batch: Batch) -> None:
        step = self.history.step
        # With a seed per step, a resumed run draws the same random numbers as an uninterrupted one.
        torch.manual_seed(hash((self.cfg.SEED, step, distributed.get_rank())) % 2**32)
        start_time = time.monotonic()
        losses = self.solver.step(batch, step, self.history.share)
        self._recent_step_seconds.append(time.monotonic() - start_time)
        if losses is None:
            self._record_skipped_step(batch)
            return
        self._skipped_batches.clear()
        self._unlogged_losses.append(losses)
        if step % LOG_PERIOD == 0:
            self._log_losses()

    def _log_losses(self) -> None:
        step = self.history.step
        mean_losses = {}
        for name in self._unlogged_losses[-1]:
            mean_losses[name] = sum(losses[name] for losses in self._unlogged_losses) / len(self._unlogged_losses)
        self._unlogged_losses.clear()
        self.history.losses.append({"step": step, **mean_losses})
        self.run_directory.log_scalars(step, {f"train/{name}": value for name, value in mean_losses.items()})
        self._status = f"step {step}, loss {sum(mean_losses.values()):.3f}"

    def _record_skipped_step(self, batch: Batch) -> None:
        self._skipped_batches.append(batch)
        self.progress.log_message(f"Step {self.history.step} was skipped: its loss or gradient was not finite.")
        if len(self._skipped_batches) == MAX_CONSECUTIVE_SKIPPED_STEPS:
            image_names = dict.fromkeys(name for skipped_batch in self._skipped_batches for name in skipped_batch.names)
            raise InputError(
                f"The loss was not finite in {MAX_CONSECUTIVE_SKIPPED_STEPS} consecutive steps, on "
                f"{', '.join(image_names)}. Check the labels of these images, or lower SOLVER.BASE_LR."
            )

    def _run_validation(self) -> None:
        start_time = time.monotonic()
        result = validate_model(
            self.cfg, self.solver.ema_model, self.metadata, self.val_dataset.samples, self._relative_sizes
        )
        if result is None:  # Only the main process receives the result.
            return
        history = self.history
        iou_type, ap = get_primary_metric(result.metrics)
        ap50 = result.metrics[iou_type]["ap50"] or 0.0
        f1 = result.metrics["f1"]
        history.validations.append({"step": history.step, "ap": ap, "ap50": ap50, "f1": f1})
        scalars = {f"val/{iou_type}_ap": ap, f"val/{iou_type}_ap50": ap50, "val/f1": f1}
        self.run_directory.log_scalars(history.step, scalars)

        message = f"Step {history.step}: {iou_type} AP {ap:.1f}, AP50 {ap50:.1f}"
        is_best = history.best is None or ap >= get_primary_metric(history.best)[1]
        if is_best:
            history.best = result.metrics
            self.metadata = result.metadata
            message += ", saved"
        self.progress.log_message(message)
        history.validation_seconds.append(time.monotonic() - start_time)
        self._save_checkpoint(is_best)

    def _log_selected_postprocessing(self) -> None:
        message = f"Selected on the validation images: a score threshold of {self.metadata.min_score:g}"
        if self.metadata.relative_sizes:
            message += ", and rescoring of the classes by relative size"
        self.progress.log_message(f"{message}.")

    def _save_checkpoint(self, is_best: bool = False) -> None:
        if not distributed.is_main_process():
            return
        state = {
            "solver": self.solver.state_dict(),
            "history": asdict(self.history),
            "labels": self._label_fingerprint,
            "content": self._content_fingerprint,
            "is_best": is_best,
        }
        self.run_directory.save_checkpoint(self.cfg, self.metadata, state)
        self._save_results(is_best)

    def _save_results(self, is_best: bool) -> None:
        """Write the config and the metrics, and the model file if `is_best`."""
        if is_best:
            save_model(self.run_directory.model_path, self.cfg, self.metadata, self.solver.ema_model.state_dict())
        write_text(self.run_directory.config_path, self.cfg.dump())
        metrics = asdict(self.history) | {"learned": asdict(self.metadata)}
        write_text(self.run_directory.metrics_path, to_json(metrics, indent=1))
