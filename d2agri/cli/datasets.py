"""The commands that check, convert and generate labels."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from d2agri import workflows
from d2agri.cli import options
from d2agri.cli.options import parse_label_options
from d2agri.cli.terminal import print_json, print_result, print_tables, terminal_session
from d2agri.utils.progress import Progress

if TYPE_CHECKING:
    from d2agri.data.records import Dataset


def _log_notes(dataset: Dataset, progress: Progress) -> None:
    for line in dataset.warnings.format_lines():
        progress.log_message(line)


def run_check(
    dataset_path: options.DatasetPath,
    output_directory: Annotated[Path, Option("--out", help="The directory for the contact sheet.")] = Path(
        "d2agri-check"
    ),
    as_json: options.AsJson = False,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Summarize a labelled dataset, and warn of what would harm training."""
    with terminal_session():
        report = workflows.check(dataset_path, output_directory, parse_label_options(rename, drop, yolo_unturned))
    if as_json:
        print_json(report, indent=1)
        return

    image_counts = [f"{report['empty_photos']} empty"]
    image_counts += [f"{count} {split}" for split, count in report["splits"].items()]
    contact_sheet = report["contact_sheet"]
    print_result(f"{report['objects']} objects in {report['photos']} photos ({', '.join(image_counts)}).")
    print_tables({"Classes": report["classes"]})
    print_result("\n" + "\n".join(report["warnings"] or ["No warnings."]))
    print_result(f"Contact sheet of {contact_sheet['photos']} photos: {contact_sheet['path']}")


def run_convert(
    dataset_path: options.DatasetPath,
    label_format: options.LabelFormat,
    output_path: options.LabelOutputPath,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Write labels, or a predictions.json, in another format."""
    with terminal_session() as progress:
        label_options = parse_label_options(rename, drop, yolo_unturned)
        dataset = workflows.convert(dataset_path, label_format, output_path, label_options)
        _log_notes(dataset, progress)
    object_count = sum(len(sample.labels) for sample in dataset.samples)
    print_result(f"Wrote {object_count} objects in {len(dataset.samples)} photos to {output_path}")


def run_compose(
    dataset_path: Annotated[
        Path, Argument(metavar="DATA", help="Images of separate objects, in a directory for each class; or labels.")
    ],
    output_directory: options.OutputDirectory,
    scene_count: Annotated[int, Option("--scenes", help="The number of scenes.")] = 200,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Cut the objects out of a few images, and compose labelled training scenes from them."""
    with terminal_session() as progress:
        label_options = parse_label_options(rename, drop, yolo_unturned)
        sources, scenes = workflows.compose(dataset_path, output_directory, scene_count, seed, label_options, progress)
        _log_notes(sources, progress)
    class_counts = Counter(name for sample in sources.samples for name in sample.labels.names)
    class_summary = ", ".join(f"{count} {name}" for name, count in class_counts.items())
    object_count = sum(len(scene.labels) for scene in scenes)
    print_result(f"Found {class_summary} in {len(sources.samples)} photos.")
    print_result(f"Wrote {object_count} objects in {len(scenes)} scenes to {output_directory}")
    print_result(f"Check the outlines in {output_directory / 'contact_sheet.jpg'}")


def run_outline(
    dataset_path: options.DatasetPath,
    output_path: options.LabelOutputPath,
    label_format: options.LabelFormat = "labelme",
    prompt_model: options.PromptModel = None,
    device: options.Device = None,
    rename: options.Rename = None,
    drop: options.Drop = None,
    yolo_unturned: options.YoloUnturned = False,
) -> None:
    """Turn box labels into polygons, with Segment Anything."""
    with terminal_session() as progress:
        label_options = parse_label_options(rename, drop, yolo_unturned)
        dataset, box_count = workflows.outline(
            dataset_path, output_path, label_format, prompt_model, device, label_options, progress
        )
        _log_notes(dataset, progress)
    print_result(
        f"A model outlined {box_count} boxes in {len(dataset.samples)} photos. Check them: d2agri check {output_path}"
    )
