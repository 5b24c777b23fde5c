"""`d2agri compose`: a labeled dataset of copy-paste scenes, from a few images."""

from dataclasses import replace
from pathlib import Path

from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.records import Dataset, LabeledImage
from d2agri.data.synthetic.class_directories import label_class_directories
from d2agri.data.synthetic.dataset_writer import save_scenes
from d2agri.data.synthetic.instance_bank import InstanceBank
from d2agri.errors import InputError, NoLabelsError
from d2agri.io.images import write_image
from d2agri.reporting.overlays import draw_contact_sheet
from d2agri.utils.filesystem import to_absolute_path
from d2agri.utils.output_protection import stage_output_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress

CONTACT_SHEET_SCENE_COUNT = 6


def _read_source_dataset(data_path: Path, label_options: LabelOptions) -> Dataset:
    """Read the training images of a labeled dataset, or else label a directory of class subdirectories."""
    try:
        dataset = read_dataset(data_path, label_options)
    except NoLabelsError:
        if label_options.renames:
            raise InputError(
                f"--rename and --drop require labels, but {data_path} has none. Its subdirectories name the classes."
            ) from None
        return label_class_directories(data_path)
    for sample in dataset.select_splits("val", "test").samples:
        dataset.warnings.add("Validation and test images were skipped, to keep them out of training", sample.name)
    return dataset.select_splits(None, "train")


def compose(
    data: Path,
    out: Path,
    scenes: int = 200,
    seed: int = 0,
    labels: LabelOptions = DEFAULT_LABEL_OPTIONS,
    progress: Progress = NULL_PROGRESS,
) -> tuple[Dataset, list[LabeledImage]]:
    """Extract the instances of a few images, and paste them into labeled scenes.

    Args:
        data: a labeled dataset; or images of separated objects on a plain background, in one subdirectory per class.
        out: the output directory, which must not be inside `data`.
        scenes: the number of scenes; at least 2.
        seed: the random seed; at least 0.
        labels: options for reading the labels of `data`.
        progress: receives progress updates.

    Returns:
        The source images with the labels of the extracted instances, and the generated scenes.
    """
    if scenes < 2:
        raise InputError(f"--scenes must be at least 2, got {scenes}.")
    if seed < 0:
        raise InputError(f"--seed must be at least 0, got {seed}.")
    if to_absolute_path(out).is_relative_to(to_absolute_path(data)):
        raise InputError(f"{out} is inside {data}, so the scenes would be read as source images. Choose another --out.")

    source_dataset = _read_source_dataset(data, labels)
    if not source_dataset.samples:
        raise InputError(f"{data} contains no images to extract instances from.")
    instance_bank = InstanceBank.from_dataset(source_dataset)

    with stage_output_directory(out, "compose", source_dataset.files, ["annotations.json"]) as staging_directory:
        samples = save_scenes(staging_directory, instance_bank.generate_scene, scenes, seed, progress)
        contact_sheet = draw_contact_sheet(samples[:CONTACT_SHEET_SCENE_COUNT] + source_dataset.samples)
        write_image(staging_directory / "contact_sheet.jpg", contact_sheet)
    return source_dataset, [replace(sample, image_source=out / sample.name) for sample in samples]
