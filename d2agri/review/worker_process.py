"""A background process for CPU-bound work, which would otherwise delay the server's responses."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

NICE_INCREMENT = 10


def _exit_with_parent() -> None:
    parent_process = multiprocessing.parent_process()
    assert parent_process is not None
    parent_process.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _run_target(target: Callable[..., None], connection: Connection, *arguments: Any) -> None:
    # In its own process group, the worker does not receive Ctrl-C. The parent decides which work to finish first.
    os.setpgid(0, 0)
    os.nice(NICE_INCREMENT)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    target(connection, *arguments)


class WorkerProcess:
    """Runs `target(connection, *arguments)` in a spawned, low-priority process that never outlives its parent.

    Attributes:
        connection: the parent's end of the pipe to `target`. It raises `EOFError` or `OSError` once the worker exits.
    """

    def __init__(self, target: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, worker_connection = context.Pipe()
        self._process = context.Process(target=_run_target, args=(target, worker_connection, *arguments))
        self._process.start()
        worker_connection.close()

    def kill(self) -> None:
        """Kill the process, and wait until it has exited."""
        self._process.kill()
        self._process.join()
