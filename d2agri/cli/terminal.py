"""Terminal output. Results go to standard output; progress and errors go to standard error."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from rich import box
from rich import progress as rich_progress
from rich.console import Console
from rich.table import Table

from d2agri.errors import InputError
from d2agri.utils.progress import Progress

LOG_INTERVAL_SECONDS = 20
INTERRUPT_EXIT_CODE = 130
INSTALL_HINT = (
    'This needs torch and Detectron2. In the checkout, run `make install`; or, with Detectron2, pip install ".[train]".'
)
# The packages that the light install lacks.
TRAINING_PACKAGES = {
    "captum",
    "detectron2",
    "fvcore",
    "onnx",
    "onnxscript",
    "safetensors",
    "tensorboard",
    "timm",
    "torch",
    "torchvision",
}


def _create_console(stderr: bool) -> Console:
    # Markup is off, because class and file names are the user's text.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class TerminalProgress(Progress):
    """Shows progress bars on a terminal, and otherwise logs a line every `LOG_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self.console = _create_console(stderr=True)
        self._progress_bars = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeRemainingColumn(),
            rich_progress.TextColumn("{task.fields[status]}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
        )
        self._task_ids: dict[str, rich_progress.TaskID] = {}
        self._last_log_time = time.monotonic()

    def log_message(self, text: str) -> None:
        self.console.print(text)

    def update(self, task: str, fraction: float | None, status: str = "") -> None:
        if task not in self._task_ids:
            total = None if fraction is None else 1
            self._task_ids[task] = self._progress_bars.add_task(task, total=total, status=status)
        self._progress_bars.update(self._task_ids[task], completed=fraction, status=status)

        if fraction == 1:
            self._progress_bars.remove_task(self._task_ids.pop(task))
        elif self.console.is_terminal:
            self._progress_bars.start()
        elif time.monotonic() > self._last_log_time + LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            remaining_seconds = self._progress_bars.tasks[-1].time_remaining
            estimate = f" ({fraction:.0%}, {remaining_seconds:.0f} s left)" if remaining_seconds else ""
            self.log_message(f"{task}: {status}{estimate}")

    def close(self) -> None:
        if self.console.is_terminal:
            self._progress_bars.stop()


@contextmanager
def terminal_session() -> Iterator[TerminalProgress]:
    """Yield the progress display of a command, and turn its expected errors into one line and an exit status."""
    progress = TerminalProgress()
    try:
        with closing(progress):
            yield progress
    except InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        notes = getattr(error, "__notes__", [])
        sys.exit(" ".join(["Error:", reason, *notes]))
    except MemoryError:
        sys.exit("Error: out of memory. Use smaller photos, or fewer at a time.")
    except ModuleNotFoundError as error:
        package_name = (error.name or "").partition(".")[0]
        if package_name not in TRAINING_PACKAGES:
            raise
        sys.exit(f"Error: {INSTALL_HINT}")
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ["Nothing was written."])
        progress.log_message(" ".join(["Stopped.", *notes]))
        sys.exit(INTERRUPT_EXIT_CODE)


def print_result(text: str) -> None:
    """Print `text` literally to standard output."""
    _create_console(stderr=False).print(text)


def print_json(value: Any, indent: int | None = None) -> None:
    """Print `value` as ASCII JSON, which survives any encoding of the pipe."""
    print(json.dumps(value, indent=indent, allow_nan=False), flush=True)


def print_tables(tables: dict[str, list[dict[str, Any]]]) -> None:
    """Print each non-empty table under its title. A row maps column names to values."""
    from d2agri.reporting.pages import format_value

    for title, rows in tables.items():
        if not rows:
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for column_index, column_name in enumerate(rows[0]):
            table.add_column(column_name, justify="right" if column_index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(format_value, row.values()))
        print_result(f"\n{title}")
        _create_console(stderr=False).print(table, soft_wrap=False)
