"""The commands that count, measure and grade objects."""

import os
import select
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from d2agri import workflows
from d2agri.cli import options
from d2agri.cli.options import parse_label_options
from d2agri.cli.terminal import print_json, print_result, terminal_session
from d2agri.errors import InputError
from d2agri.utils.progress import Progress


def _print_summary(summary: dict[str, Any], output_directory: Path, progress: Progress, stream: bool) -> None:
    """Print a run's notes and verdict, and raise InputError if an input could not be read."""
    for note in summary["notes"]:
        progress.log_message(note)
    # With --stream, standard output holds only JSON lines.
    print_line = progress.log_message if stream else print_result
    print_line(f"{summary['verdict']}.")
    print_line(f"Report: {output_directory / 'report.html'}")
    print_line(f"Workbook: {output_directory / 'results.xlsx'}")
    failed_count = len(summary["failed"])
    if failed_count:
        raise InputError(f"{failed_count} of {summary['photos']} inputs could not be read; the rest are done.")


def run_predict(
    model_path: options.ModelPath,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Images, videos, directories, camera:0, or rtsp://HOST/PATH.")
    ],
    output_directory: options.OutputDirectory,
    job: options.JobName = "count",
    min_score: options.MinScore = None,
    device: options.Device = None,
    one_setup: options.OneSetup = False,
    exact: options.Exact = False,
    no_refine: options.NoRefine = False,
    resume: Annotated[bool, Option("--resume", help="Keep the results so far, and process the other inputs.")] = False,
    stream: options.Stream = False,
    sample_table_path: options.SampleTablePath = None,
    dpi: options.Dpi = None,
    sheet: options.Sheet = False,
    mm_per_px: options.MmPerPx = None,
    reference: options.Reference = None,
    calibration_path: options.CalibrationPath = None,
    ignore_dpi: options.IgnoreDpi = False,
    camera_resolution: options.CameraResolution = None,
    camera_fps: options.CameraFps = None,
) -> None:
    """Detect, measure and grade the objects in images or video."""
    with terminal_session() as progress:
        from d2agri.calibration.factory import build_scale

        summary = workflows.predict(
            model_path,
            inputs,
            output_directory,
            job=job,
            scale=build_scale(mm_per_px, reference, calibration_path, ignore_dpi, dpi, sheet),
            min_score=min_score,
            device=device,
            progress=progress,
            on_decision=print_json if stream else None,
            exact=exact,
            samples=sample_table_path,
            resume=resume,
            one_setup=one_setup,
            refine=not no_refine,
            camera_resolution=camera_resolution,
            camera_fps=camera_fps,
        )
        if summary:  # only the main process has it
            _print_summary(summary, output_directory, progress, stream)


def run_measure(
    dataset_path: options.DatasetPath,
    output_directory: options.OutputDirectory,
    job: options.JobName = "count",
    stream: options.Stream = False,
    sample_table_path: options.SampleTablePath = None,
    dpi: options.Dpi = None,
    sheet: options.Sheet = False,
    mm_per_px: options.MmPerPx = None,
    reference: options.Reference = None,
    calibration_path: options.CalibrationPath = None,
    ignore_dpi: options.IgnoreDpi = False,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Write the outputs of predict from labels, such as corrected predictions."""
    with terminal_session() as progress:
        from d2agri.calibration.factory import build_scale

        summary = workflows.measure(
            dataset_path,
            output_directory,
            job=job,
            scale=build_scale(mm_per_px, reference, calibration_path, ignore_dpi, dpi, sheet),
            labels=parse_label_options(rename, drop, yolo_unturned),
            progress=progress,
            on_decision=print_json if stream else None,
            samples=sample_table_path,
        )
        _print_summary(summary, output_directory, progress, stream)


def run_review(
    directory: Annotated[Path, Argument(metavar="DIR", help="An output directory, or a directory of images.")],
    port: Annotated[int, Option(help="0 selects a free port.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
    prompt_model: options.PromptModel = None,
) -> None:
    """Check and correct results in a local page, and train on the corrections."""
    with terminal_session() as progress:
        from d2agri.review.server import run_review_server

        run_review_server(directory, port, browser, prompt_model, progress)


def _print_log_line(line: bytes) -> None:
    """Bypass `sys.stdout`: a thread that blocks while it holds that object's lock would abort the exit."""
    with open(sys.stdout.fileno(), "wb", closefd=False) as file:
        file.write(line + b"\n")


def _is_stderr_writable() -> bool:
    """False if standard error is a full pipe, such as the one that it shares with an unread standard output."""
    _, writable_files, _ = select.select([], [sys.stderr], [], 0)
    return bool(writable_files)


def run_serve(
    model_path: options.ModelPath,
    output_directory: Annotated[Path, Option("--out", help="The directory for the log.")],
    job: options.JobName = "count",
    port: Annotated[int, Option(help="0 selects a free port.")] = 8000,
    host: Annotated[str, Option(help="An address other than loopback needs a secret in D2AGRI_TOKEN.")] = "127.0.0.1",
    watch: Annotated[
        str | None, Option(help="Also inspect new images in this directory, or camera:0 or rtsp://HOST/PATH.")
    ] = None,
    stream: Annotated[bool, Option("--stream", help="Print each line of the log.")] = False,
    view_timeout: Annotated[float, Option(help="With several views, the seconds to wait for the next one.")] = 10,
    camera_resolution: options.CameraResolution = None,
    camera_fps: options.CameraFps = None,
    min_score: options.MinScore = None,
    device: options.Device = None,
    exact: options.Exact = False,
    no_refine: options.NoRefine = False,
    one_setup: options.OneSetup = False,
    dpi: options.Dpi = None,
    sheet: options.Sheet = False,
    mm_per_px: options.MmPerPx = None,
    reference: options.Reference = None,
    calibration_path: options.CalibrationPath = None,
    ignore_dpi: options.IgnoreDpi = False,
) -> None:
    """Inspect images over HTTP, and log every response."""
    with terminal_session() as progress:
        from d2agri.calibration.factory import build_scale
        from d2agri.pipeline.inspector import Inspector
        from d2agri.service.middleware import TOKEN_VARIABLE

        inspector = Inspector(
            model_path,
            job,
            scale=build_scale(mm_per_px, reference, calibration_path, ignore_dpi, dpi, sheet),
            device=device,
            min_score=min_score,
            exact=exact,
            one_setup=one_setup,
            refine=not no_refine,
        )
        token = os.environ.get(TOKEN_VARIABLE)
        last_printed_frame = workflows.serve(
            inspector,
            output_directory,
            port,
            host,
            token,
            watch,
            progress,
            on_line=_print_log_line if stream else None,
            view_timeout=view_timeout,
            camera_resolution=camera_resolution,
            camera_fps=camera_fps,
        )
        if last_printed_frame is not None and _is_stderr_writable():
            progress.log_message(
                f"Standard output was not read. The lines after frame {last_printed_frame} are only in the log."
            )


def print_job_settings(
    job_name: Annotated[str, Argument(metavar="NAME", help="count, pecan, rice, seedling, tomato or filter_bag.")],
) -> None:
    """Print a job's settings, to save, edit and pass as --job FILE."""
    with terminal_session():
        from d2agri.jobs import format_job_settings

        print(format_job_settings(job_name), end="")
