"""The entry point of the `d2agri` command.

Each command imports its workflow only when it runs, so that `--help` and the torch-free commands start quickly.
"""

import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from d2agri.cli import calibration, datasets, inspection, models
from d2agri.cli.terminal import print_result

# Importing torch creates about a million objects, which the default threshold would make the collector scan repeatedly.
GC_THRESHOLD = 200_000
USAGE_ERROR_EXIT_CODE = 2

COMMANDS: dict[str, Callable[..., None]] = {
    "predict": inspection.run_predict,
    "measure": inspection.run_measure,
    "review": inspection.run_review,
    "serve": inspection.run_serve,
    "job": inspection.print_job_settings,
    "check": datasets.run_check,
    "convert": datasets.run_convert,
    "compose": datasets.run_compose,
    "outline": datasets.run_outline,
    "train": models.run_train,
    "eval": models.run_eval,
    "table": models.run_table,
    "export": models.run_export,
    "explain": models.run_explain,
    "demo": models.run_demo,
    "calibrate": calibration.run_calibrate,
    "sheet": calibration.run_sheet,
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command_name, command_function in COMMANDS.items():
    app.command(command_name)(command_function)


def _print_version(is_requested: bool) -> None:
    if not is_requested:
        return
    from d2agri.workflows.environment import collect_environment_info

    for component, status in collect_environment_info().items():
        print_result(f"{component}: {status}")
    raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version, the kernels and the devices.")
    ] = False,
) -> None:
    """Counts, millimetres and grades from photos."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    gc.set_threshold(GC_THRESHOLD)
    # A file or class name that the terminal's encoding cannot represent must not abort the command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as error:
        print(f"Error: {error.format_message()} See d2agri --help.", file=sys.stderr)
        sys.exit(USAGE_ERROR_EXIT_CODE)
