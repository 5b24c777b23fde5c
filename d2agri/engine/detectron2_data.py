"""Adapters between d2agri's datasets and Detectron2's `DatasetCatalog` and `COCOEvaluator`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.structures import BoxMode
from torch.utils.data import DataLoader

from d2agri.data.annotation_loading import record_to_sample
from d2agri.data.dataset import read_dataset
from d2agri.data.formats.coco import read_shape, to_coco
from d2agri.data.records import AnnotationRecord, Dataset, DatasetWarnings, LabeledImage
from d2agri.errors import InputError
from d2agri.evaluation.metrics import has_mask_labels
from d2agri.inference.backends.base import Backend
from d2agri.inference.postprocess_config import PostprocessConfig
from d2agri.inference.predictor import Predictor
from d2agri.interop import to_instances
from d2agri.io.images import read_image
from d2agri.utils import distributed
from d2agri.utils.filesystem import to_json, write_text


def read_datasets(names: Sequence[str]) -> Dataset:
    """Read several datasets, and concatenate them.

    Args:
        names: the entries of `DATASETS.TRAIN` or `DATASETS.TEST`, each a registered name or a directory.

    Returns:
        One dataset with the union of their classes.
    """
    datasets = [_read_registered_dataset(name) if name in DatasetCatalog else read_dataset(name) for name in names]
    class_names = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.class_names))
    samples = []
    warnings = DatasetWarnings()
    for dataset in datasets:
        for message, locations in dataset.warnings.locations_by_message.items():
            warnings.locations_by_message[message] += locations
        samples += dataset.with_classes(class_names).samples
    return Dataset(samples, class_names, warnings)


def _read_registered_dataset(name: str) -> Dataset:
    try:
        dataset_dicts = DatasetCatalog.get(name)
    except FileNotFoundError as error:
        raise InputError(
            f"The dataset {name} requires {error.filename}, which does not exist. Set DATASETS.TRAIN and DATASETS.TEST "
            "to your own directories."
        ) from error
    class_names = tuple(MetadataCatalog.get(name).thing_classes)
    samples = []
    warnings = DatasetWarnings()
    for dataset_dict in dataset_dicts:
        record = _to_annotation_record(dataset_dict, class_names)
        samples.append(record_to_sample(record, str(record.image_source), class_names, warnings))
    return Dataset(samples, class_names, warnings)


def _to_annotation_record(dataset_dict: dict[str, Any], class_names: Sequence[str]) -> AnnotationRecord:
    """Convert one image in Detectron2's standard dataset format."""
    shapes = []
    for annotation in dataset_dict.get("annotations", []):
        box = BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYWH_ABS)
        shapes.append(read_shape(annotation | {"bbox": box}, class_names[annotation["category_id"]]))
    image_path = Path(dataset_dict["file_name"])
    image_size = (dataset_dict["height"], dataset_dict["width"]) if "height" in dataset_dict else None
    return AnnotationRecord(image_path, image_path, shapes, image_size)


def run_coco_evaluation(backend: Backend, samples: list[LabeledImage], output_directory: Path) -> dict[str, Any]:
    """Score a network's own output, without post-processing, with Detectron2's `COCOEvaluator`.

    All processes must call this. The evaluator counts at most 100 detections of each class in an image.

    Args:
        backend: runs the network.
        samples: the ground truth, with the network's classes.
        output_directory: receives the ground truth and the predictions in COCO format.

    Returns:
        In the main process, the metrics under "bbox" and, if both the network and the labels have masks, "segm".
    """
    predictor = Predictor(backend, min_score=0, postprocess_config=PostprocessConfig())
    tasks = ["bbox"]
    gt_samples = samples
    if predictor.has_masks and has_mask_labels(samples):
        tasks.append("segm")
        gt_samples = [sample.with_masks() for sample in samples]
    dataset_name = _register_ground_truth(gt_samples, predictor.class_names, output_directory / "truth.json")

    def load_batch(index: Any) -> list[dict[str, Any]]:
        return [{"image": read_image(samples[index].image_source), "image_id": index + 1}]

    def predict_batch(batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"instances": to_instances(predictor(inputs["image"]), predictor.has_masks)} for inputs in batch]

    local_indices: Any = range(distributed.get_rank(), len(samples), distributed.get_world_size())
    data_loader = DataLoader(local_indices, batch_size=None, collate_fn=load_batch)
    evaluator = COCOEvaluator(dataset_name, tuple(tasks), output_dir=str(output_directory), use_fast_impl=False)
    return inference_on_dataset(predict_batch, data_loader, evaluator)


def _register_ground_truth(samples: list[LabeledImage], class_names: Sequence[str], json_path: Path) -> str:
    """Write `samples` in COCO format, and return the name under which `MetadataCatalog` lists the file."""
    if distributed.is_main_process():
        write_text(json_path, to_json(to_coco(samples, class_names)))
    distributed.synchronize()
    dataset_name = str(json_path)
    MetadataCatalog.get(dataset_name).set(
        json_file=str(json_path),
        thing_classes=list(class_names),
        thing_dataset_id_to_contiguous_id={index + 1: index for index in range(len(class_names))},
    )
    return dataset_name
