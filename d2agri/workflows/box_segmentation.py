"""`d2agri outline`: adds masks to box labels, with a promptable segmentation model."""

from dataclasses import replace
from pathlib import Path

from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.records import Dataset, DatasetWarnings, LabeledImage
from d2agri.inference.mask_refinement import refine_mask
from d2agri.inference.prompts import PromptSegmenter
from d2agri.io.images import read_image
from d2agri.structures.boxes import compute_box_sizes
from d2agri.utils.output_protection import validate_empty_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress
from d2agri.workflows.conversion import validate_output_format, write_labels

# The side length of a prompt window, relative to the longer side of a box in it. At a higher ratio, the object would
# span fewer than a dozen cells of the model's mask.
WINDOW_TO_BOX_RATIO = 20


def outline(
    data: Path,
    out: Path,
    to: str = "labelme",
    model: str | None = None,
    device: str | None = None,
    labels: LabelOptions = DEFAULT_LABEL_OPTIONS,
    progress: Progress = NULL_PROGRESS,
) -> tuple[Dataset, int]:
    """Predict a mask for each instance that has only a box, and write the dataset as `convert` does.

    Args:
        data: a dataset directory, or one JSON label file.
        out: the output path, which must be new or an empty directory.
        to: the output format: "coco", "labelme" or "yolo".
        model: the name or directory of a SAM 2.1 model, instead of the default one.
        device: the torch device. By default it is selected automatically.
        labels: options for reading `data`.
        progress: receives an update after each image.

    Returns:
        The dataset that was written, and the number of boxes that received a mask.
    """
    dataset = read_dataset(data, labels)
    segmenter = PromptSegmenter(model, device)
    # The output is validated before segmentation, which takes minutes.
    validate_output_format(to)
    validate_empty_directory(out)

    samples = []
    for sample in dataset.samples:
        samples.append(_segment_boxes(sample, segmenter, dataset.warnings))
        progress.update("Images", len(samples) / len(dataset.samples), sample.name)
    segmented_dataset = replace(dataset, samples=samples)
    write_labels(segmented_dataset, to, out)
    return segmented_dataset, _count_missing_masks(dataset) - _count_missing_masks(segmented_dataset)


def _count_missing_masks(dataset: Dataset) -> int:
    return sum(sample.labels.masks.count(None) for sample in dataset.samples)


def _segment_boxes(sample: LabeledImage, segmenter: PromptSegmenter, warnings: DatasetWarnings) -> LabeledImage:
    """Return `sample` with a predicted mask, and that mask's box, for each instance that has only a box."""
    labels = sample.labels
    pending_indices = [index for index, mask in enumerate(labels.masks) if mask is None]
    if not pending_indices:
        return sample

    image = read_image(sample.image_source)
    masks = list(labels.masks)
    boxes = labels.boxes.copy()
    window_sizes = WINDOW_TO_BOX_RATIO * compute_box_sizes(labels.boxes).max(axis=1)
    # The smallest pending box determines each window, whose embedding is reused for all other boxes inside it.
    pending_indices.sort(key=lambda index: window_sizes[index])
    while pending_indices:
        smallest_index, *other_indices = pending_indices
        window = segmenter.prepare_window(
            sample.name, image, labels.boxes[smallest_index], window_sizes[smallest_index]
        )
        contained_indices = [index for index in other_indices if window.contains_box(labels.boxes[index])]
        for index in [smallest_index, *contained_indices]:
            pending_indices.remove(index)
            mask = segmenter.predict_mask(window, labels.boxes[index])
            if mask is None:
                warnings.add("No mask was found for these boxes, which are unchanged", sample.name)
                continue
            refined_mask = refine_mask(image, mask)
            masks[index] = refined_mask
            boxes[index] = refined_mask.box
    return replace(sample, labels=replace(labels, masks=masks, boxes=boxes))
