"""`d2agri check`: statistics, warnings and a contact sheet for a dataset."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.records import Dataset, LabeledImage
from d2agri.data.validation import find_dataset_warnings
from d2agri.io.images import write_image
from d2agri.reporting.overlays import draw_contact_sheet
from d2agri.structures.boxes import compute_box_areas
from d2agri.utils.output_protection import stage_output_directory

CONTACT_SHEET_FILENAME = "contact_sheet.jpg"
MAX_CONTACT_SHEET_IMAGES = 48
# The number of tiles that are reserved for images without warnings.
MIN_UNFLAGGED_IMAGES = 12
QUANTILE_BY_COLUMN = {"smallest_px": 0, "median_px": 0.5, "largest_px": 1}


def check(data: Path, out: Path, labels: LabelOptions = DEFAULT_LABEL_OPTIONS) -> dict[str, Any]:
    """Read and validate a dataset, and draw a contact sheet of its labels.

    Args:
        data: a dataset directory, or one JSON label file.
        out: the output directory for the contact sheet.
        labels: options for reading `data`.

    Returns:
        The report that `d2agri check --json` prints: counts, statistics per class, the warnings as lines
        (`warnings`) and as locations by message (`findings`), and the path of the contact sheet.
    """
    dataset = read_dataset(data, labels)
    samples = dataset.samples
    validation_warnings = find_dataset_warnings(dataset)
    locations_by_message = {**dataset.warnings.locations_by_message, **validation_warnings.locations_by_message}

    flagged_names = {location for locations in locations_by_message.values() for location in locations}
    sheet_samples = _select_contact_sheet_samples(samples, flagged_names)
    with stage_output_directory(out, "check") as staging_directory:
        write_image(staging_directory / CONTACT_SHEET_FILENAME, draw_contact_sheet(sheet_samples))

    return {
        "photos": len(samples),
        "empty_photos": sum(len(sample.labels) == 0 for sample in samples),
        "objects": sum(len(sample.labels) for sample in samples),
        "splits": dict(Counter(sample.split for sample in samples if sample.split)),
        "classes": _compute_class_statistics(dataset),
        "warnings": dataset.warnings.format_lines() + validation_warnings.format_lines(),
        "findings": locations_by_message,
        "contact_sheet": {"path": str(out / CONTACT_SHEET_FILENAME), "photos": len(sheet_samples)},
    }


def _compute_class_statistics(dataset: Dataset) -> list[dict[str, Any]]:
    """Return one row per class. The size of an instance is the square root of its box area, in pixels."""
    labels_by_image = [sample.labels for sample in dataset.samples]
    classes = np.concatenate([labels.classes for labels in labels_by_image])
    sizes = np.concatenate([compute_box_areas(labels.boxes) for labels in labels_by_image]) ** 0.5
    has_mask = np.array([mask is not None for labels in labels_by_image for mask in labels.masks], bool)
    image_counts: Counter[int] = Counter()
    for labels in labels_by_image:
        image_counts.update(set(labels.classes.tolist()))

    rows = []
    for class_index, class_name in enumerate(dataset.class_names):
        is_in_class = classes == class_index
        class_sizes = sizes[is_in_class]
        row: dict[str, Any] = {
            "class": class_name,
            "objects": len(class_sizes),
            "outlined": int(has_mask[is_in_class].sum()),
            "photos": image_counts[class_index],
        }
        for column, quantile in QUANTILE_BY_COLUMN.items():
            row[column] = float(np.quantile(class_sizes, quantile).round(1)) if len(class_sizes) else None
        rows.append(row)
    return rows


def _select_contact_sheet_samples(samples: list[LabeledImage], flagged_names: set[str]) -> list[LabeledImage]:
    """Return the samples in `flagged_names`, followed by evenly spaced other samples."""
    flagged_samples = [sample for sample in samples if sample.name in flagged_names]
    unflagged_samples = [sample for sample in samples if sample.name not in flagged_names]
    available_tile_count = max(MAX_CONTACT_SHEET_IMAGES - len(flagged_samples), MIN_UNFLAGGED_IMAGES)
    unflagged_count = min(available_tile_count, len(unflagged_samples))

    selected_samples = flagged_samples[: MAX_CONTACT_SHEET_IMAGES - unflagged_count]
    for tile_index in range(unflagged_count):
        selected_samples.append(unflagged_samples[tile_index * len(unflagged_samples) // unflagged_count])
    return selected_samples
