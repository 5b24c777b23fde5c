"""Copy-paste augmentation. Users label images of separate objects, but run the model on images of touching ones."""

import numpy as np

from d2agri.data.synthetic.canvas import CopyPasteCanvas, Cutout, Shadow
from d2agri.structures import Detections

# An attempt fails if the copy finds no valid position, so fewer instances may be pasted.
MIN_PASTE_ATTEMPTS = 2
MAX_PASTE_ATTEMPTS = 20
MAX_OCCLUDED_FRACTION = 0.25
SCALE_RANGE = (0.85, 1.15)


def apply_copy_paste(image: np.ndarray, labels: Detections, rng: np.random.Generator) -> Detections:
    """Paste randomly rotated and scaled copies of the untruncated instances so that they touch other instances.

    Args:
        image: (H, W, 3) uint8 crop, which is modified in place.
        labels: the instances in `image`.

    Returns:
        The visible parts of the original and the pasted instances.
    """
    sources = labels[~labels.is_truncated()]
    if len(sources) == 0:
        return labels

    attempt_count = rng.integers(MIN_PASTE_ATTEMPTS, MAX_PASTE_ATTEMPTS + 1)
    source_indices = rng.choice(len(sources), attempt_count)
    source_masks = sources.get_masks_or_ellipses()
    # All cutouts are extracted before the first paste modifies `image`.
    cutouts = {
        index: Cutout.from_mask(image, source_masks[index], sources.classes[index]) for index in set(source_indices)
    }

    canvas = CopyPasteCanvas(image, labels, MAX_OCCLUDED_FRACTION, Shadow.sample_random(rng))
    for index in source_indices:
        scale = rng.uniform(*SCALE_RANGE)
        cutout = cutouts[index].transform_randomly(rng, scale)
        canvas.paste_cutout(cutout, rng, touching=True)
    return canvas.labels
