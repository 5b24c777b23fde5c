"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from d2agri.errors import InputError

if TYPE_CHECKING:
    from d2agri.data.dataset import LabelOptions

DatasetPath = Annotated[
    Path,
    Argument(metavar="DATA", help="A directory of images with Labelme, COCO, VOC or YOLO labels, or label images."),
]
ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="A model.safetensors, its run directory, an exported .onnx, or grains.")
]
ConfigOverrides = Annotated[list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config overrides.")]
OutputDirectory = Annotated[Path, Option("--out", help="The output directory.")]
AsJson = Annotated[bool, Option("--json", help="Print all results as JSON.")]
ValidationPath = Annotated[Path | None, Option("--val", help="The validation set, instead of a split of DATA.")]

# Inference
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Exact = Annotated[bool, Option("--exact", help="Compute in fp32: slower, but the same on every processor.")]
MinScore = Annotated[float | None, Option(help="The score threshold, instead of the model's own.")]
NoRefine = Annotated[bool, Option("--no-refine", help="Keep the network's masks, without contour refinement.")]
OneSetup = Annotated[
    bool, Option("--one-setup", help="All images share one magnification, so reuse the network's input scale.")
]
PromptModel = Annotated[
    str | None, Option(help="A SAM 2.1 model's name or directory, instead of facebook/sam2.1-hiera-tiny.")
]

# Cameras
CameraResolution = Annotated[
    str | None, Option(metavar="WIDTHxHEIGHT", help="The resolution to request.", rich_help_panel="Camera")
]
CameraFps = Annotated[float | None, Option(help="The frames per second to request.", rich_help_panel="Camera")]

# Jobs
JobName = Annotated[
    str, Option("--job", help="count, pecan, rice, seedling, tomato, filter_bag, or a file from `d2agri job`.")
]
Stream = Annotated[bool, Option("--stream", help="Print the pecan job's decisions as JSON lines, as they are made.")]
SampleTablePath = Annotated[
    Path | None, Option("--samples", help="A CSV or Excel table with a sample column; photo and weight_g are optional.")
]

# Scale
Dpi = Annotated[
    str | None,
    Option(metavar="N|file", help="A scanner's resolution, or file for each scan's tag.", rich_help_panel="Scale"),
]
Sheet = Annotated[
    bool, Option("--sheet", help="The objects lie on a page from `d2agri sheet`.", rich_help_panel="Scale")
]
MmPerPx = Annotated[float | None, Option(help="The size of a pixel in millimetres.", rich_help_panel="Scale")]
Reference = Annotated[
    str | None,
    Option(metavar="CLASS=MM", help="A disc of known diameter, or a ruler of known length.", rich_help_panel="Scale"),
]
CalibrationPath = Annotated[
    Path | None, Option("--calibration", help="A file from `d2agri calibrate`.", rich_help_panel="Scale")
]
IgnoreDpi = Annotated[
    bool,
    Option("--ignore-dpi", help="Use the given scale even where a file's tags contradict it.", rich_help_panel="Scale"),
]

# Labels
Rename = Annotated[
    list[str] | None,
    Option(metavar="OLD=NEW", help="Rename a class, or merge it into another.", rich_help_panel="Labels"),
]
Drop = Annotated[list[str] | None, Option(metavar="CLASS", help="Exclude a class.", rich_help_panel="Labels")]
YoloUnturned = Annotated[
    bool, Option("--yolo-unturned", help="YOLO labels were drawn without the EXIF rotation.", rich_help_panel="Labels")
]
LabelFormat = Annotated[str, Option("--to", help="coco, labelme or yolo.")]
LabelOutputPath = Annotated[Path, Option("--out", help="A JSON file for coco, otherwise a directory.")]


def parse_label_options(rename: list[str] | None, drop: list[str] | None, yolo_unturned: bool) -> LabelOptions:
    """Combine the values of `--rename`, `--drop` and `--yolo-unturned`."""
    from d2agri.data.dataset import LabelOptions

    new_names: dict[str, str | None] = {class_name.strip(): None for class_name in drop or ()}
    for assignment in rename or ():
        old_name, _, new_name = assignment.rpartition("=")
        if not old_name.strip() or not new_name.strip():
            raise InputError(f"--rename must have the form OLD=NEW, got {assignment!r}.")
        new_names[old_name.strip()] = new_name.strip()
    return LabelOptions(new_names, yolo_unturned)
