"""The training data loader. A batch is a function of the seed and the step, so a resumed run gets the same batches.

Shapes:
    S: `INPUT.CROP_SIZE`
    H, W: height and width of a cached image
    C: number of crowd regions in an image
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

import d2agri.compat  # noqa: F401

# isort: split
from detectron2.config import CfgNode
from torch.utils.data import DataLoader, Dataset

from d2agri.config.keys import find_changed_keys
from d2agri.data.copy_paste import apply_copy_paste
from d2agri.data.records import LabeledImage
from d2agri.data.resize import ResizeShortestEdge, scale_image_size
from d2agri.data.transforms import apply_photometric_distortion, sample_crop_transform, warp_boxes, warp_labels
from d2agri.errors import InputError
from d2agri.io.images import read_image, resize_image
from d2agri.modeling.targets import Batch, Targets
from d2agri.structures import Detections
from d2agri.structures.polygons import warp_image
from d2agri.utils.distributed import get_rank, get_world_size

IMAGE_CACHE_BYTES = 2**30  # Of decoded images, per process.
MAX_STEP = 2**62
# Second entries of the seed sequence, which make the two random streams independent.
SHUFFLE_STREAM = 0
AUGMENTATION_STREAM = 1


class AugmentedCrop(NamedTuple):
    """One training example, in crop pixels.

    Attributes:
        image: (S, S, 3) uint8, in the channel order `INPUT.FORMAT`.
        labels: the visible instances, each with a mask.
        crowd_boxes: (C, 4) as x1, y1, x2, y2.
    """

    image: np.ndarray
    labels: Detections
    crowd_boxes: np.ndarray


class BatchDataset(Dataset[Batch]):
    """Maps a training step to this process's part of the batch for that step.

    Args:
        cfg: the config, of which `INPUT`, `DATALOADER`, `SOLVER.IMS_PER_BATCH` and `SEED` control the batches.
        samples: the training images.

    Raises:
        InputError: the batch cannot be divided evenly among the processes.
    """

    def __init__(self, cfg: CfgNode, samples: list[LabeledImage]) -> None:
        self.cfg = cfg
        self.samples = samples
        self.rank = get_rank()
        self.world_size = get_world_size()
        batch_size = cfg.SOLVER.IMS_PER_BATCH
        if batch_size < 1 or batch_size % self.world_size:
            raise InputError(
                f"SOLVER.IMS_PER_BATCH must be a positive multiple of the number of processes ({self.world_size}), "
                f"got {batch_size}."
            )

        self._epoch_indices = _compute_epoch_indices(cfg, samples)
        self._test_resize = ResizeShortestEdge.from_config(cfg)
        # Training uses the test size, unless the config sets Detectron2's training sizes.
        self._uses_training_sizes = bool(find_changed_keys(cfg, "INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN"))
        self._image_cache: dict[int, np.ndarray] = {}
        self._free_cache_bytes = IMAGE_CACHE_BYTES

    def __getitem__(self, step: int) -> Batch:
        """Return the `SOLVER.IMS_PER_BATCH / world_size` crops of this process for `step`, with their targets."""
        batch_size = self.cfg.SOLVER.IMS_PER_BATCH
        names = []
        crops = []
        # `example_index` counts the examples of all processes since the start of training.
        for example_index in range(step * batch_size + self.rank, (step + 1) * batch_size, self.world_size):
            sample_index = self._get_sample_index(example_index)
            rng = np.random.default_rng([self.cfg.SEED, AUGMENTATION_STREAM, example_index])
            names.append(self.samples[sample_index].name)
            crops.append(self.augment_sample(sample_index, rng))

        images = torch.from_numpy(np.stack([crop.image for crop in crops]))
        gt_boxes = [crop.labels.boxes for crop in crops]
        gt_classes = [crop.labels.classes for crop in crops]
        crowd_boxes = [crop.crowd_boxes for crop in crops]
        gt_masks = [crop.labels.get_masks_or_ellipses() for crop in crops] if self.cfg.MODEL.MASK_ON else []
        return Batch(names, images, Targets.from_lists(gt_boxes, gt_classes, crowd_boxes, gt_masks))

    def augment_sample(self, sample_index: int, rng: np.random.Generator) -> AugmentedCrop:
        """Return a random crop of `samples[sample_index]`, with all augmentations of `INPUT.AUGMENT` applied."""
        sample = self.samples[sample_index]
        input_cfg = self.cfg.INPUT
        crop_size = input_cfg.CROP_SIZE

        resize_transform = self._sample_resize_transform(rng)
        resized_size = resize_transform(sample.labels.height, sample.labels.width)
        matrix = sample_crop_transform(
            sample.labels, resized_size, crop_size, input_cfg.AUGMENT, rng, input_cfg.RANDOM_FLIP
        )
        image = self._crop_image(sample_index, matrix)
        labels = warp_labels(sample.labels, matrix, crop_size)

        if rng.random() < input_cfg.AUGMENT.PASTE and all(sample.labels.masks):
            labels = apply_copy_paste(image, labels, rng)
        image = apply_photometric_distortion(image, input_cfg.AUGMENT, rng)
        if input_cfg.FORMAT == "RGB":
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        return AugmentedCrop(image, labels, warp_boxes(sample.crowds.boxes, matrix))

    def _get_sample_index(self, example_index: int) -> int:
        epoch, position = divmod(example_index, len(self._epoch_indices))
        rng = np.random.default_rng([self.cfg.SEED, SHUFFLE_STREAM, epoch])
        return rng.permutation(self._epoch_indices)[position]

    def _sample_resize_transform(self, rng: np.random.Generator) -> ResizeShortestEdge:
        if not self._uses_training_sizes:
            return self._test_resize
        lengths = self.cfg.INPUT.MIN_SIZE_TRAIN
        if self.cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
            lengths = range(min(lengths), max(lengths) + 1)
        return ResizeShortestEdge(int(rng.choice(lengths)), self.cfg.INPUT.MAX_SIZE_TRAIN)

    def _get_largest_resize_transform(self) -> ResizeShortestEdge:
        if not self._uses_training_sizes:
            return self._test_resize
        return ResizeShortestEdge(max(self.cfg.INPUT.MIN_SIZE_TRAIN), self.cfg.INPUT.MAX_SIZE_TRAIN)

    def _crop_image(self, sample_index: int, matrix: np.ndarray) -> np.ndarray:
        """Return the (S, S, 3) BGR crop for `matrix`, the (2, 3) affine map from full-resolution to crop pixels."""
        labels = self.samples[sample_index].labels
        image = self._load_image(sample_index)
        cached_height, cached_width = image.shape[:2]
        matrix_from_cached = matrix * [labels.width / cached_width, labels.height / cached_height, 1]

        # Pixels outside the image get the mean color, as padding does at test time.
        fill_color = self.cfg.MODEL.PIXEL_MEAN
        if self.cfg.INPUT.FORMAT == "RGB":
            fill_color = fill_color[::-1]
        crop_size = self.cfg.INPUT.CROP_SIZE
        return warp_image(image, matrix_from_cached, crop_size, crop_size, fill_color)

    def _load_image(self, sample_index: int) -> np.ndarray:
        """Return the (H, W, 3) BGR image, downscaled to the largest size that augmentation can request."""
        if sample_index in self._image_cache:
            return self._image_cache[sample_index]

        sample = self.samples[sample_index]
        resize_transform = self._get_largest_resize_transform()
        resized_height, resized_width = resize_transform(sample.labels.height, sample.labels.width)
        max_scale = self.cfg.INPUT.AUGMENT.SCALE[1]
        max_height, max_width = scale_image_size(resized_height, resized_width, max_scale)
        height = min(max_height, sample.labels.height)
        width = min(max_width, sample.labels.width)
        image = read_image(sample.image_source, min_size=max(height, width))
        image = resize_image(image, height, width)

        if image.nbytes <= self._free_cache_bytes:
            self._image_cache[sample_index] = image
            self._free_cache_bytes -= image.nbytes
        return image


def _compute_epoch_indices(cfg: CfgNode, samples: list[LabeledImage]) -> np.ndarray:
    """Return the indices into `samples` that make up one epoch, unshuffled and with repetitions."""
    repeat_counts = np.ones(len(samples), int)
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        # Detectron2 rounds stochastically. Rounding to the nearest integer gives all epochs the same length.
        repeat_factors = _compute_repeat_factors(samples, cfg.DATALOADER.REPEAT_THRESHOLD)
        repeat_counts = np.round(repeat_factors).astype(int)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        is_empty = np.array([len(sample.labels) == 0 for sample in samples], bool)
        repeat_counts[is_empty] = 0
    return np.repeat(np.arange(len(samples)), repeat_counts)


def _compute_repeat_factors(samples: list[LabeledImage], repeat_threshold: float) -> list[float]:
    """Return each image's repeat factor, which is that of its rarest class and at least 1."""
    classes_by_image = [np.unique(sample.labels.classes) for sample in samples]
    class_frequencies = np.bincount(np.concatenate(classes_by_image)) / len(samples)
    return [np.sqrt(repeat_threshold / class_frequencies[classes]).max(initial=1) for classes in classes_by_image]


def load_batches(cfg: CfgNode, samples: list[LabeledImage], first_step: int) -> Iterator[Batch]:
    """Return an unbounded iterator over the batches of `BatchDataset(cfg, samples)`, starting at `first_step`."""
    is_cpu_training = cfg.MODEL.DEVICE == "cpu"
    worker_options: dict[str, Any] = {}
    # On a CPU, loader workers would only compete with the model for cores.
    if not is_cpu_training and cfg.DATALOADER.NUM_WORKERS:
        worker_options = {
            "num_workers": cfg.DATALOADER.NUM_WORKERS,
            # Python's default start method would run the user's script again in each worker.
            "multiprocessing_context": "fork",
            "worker_init_fn": _disable_opencv_threading,
        }
    data_loader = DataLoader(
        BatchDataset(cfg, samples),
        batch_size=None,
        sampler=range(first_step, MAX_STEP),
        collate_fn=_collate_trivially,
        pin_memory=not is_cpu_training and torch.cuda.is_available(),
        **worker_options,
    )
    return iter(data_loader)


def _collate_trivially(batch: Any) -> Any:
    """Return `batch` unchanged, since `BatchDataset` collates it."""
    return batch


def _disable_opencv_threading(worker_id: int) -> None:
    cv2.setNumThreads(0)
