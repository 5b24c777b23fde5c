"""The instances and backgrounds of a dataset, and copy-paste scenes composed of them."""

from dataclasses import dataclass

import cv2
import numpy as np

from d2agri.data.records import Dataset, LabeledImage
from d2agri.data.resize import scale_image_size
from d2agri.data.synthetic.canvas import CopyPasteCanvas, Cutout, Shadow
from d2agri.data.synthetic.foreground_extraction import erase_objects
from d2agri.data.synthetic.lighting import simulate_camera
from d2agri.errors import InputError
from d2agri.io.images import read_image, resize_image
from d2agri.structures import Detections

# Images are downscaled until the square root of the median instance area is at most this, which suffices for any model.
MAX_MEDIAN_INSTANCE_SIZE_PX = 96
MAX_INSTANCES = 300
# The range of the logarithm of the fraction of a scene that instances cover: 2% to 37%.
LOG_COVERAGE_RANGE = (-4, -1)
EXCLUDED_WARNING = "Objects were excluded that have no mask, or touch the image border"


def _select_complete_instances(labels: Detections) -> Detections:
    """Return the instances that have a non-empty mask, and are not truncated."""
    has_mask = np.array([bool(mask and mask.area) for mask in labels.masks], bool)
    return labels[has_mask & ~labels.is_truncated()]


def _decompose_image(
    sample: LabeledImage, instances: Detections, scale_factor: float
) -> tuple[np.ndarray, list[Cutout]]:
    """Resize a sample by `scale_factor`. Returns it with all labeled regions erased, and the cutouts of `instances`."""
    height, width = scale_image_size(instances.height, instances.width, scale_factor)
    image = resize_image(read_image(sample.image_source), height, width)
    resize_matrix = np.array([[width / instances.width, 0, 0], [0, height / instances.height, 0]])

    labeled_masks = sample.labels.get_masks_or_ellipses() + sample.crowds.get_masks_or_ellipses()
    labeled_masks = [mask.warp_affine(resize_matrix, height, width) for mask in labeled_masks]
    background = erase_objects(image, [mask for mask in labeled_masks if mask.area])

    cutouts = []
    for mask, class_index in zip(instances.get_masks_or_ellipses(), instances.classes, strict=True):
        resized_mask = mask.warp_affine(resize_matrix, height, width)
        if resized_mask.area:
            cutouts.append(Cutout.from_mask(image, resized_mask, class_index))
    return background, cutouts


@dataclass(frozen=True, eq=False)
class InstanceBank:
    """The material for copy-paste scenes.

    Attributes:
        class_names: the names that `Cutout.class_index` refers to.
        backgrounds: for each source image, an (H, W, 3) uint8 BGR copy without its instances.
        cutouts: for each source image, its instances.
    """

    class_names: tuple[str, ...]
    backgrounds: list[np.ndarray]
    cutouts: list[list[Cutout]]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> InstanceBank:
        """Extract the complete instances of `dataset`, and add a warning to it for each other instance.

        Raises:
            InputError: if a class has no complete instance.
        """
        instances_per_image = []
        for sample in dataset.samples:
            instances = _select_complete_instances(sample.labels)
            instances_per_image.append(instances)
            dataset.warnings.add(EXCLUDED_WARNING, sample.name, count=len(sample.labels) - len(instances))

        available_classes = {name for instances in instances_per_image for name in instances.names}
        missing_classes = set(dataset.class_names) - available_classes
        if missing_classes:
            raise InputError(
                f"No complete object of the class {min(missing_classes)!r} could be extracted. Photograph some "
                "separated from each other on a plain background of another color, or label some with polygons."
            )

        areas = [mask.area for instances in instances_per_image for mask in instances.get_masks_or_ellipses()]
        scale_factor = min(MAX_MEDIAN_INSTANCE_SIZE_PX / np.median(areas) ** 0.5, 1)
        backgrounds = []
        cutouts = []
        for sample, instances in zip(dataset.samples, instances_per_image, strict=True):
            background, image_cutouts = _decompose_image(sample, instances, scale_factor)
            backgrounds.append(background)
            cutouts.append(image_cutouts)
        return cls(dataset.class_names, backgrounds, cutouts)

    def _sample_class_group(self, rng: np.random.Generator, class_index: int) -> list[Cutout]:
        """Return the cutouts of one class from one image, sampled uniformly so that crowded images do not dominate."""
        groups = []
        for image_cutouts in self.cutouts:
            group = [cutout for cutout in image_cutouts if cutout.class_index == class_index]
            if group:
                groups.append(group)
        return groups[rng.integers(len(groups))]

    def generate_scene(self, rng: np.random.Generator) -> tuple[np.ndarray, Detections]:
        """Compose one scene with the framing of a source image, so that a model learns the scale of the sources.

        Args:
            rng: the random number generator.

        Returns:
            The (H, W, 3) uint8 BGR image, and the visible masks of its instances.
        """
        image_index = rng.integers(len(self.backgrounds))
        flip_code = int(rng.integers(-1, 2))
        image = cv2.flip(self.backgrounds[image_index], flip_code)
        height, width = image.shape[:2]

        # The instances come from the background's own image, and from 1 to 4 random groups of one class each.
        class_indices = rng.integers(len(self.class_names), size=rng.integers(1, 5))
        groups = [self._sample_class_group(rng, class_index) for class_index in class_indices]
        if self.cutouts[image_index]:
            groups.insert(0, self.cutouts[image_index])

        mean_area = np.mean([np.count_nonzero(group[0].foreground) for group in groups])
        coverage = np.exp(rng.uniform(*LOG_COVERAGE_RANGE))
        target_count = int(min(np.ceil(coverage * height * width / mean_area), MAX_INSTANCES))

        max_occlusion = float(rng.choice([0.1, 0.3]))
        canvas = CopyPasteCanvas.from_background(image, self.class_names, max_occlusion, Shadow.sample_random(rng))
        touching_probability = rng.uniform(0.3, 0.95)
        scene_scale = rng.uniform(0.8, 1.2)
        group_log_gains = rng.normal(0, 0.2, len(groups))
        attempt_count = 4 * target_count + 10
        for group_index in rng.integers(len(groups), size=attempt_count):
            if len(canvas.masks) >= target_count:
                break
            group = groups[group_index]
            gain = np.exp(group_log_gains[group_index] + rng.normal(0, 0.05) + rng.normal(0, 0.03, 3))
            cutout = group[rng.integers(len(group))]
            cutout = cutout.transform_randomly(rng, scene_scale * rng.uniform(0.9, 1.1), gain)
            canvas.paste_cutout(cutout, rng, touching=rng.random() < touching_probability)
        return simulate_camera(canvas.image, rng), canvas.labels
