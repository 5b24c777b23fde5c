"""`d2agri convert`: writes a dataset in another label format."""

from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath

from d2agri.data.dataset import DEFAULT_LABEL_OPTIONS, LabelOptions, read_dataset
from d2agri.data.directory_index import IMAGE_DIRECTORY_NAMES, infer_split
from d2agri.data.formats.coco import COCO_DESCRIPTION, to_coco
from d2agri.data.formats.labelme import to_labelme
from d2agri.data.formats.polygons import mask_to_polygons
from d2agri.data.formats.yolo import to_yolo
from d2agri.data.records import Dataset, DatasetWarnings, LabeledImage
from d2agri.errors import InputError
from d2agri.io.image_metadata import DEFAULT_ORIENTATION
from d2agri.io.images import EmbeddedImage, ImageSource, probe_image, read_image, write_image
from d2agri.utils.filesystem import atomic_write, to_json, write_text
from d2agri.utils.output_protection import stage_output_directory, validate_not_exists, validate_not_inputs

OUTPUT_FORMATS = ("coco", "labelme", "yolo")
# A COCO file from d2agri has `COCO_DESCRIPTION` within this many bytes of its start.
COCO_HEADER_BYTES = 100


def convert(data: Path, to: str, out: Path, labels: LabelOptions = DEFAULT_LABEL_OPTIONS) -> Dataset:
    """Read a dataset, and write it in another label format.

    Args:
        data: a dataset directory, or one JSON label file.
        to: the output format: "coco", "labelme" or "yolo".
        out: the output path. See `write_labels`.
        labels: options for reading `data`.

    Returns:
        The dataset that was read. Its `warnings` include what the output format cannot represent.
    """
    validate_output_format(to)
    dataset = read_dataset(data, labels)
    write_labels(dataset, to, out)
    return dataset


def validate_output_format(output_format: str) -> None:
    """Raise `InputError` unless `output_format` is in `OUTPUT_FORMATS`."""
    if output_format not in OUTPUT_FORMATS:
        raise InputError(f"--to must be coco, labelme or yolo, got {output_format!r}.")


def write_labels(dataset: Dataset, output_format: str, output_path: Path) -> None:
    """Write `dataset`, and add to its `warnings` what the format cannot represent.

    Args:
        output_format: one of `OUTPUT_FORMATS`. COCO is one file that refers to the original images. Labelme and YOLO
            are directories with copies of the images.
        output_path: the output directory or, for COCO, optionally the path of the JSON file.

    Raises:
        InputError: an input file, or a file that d2agri did not write, would be overwritten.
    """
    if output_format == "coco":
        _write_coco(dataset, output_path)
        return

    with stage_output_directory(output_path, "convert", dataset.files) as staging_directory:
        if output_format == "labelme":
            _write_labelme(dataset, staging_directory)
        else:
            _write_yolo(dataset, staging_directory)
    for sample in dataset.samples:
        if len(sample.crowds):
            dataset.warnings.add(f"Crowd regions were omitted, as {output_format} does not support them", sample.name)


def _write_coco(dataset: Dataset, output_path: Path) -> None:
    json_path = output_path if output_path.suffix.lower() == ".json" else output_path / "annotations.json"
    validate_not_inputs([json_path], dataset.files)
    if not _is_replaceable_coco_file(json_path):
        validate_not_exists(json_path)

    # COCO cannot embed images, so embedded ones are extracted to a directory beside the file.
    image_directory = json_path.with_name(f"{json_path.stem}_photos")
    samples = []
    for sample in dataset.samples:
        if isinstance(sample.image_source, EmbeddedImage):
            image_path = image_directory / sample.name
            with atomic_write(image_path) as temporary_path:
                temporary_path.write_bytes(sample.image_source.content)
            sample = replace(sample, image_source=image_path)
        samples.append(sample)
    write_text(json_path, to_json(to_coco(samples, dataset.class_names, json_path.parent)))


def _is_replaceable_coco_file(path: Path) -> bool:
    """Return whether `path` is an empty file, or a COCO file that d2agri wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(COCO_HEADER_BYTES)
    return not header or COCO_DESCRIPTION.encode() in header


def _write_labelme(dataset: Dataset, directory: Path) -> None:
    for sample, relative_path in zip(dataset.samples, _assign_image_paths(dataset), strict=True):
        image_path = directory / relative_path
        write_image(image_path, sample.image_source.read_bytes())
        content = to_labelme(sample, image_path.name)
        _write_staged_text(image_path.with_suffix(".json"), to_json(content, indent=1))


def _write_yolo(dataset: Dataset, directory: Path) -> None:
    as_polygons = any(any(sample.labels.masks) for sample in dataset.samples)
    for sample, relative_path in zip(dataset.samples, _assign_image_paths(dataset), strict=True):
        _write_upright_image(directory / "images" / relative_path, sample.image_source)
        label_path = directory / "labels" / relative_path.with_suffix(".txt")
        _write_staged_text(label_path, to_yolo(sample.labels, as_polygons))
        if as_polygons:
            _add_yolo_polygon_warnings(sample, dataset.warnings)
    _write_staged_text(directory / "data.yaml", _format_yolo_config(dataset))


def _write_upright_image(path: Path, source: ImageSource) -> None:
    """Copy `source` to `path` or, if it has an EXIF orientation, write its upright pixels as PNG.

    YOLO tools disagree on whether coordinates refer to the stored or the upright image.
    """
    if probe_image(source).orientation == DEFAULT_ORIENTATION:
        write_image(path, source.read_bytes())
    else:
        write_image(path.with_suffix(".png"), read_image(source))


def _add_yolo_polygon_warnings(sample: LabeledImage, warnings: DatasetWarnings) -> None:
    for mask in sample.labels.masks:
        if mask is None:
            warnings.add("Boxes were written as polygons, as YOLO cannot mix the two", sample.name)
        elif mask.area:
            _, has_holes = mask_to_polygons(mask)
            if has_holes:
                warnings.add("Holes in masks were filled, as YOLO does not support them", sample.name)


def _format_yolo_config(dataset: Dataset) -> str:
    """Return the content of data.yaml. YOLO trainers require `train` and `val`, so both have defaults."""
    import yaml  # PyYAML quotes class names such as `no`, which YAML 1.1 readers would load as booleans.

    directory_by_split = {sample.split: f"images/{sample.split}" for sample in dataset.samples if sample.split}
    directory_by_split.setdefault("train", "images")
    directory_by_split.setdefault("val", directory_by_split["train"])
    config = {**directory_by_split, "names": dict(enumerate(dataset.class_names))}
    return yaml.safe_dump(config, allow_unicode=True)


def _assign_image_paths(dataset: Dataset) -> list[PurePosixPath]:
    """Return each image's relative output path, below the directory of its split.

    The paths are unique even without their suffixes and ignoring case, so that their label files are distinct.
    """
    paths = []
    for sample in dataset.samples:
        *directory_names, file_name = PurePosixPath(sample.name).parts
        custom_names = [name for name in directory_names if not _is_layout_directory(name)]
        paths.append(PurePosixPath(sample.split or "", *custom_names, file_name))

    keys = [str(path.with_suffix("")).casefold() for path in paths]
    key_counts = Counter(keys)
    unique_paths = []
    for sample_number, (path, key) in enumerate(zip(paths, keys, strict=True), 1):
        if key_counts[key] > 1:
            path = path.with_stem(f"{path.stem}_{sample_number}")
        unique_paths.append(path)
    return unique_paths


def _is_layout_directory(name: str) -> bool:
    """Return whether `name` belongs to the directory layout of the input format, like "images" or "train2017"."""
    return name in IMAGE_DIRECTORY_NAMES or infer_split([name]) is not None


def _write_staged_text(path: Path, text: str) -> None:
    """Write a file in the staging directory, where it need not be atomic. Undecodable file names are escaped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="backslashreplace"))
