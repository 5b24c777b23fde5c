"""Runs Python code in a child of a fork server that has imported torch and Detectron2, which takes seconds."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["d2agri.workflows.training", "d2agri.cli.main", "torch._dynamo"])


def _execute_script(script, arguments, environment, stdout_path):
    os.environ.update(environment)
    sys.argv = ["-c", *map(str, arguments)]
    if stdout_path is not None:
        with stdout_path.open("w") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
    exec(script, {"__name__": "__main__"})


@contextmanager
def start_script(script, arguments, environment=None, stdout_path=None):
    """Start the equivalent of `python -c script *arguments`, and yield its `multiprocessing.Process`.

    The process is killed on exit if it is still running.
    """
    process = _context.Process(target=_execute_script, args=(script, arguments, environment or {}, stdout_path))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
