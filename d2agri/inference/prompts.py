"""Masks from a box or a point prompt, with Segment Anything 2.1.

The image encoder runs on a window of the image, resized to 1024 pixels square. Its embeddings are cached, so that a
further prompt in the same window runs only the mask decoder. Boxes are (4,) arrays of x1, y1, x2, y2 in image pixels.
"""

import importlib.util
import threading
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import cv2
import numpy as np

from d2agri.errors import InputError
from d2agri.io.images import resize_image
from d2agri.structures import Mask

DEFAULT_MODEL_NAME = "facebook/sam2.1-hiera-tiny"
INSTALL_HINT = 'Masks from a box or a click require the extra "prompts". In the checkout: pip install ".[prompts]".'

INPUT_SIZE = 1024
LOGIT_MAP_SIZE = 256
PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255  # in RGB order
PIXEL_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255

# In image pixels. Upscaling a smaller window adds no detail.
MIN_WINDOW_SIZE = 512
# A new window has this fraction of the maximum size, so that it also suits somewhat smaller objects.
NEW_WINDOW_FRACTION = 0.7
MAX_CACHED_WINDOWS = 12  # of 16 MB each
# A mask may exceed its box prompt by this fraction of the box's size.
BOX_MARGIN_FRACTION = 0.1
# Connected components and holes below this fraction of the object's area are removed.
MIN_AREA_FRACTION = 0.1


class PromptWindow(NamedTuple):
    """An encoded region of an image.

    Attributes:
        image_key: identifies the image.
        box: (4,) integer x1, y1, x2, y2.
        embeddings: the output of the image encoder.
    """

    image_key: Hashable
    box: np.ndarray
    embeddings: Any

    @property
    def size(self) -> np.ndarray:
        """(2,) width and height."""
        return self.box[2:] - self.box[:2]

    def contains_box(self, box: np.ndarray) -> bool:
        """Return whether `box` lies entirely in the window."""
        return bool((self.box[:2] <= box[:2]).all() and (self.box[2:] >= box[2:]).all())


def is_installed() -> bool:
    """Return whether the packages of the extra "prompts" are installed, without importing them."""
    return all(importlib.util.find_spec(package) for package in ("transformers", "torch"))


class PromptSegmenter:
    """Predicts a mask from a box or a point. It is thread-safe, and loads the model on first use.

    Args:
        model_name: a model on the Hugging Face Hub, or a directory. By default, `DEFAULT_MODEL_NAME`.
        device: by default, a GPU if there is one.
    """

    def __init__(self, model_name: str | None = None, device: str | None = None) -> None:
        self._model_name = model_name or DEFAULT_MODEL_NAME
        self._device = device
        self._model: Any = None
        self._windows: deque[PromptWindow] = deque(maxlen=MAX_CACHED_WINDOWS)
        self._encoder_lock = threading.Lock()

    @property
    def model(self) -> Any:
        """The `transformers.Sam2Model`."""
        if self._model is None:
            self._model = _load_model(self._model_name, self._device)
        return self._model

    def prepare_window(self, image_key: Hashable, image: np.ndarray, box: np.ndarray, max_size: float) -> PromptWindow:
        """Return an encoded window that contains a box. Encoding takes seconds on a CPU, unless the window is cached.

        Args:
            image_key: distinguishes this image from others in the cache.
            image: (H, W, 3) uint8, in BGR order.
            box: (4,) the region that the window must contain.
            max_size: the maximum width and height of the window in pixels, unless `box` or `MIN_WINDOW_SIZE` is larger.
        """
        height, width = image.shape[:2]
        box = np.clip(box, 0, (width, height, width, height))
        if window := self._find_cached_window(image_key, box, max_size):
            return window
        with self._encoder_lock:
            # Another thread may have encoded a suitable window while this one waited for the lock.
            if window := self._find_cached_window(image_key, box, max_size):
                return window
            window_box = _compute_window_box(box, np.array([width, height]), max_size)
            left, top, right, bottom = window_box
            window = PromptWindow(image_key, window_box, self._encode_image(image[top:bottom, left:right]))
            self._windows.append(window)
            return window

    def predict_mask(self, window: PromptWindow, prompt: np.ndarray) -> Mask | None:
        """Predict the mask of the object that a prompt indicates.

        Args:
            window: from `prepare_window`; it must contain the prompt.
            prompt: (2,) x and y of a point, or (4,) a box.

        Returns:
            The mask in image pixels, or None if the model predicts no object.
        """
        logits = self._predict_logits(window, prompt)
        x, y, column_count, row_count = cv2.boundingRect((logits > 0).view(np.uint8))
        if column_count == 0:
            return None

        # The region to upsample: the positive logits with one cell of padding, limited to the prompt and the window.
        cell_size = window.size / LOGIT_MAP_SIZE
        top_left = window.box[:2] + (np.array([x, y]) - 1) * cell_size
        bottom_right = top_left + (np.array([column_count, row_count]) + 2) * cell_size
        if not _is_point(prompt):
            margin = BOX_MARGIN_FRACTION * (prompt[2:] - prompt[:2])
            top_left = np.maximum(top_left, prompt[:2] - margin)
            bottom_right = np.minimum(bottom_right, prompt[2:] + margin)
        top_left = np.maximum(top_left, window.box[:2]).astype(int)
        bottom_right = np.minimum(np.ceil(bottom_right), window.box[2:]).astype(int)
        if (bottom_right <= top_left).any():
            return None

        translation = (top_left + 0.5 - window.box[:2]) / cell_size - 0.5
        pixels_to_cells = np.column_stack([np.diag(1 / cell_size), translation])
        upsampled_logits = cv2.warpAffine(
            logits,
            pixels_to_cells,
            (bottom_right - top_left).tolist(),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        mask = Mask(upsampled_logits > 0, *top_left)
        if mask.area == 0:
            return None
        return _fill_small_holes(_select_components(mask, prompt))

    def _find_cached_window(self, image_key: Hashable, box: np.ndarray, max_size: float) -> PromptWindow | None:
        max_size = max(max_size, MIN_WINDOW_SIZE)
        # Iterate over a copy, since another thread may append to the deque.
        for window in reversed(list(self._windows)):
            if window.image_key == image_key and window.contains_box(box) and window.size.max() <= max_size:
                return window
        return None

    def _encode_image(self, crop: np.ndarray) -> Any:
        """Run the image encoder on an (H, W, 3) uint8 crop in BGR order."""
        model = self.model  # This precedes the import, to raise InputError if torch is not installed.
        import torch

        rgb_pixels = resize_image(crop, INPUT_SIZE, INPUT_SIZE)[:, :, ::-1]
        normalized_pixels = (rgb_pixels - PIXEL_MEAN) / PIXEL_STD
        batch = torch.from_numpy(normalized_pixels).permute(2, 0, 1)[None]
        return model.get_image_embeddings(batch.to(model.device))

    def _predict_logits(self, window: PromptWindow, prompt: np.ndarray) -> np.ndarray:
        """Run the mask decoder, and return (LOGIT_MAP_SIZE, LOGIT_MAP_SIZE) logits that span the window.

        A point may denote a part or the entire object. The model then predicts three masks, and the one with the
        highest predicted IoU is returned.
        """
        import torch

        input_points = (prompt.reshape(-1, 2) - window.box[:2]) * INPUT_SIZE / window.size
        points = torch.tensor(input_points, dtype=torch.float32, device=self.model.device)
        if _is_point(prompt):
            labels = torch.ones((1, 1, 1), dtype=torch.long, device=points.device)
            prompt_inputs = {"input_points": points[None, None], "input_labels": labels}
        else:
            prompt_inputs = {"input_boxes": points.reshape(1, 1, 4)}
        with torch.inference_mode():
            output = self.model(image_embeddings=window.embeddings, multimask_output=_is_point(prompt), **prompt_inputs)
        best_index = output.iou_scores[0, 0].argmax()
        return output.pred_masks[0, 0, best_index].cpu().numpy()


def _load_model(model_name: str, device: str | None) -> Any:
    """Load the model from the local cache, or else download it."""
    if not is_installed():
        raise InputError(INSTALL_HINT)
    import torch
    from transformers import Sam2Model
    from transformers.utils import logging

    logging.set_verbosity_error()  # It would warn of the weights for video, which are unused.
    logging.disable_progress_bar()
    model: Any
    try:
        try:
            model = Sam2Model.from_pretrained(model_name, local_files_only=True)
        except OSError:
            model = Sam2Model.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"The model {model_name} could not be loaded ({reason}). It is downloaded on first use. Without network "
            "access, pass a directory that contains it with --prompt-model."
        ) from error
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device or default_device).eval()


def _is_point(prompt: np.ndarray) -> bool:
    return len(prompt) == 2


def _compute_window_box(box: np.ndarray, image_size: np.ndarray, max_size: float) -> np.ndarray:
    """Return an integer box that is centered on `box`, as far as an image of (width, height) `image_size` allows."""
    preferred_size = max_size if max_size >= image_size.max() else NEW_WINDOW_FRACTION * max_size
    padded_box_size = box[2:] - box[:2] + 2
    window_size = np.maximum(max(preferred_size, MIN_WINDOW_SIZE), padded_box_size)
    window_size = np.minimum(window_size, image_size).astype(int)
    top_left = (box[:2] + box[2:] - window_size) / 2
    top_left = np.clip(top_left, 0, image_size - window_size).round().astype(int)
    return np.concatenate([top_left, top_left + window_size])


def _select_components(mask: Mask, prompt: np.ndarray) -> Mask:
    """Keep the connected component under a point. For a box keep all large ones, as its object may be occluded."""
    components = mask.split_components()
    if _is_point(prompt):
        point_mask = Mask(np.ones((1, 1)), *prompt.astype(int))
        under_point = [component for component in components if component.compute_intersection_area(point_mask)]
        components = under_point or components[:1]
    min_area = MIN_AREA_FRACTION * components[0].area
    return Mask.union([component for component in components if component.area >= min_area])


def _fill_small_holes(mask: Mask) -> Mask:
    holes = mask.find_holes()
    if holes is None:
        return mask
    small_holes = [hole for hole in holes.split_components() if hole.area < MIN_AREA_FRACTION * mask.area]
    return Mask.union([mask, *small_holes])
