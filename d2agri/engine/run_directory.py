"""The output directory of a training run. Its files are written atomically, so a run may be killed at any time."""

import io
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch.utils.tensorboard import SummaryWriter

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.migrations import CHECKPOINT_FORMAT_VERSION, read_metadata, upgrade_checkpoint
from d2agri.checkpoint.model_file import deserialize_config
from d2agri.errors import InputError
from d2agri.utils.filesystem import atomic_write
from d2agri.utils.output_protection import lock_directory, validate_not_exists


class RunDirectory:
    """The paths of a training run's files, and access to its checkpoint and TensorBoard log."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model.safetensors"
        self.checkpoint_path = path / "checkpoint.pt"
        self.config_path = path / "config.yaml"
        self.metrics_path = path / "metrics.json"
        self.report_path = path / "report.html"
        # Only the process that holds the lock has a writer.
        self._summary_writer: SummaryWriter | None = None

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Lock the directory for training, and open the TensorBoard log.

        Args:
            resume: whether a run in the directory may be continued.

        Raises:
            InputError: if training would overwrite a file, or another command holds the lock.
        """
        self._validate_no_conflicts(resume)
        with lock_directory(self.path), SummaryWriter(self.path / "tensorboard", flush_secs=10) as summary_writer:
            self._summary_writer = summary_writer
            yield

    def _validate_no_conflicts(self, resume: bool) -> None:
        has_checkpoint = self.checkpoint_path.exists()
        has_model = self.model_path.exists()
        if not resume and (has_checkpoint or has_model):
            raise InputError(f"{self.path} holds another run. Continue it with --resume, or choose another directory.")
        if has_checkpoint:
            return
        if has_model:
            raise InputError(
                f"{self.path} has no checkpoint to resume. To fine-tune its model, use --model {self.model_path}."
            )
        for path in (self.config_path, self.metrics_path, self.report_path):
            validate_not_exists(path, "output directory")

    def log_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Write `scalars` to TensorBoard. Does nothing in a process that has not acquired the lock."""
        if self._summary_writer is None:
            return
        for name, value in scalars.items():
            self._summary_writer.add_scalar(name, value, step)

    def save_checkpoint(self, cfg: CfgNode, metadata: ModelMetadata, trainer_state: dict[str, Any]) -> None:
        """Write the checkpoint. `trainer_state` may contain only tensors and plain Python values."""
        header = {"d2agri_format": CHECKPOINT_FORMAT_VERSION, "config": json.dumps(cfg), "learned": asdict(metadata)}
        # Serialize in memory, because `torch.save` reports a full disk as an obscure RuntimeError, not as an OSError.
        buffer = io.BytesIO()
        torch.save(header | trainer_state, buffer)
        with atomic_write(self.checkpoint_path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def read_checkpoint(self) -> tuple[CfgNode, ModelMetadata, dict[str, Any]]:
        """Read a checkpoint of any supported format version.

        Returns:
            The config, the model metadata, and the state for `Trainer.resume` with its tensors on the CPU.
        """
        try:
            checkpoint = torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
            upgrade_checkpoint(self.checkpoint_path, checkpoint)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError) as error:
            raise InputError(f"{self.checkpoint_path}: not a complete d2agri checkpoint.") from error
        stored_config = json.loads(checkpoint["config"])
        metadata = read_metadata(checkpoint["d2agri_format"], stored_config, checkpoint.get("learned"))
        return deserialize_config(stored_config), metadata, checkpoint
