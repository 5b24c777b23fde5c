"""Undo and redo."""

from dataclasses import dataclass, field
from typing import Literal

from d2agri.errors import InputError
from d2agri.pipeline.corrections import ImageCorrections

type Direction = Literal["undo", "redo"]


@dataclass
class EditHistory:
    """Snapshots of one image's corrections, kept in memory.

    Reading a snapshot and recording the step are separate, so that a failed save leaves the history unchanged.
    """

    undo_stack: list[ImageCorrections] = field(default_factory=list)
    redo_stack: list[ImageCorrections] = field(default_factory=list)

    def record_edit(self, previous_corrections: ImageCorrections) -> None:
        """Record that a new edit has replaced `previous_corrections`."""
        self.undo_stack.append(previous_corrections)
        self.redo_stack.clear()

    def peek_snapshot(self, direction: Direction) -> ImageCorrections:
        """Return the corrections that an undo or a redo would restore. Raises `InputError` if there are none."""
        source_stack, _ = self._get_stacks(direction)
        if not source_stack:
            raise InputError(f"There is nothing to {direction}.")
        return source_stack[-1]

    def record_step(self, direction: Direction, previous_corrections: ImageCorrections) -> None:
        """Record that the result of `peek_snapshot` has replaced `previous_corrections`."""
        source_stack, destination_stack = self._get_stacks(direction)
        source_stack.pop()
        destination_stack.append(previous_corrections)

    def _get_stacks(self, direction: Direction) -> tuple[list[ImageCorrections], list[ImageCorrections]]:
        """Return the source stack and the destination stack."""
        if direction == "undo":
            return self.undo_stack, self.redo_stack
        return self.redo_stack, self.undo_stack
