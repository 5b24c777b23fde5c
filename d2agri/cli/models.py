"""The commands that train, evaluate and export models."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from d2agri import workflows
from d2agri.cli import options
from d2agri.cli.options import parse_label_options
from d2agri.cli.terminal import print_json, print_result, print_tables, terminal_session

MODEL_HELP = (
    "pecan, rice, seedling, tomato or filter_bag; NAME/paper; a config file; or grains or another model to fine-tune. "
    "By default it is chosen from the labels."
)


def run_train(
    dataset_path: options.DatasetPath,
    output_directory: options.OutputDirectory,
    overrides: options.ConfigOverrides = None,
    validation_path: options.ValidationPath = None,
    model: Annotated[str | None, Option(help=MODEL_HELP)] = None,
    minutes: Annotated[float | None, Option(help="The time budget. By default 5 to 30, or 3 on a GPU.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the output directory's checkpoint.")] = False,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Train a model on labelled images."""
    start_time = time.monotonic()  # the time budget includes importing torch
    with terminal_session() as progress:
        from d2agri.reporting.metrics_page import format_metrics

        label_options = parse_label_options(rename, drop, yolo_unturned)
        metrics = workflows.train(
            dataset_path,
            output_directory,
            val=validation_path,
            model=model,
            minutes=minutes,
            resume=resume,
            settings=overrides or (),
            labels=label_options,
            progress=progress,
            started=start_time,
        )
    if metrics:  # only the main process has them
        print_result(f"{format_metrics(metrics)}.")
        print_result(f"Model: {output_directory / 'model.safetensors'}")
        print_result(f"Curves and worst photos: {output_directory / 'report.html'}")


def run_eval(
    model_path: options.ModelPath,
    dataset_path: options.DatasetPath,
    as_json: options.AsJson = False,
    output_directory: Annotated[
        Path | None, Option("--out", help="A directory for a page with precision-recall curves.")
    ] = None,
    job: Annotated[str | None, Option(help="Also score the grades of this job.")] = None,
    split: Annotated[str | None, Option(help="train, val, test or all. By default val, else test, else all.")] = None,
    min_score: options.MinScore = None,
    device: options.Device = None,
    exact: options.Exact = False,
    no_refine: options.NoRefine = False,
    dpi: Annotated[float | None, Option(help="A scanner's resolution.", rich_help_panel="Scale")] = None,
    mm_per_px: options.MmPerPx = None,
    reference: options.Reference = None,
    calibration_path: options.CalibrationPath = None,
    ignore_dpi: options.IgnoreDpi = False,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Evaluate a model against labels."""
    with terminal_session() as progress:
        from d2agri.calibration.factory import build_scale
        from d2agri.reporting.metrics_page import build_metric_tables, format_metrics

        metrics = workflows.evaluate(
            model_path,
            dataset_path,
            scale=build_scale(mm_per_px, reference, calibration_path, ignore_dpi, dpi),
            job=job,
            split=split,
            min_score=min_score,
            out=output_directory,
            device=device,
            labels=parse_label_options(rename, drop, yolo_unturned),
            progress=progress,
            exact=exact,
            refine=not no_refine,
        )
    if as_json:
        print_json(metrics, indent=1)
        return
    print_result(f"{format_metrics(metrics)} ({metrics['split']}).")
    print_tables(build_metric_tables(metrics))
    if metrics["reached_limit"]:
        print_result(f"\nThe detection limit was reached, and raised, for: {', '.join(metrics['reached_limit'])}")


def run_table(
    dataset_path: options.DatasetPath,
    output_directory: options.OutputDirectory,
    overrides: options.ConfigOverrides = None,
    paper: Annotated[
        str | None, Option(help="pecan, rice, seedling, tomato or filter_bag: its network, ablations and baseline.")
    ] = None,
    extra_models: Annotated[
        list[str] | None, Option("--model", help="An additional row, by name or config file. Can be repeated.")
    ] = None,
    validation_path: options.ValidationPath = None,
    minutes: Annotated[float | None, Option(help="For each run. By default the paper's whole schedule.")] = None,
    seed_count: Annotated[int, Option("--seeds", help="The number of runs for each row.")] = 3,
    resume: Annotated[bool, Option("--resume", help="Continue an existing table, or add seeds and rows.")] = False,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Train a paper's network, its ablations and a baseline, and compare them in a table."""
    with terminal_session() as progress:
        from d2agri.reporting.paper_table import to_markdown

        rows = workflows.table(
            dataset_path,
            output_directory,
            paper=paper,
            val=validation_path,
            minutes=minutes,
            seeds=seed_count,
            models=extra_models or (),
            resume=resume,
            settings=overrides or (),
            labels=parse_label_options(rename, drop, yolo_unturned),
            progress=progress,
        )
    print_result(to_markdown(rows))
    print_result(f"Table: {output_directory / 'table.md'} and {output_directory / 'table.csv'}")
    if any(row["seeds"] < seed_count for row in rows):
        raise Exit(1)


def run_export(
    model_path: options.ModelPath,
    output_path: Annotated[Path, Option("--out", help="The .onnx file to write.")],
    image_directory: Annotated[
        Path | None, Option("--photos", help="Your images, with or without labels, to compare AP and latency on.")
    ] = None,
    int8: Annotated[bool, Option("--int8", help="Quantize the convolutions, calibrated on --photos.")] = False,
) -> None:
    """Export a model to one verified ONNX file, which runs without torch."""
    with terminal_session() as progress:
        report = workflows.export(model_path, output_path, image_directory, int8, progress)
    detection_count = report["compared"]["many"]
    print_result(f"ONNX Runtime agrees with PyTorch on a blank photo, and on up to {detection_count} detections.")
    if detection_count < 2:
        print_result("The model detects almost nothing in the test photos. For a meaningful check, give --photos.")
    if report.get("versions"):
        _print_export_comparison(report["versions"], report["labelled"])
    print_result(f"Wrote {output_path} ({report['bytes'] / 1e6:.1f} MB).")


def _print_export_comparison(rows: list[dict[str, Any]], has_labels: bool) -> None:
    """Print a row for each version of the model, and how the last differs from the one before it."""
    title = "Against the labels" if has_labels else "Against the original's results"
    print_tables({title: rows})
    previous_row, last_row = rows[-2:]
    ap_change = last_row["AP"] - previous_row["AP"]
    speedup = previous_row["ms a photo"] / last_row["ms a photo"]
    print_result(f"\n{last_row['version']}: AP {ap_change:+.1f}, at {speedup:.1f} times the speed.")


def run_explain(
    model_path: options.ModelPath,
    image_paths: Annotated[list[Path], Argument(metavar="PHOTOS...", help="Images, or directories of them.")],
    output_directory: options.OutputDirectory,
    stage: Annotated[str, Option(help="The backbone stage: res3, res4 or res5.")] = "res3",
    device: options.Device = None,
) -> None:
    """Draw Grad-CAM heat maps of a backbone stage."""
    with terminal_session() as progress:
        workflows.explain(model_path, image_paths, output_directory, stage, device, progress)
    print_result(f"Overlays: {output_directory / 'overlays'}")


def run_demo(
    overrides: options.ConfigOverrides = None,
    output_directory: options.OutputDirectory = Path("demo"),
    minutes: Annotated[float, Option(help="The time budget for training.")] = 2.0,
) -> None:
    """Generate images of pecans, train on them, then measure and grade new ones."""
    with terminal_session() as progress:
        from d2agri.reporting.metrics_page import build_metric_tables, format_metrics

        metrics, summary = workflows.demo(output_directory, minutes, overrides or (), progress)
    tables = build_metric_tables(metrics)
    print_tables({title: rows for title, rows in tables.items() if title.startswith(("Errors", "Grades"))})
    print_result(f"\n{format_metrics(metrics)} that training never saw.")
    print_result(f"{summary['verdict']}.")
    print_result(f"Overlays: {output_directory / 'results/overlays'}")
    print_result(f"Report: {output_directory / 'results/report.html'}")
