"""The state of an image that an edit is applied to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from d2agri.errors import InputError
from d2agri.inference.prompts import PromptSegmenter, PromptWindow
from d2agri.pipeline.corrections import ChangeKind, ImageCorrections, StoredObject, to_stored_objects
from d2agri.structures import Detections, Mask
from d2agri.structures.polygons import box_to_ellipse

# The window that the prompt model encodes is at most this many times as large as the region visible in the page.
MAX_WINDOW_TO_VIEW_RATIO = 2.5


@dataclass(frozen=True)
class EditContext:
    """A snapshot of one image before an edit. Its methods return new values, and save nothing.

    Attributes:
        image_id: identifies the image's name and content.
        objects: the corrected objects, or the model's if there are none.
        read_pixels: returns the (H, W, 3) uint8 image in BGR order. Only some edits need it.
    """

    image_id: str
    image_name: str
    corrections: ImageCorrections
    objects: list[StoredObject]
    read_pixels: Callable[[], np.ndarray]
    prompt_segmenter: PromptSegmenter

    @property
    def image_size(self) -> tuple[int, int]:
        """(height, width) in pixels."""
        return self.corrections.size

    def copy_corrections(self, **updates: Any) -> ImageCorrections:
        """Return a copy of `corrections` with these fields replaced."""
        return self.corrections.model_copy(update=updates)

    def get_objects(self, ids: Sequence[int]) -> list[StoredObject]:
        """Return the objects with these ids, in the order of `objects`. Raises `InputError` for an unknown id."""
        unique_ids = set(ids)
        matches = [stored for stored in self.objects if stored.id in unique_ids]
        if len(matches) < len(unique_ids):
            raise InputError("That object is no longer there.")
        return matches

    def get_mask(self, stored: StoredObject) -> Mask:
        """Return an object's mask. For an object that has only a box, return the box's inscribed ellipse."""
        mask = stored.decode_mask(*self.image_size)
        if mask is not None:
            return mask
        return Mask.from_polygons([box_to_ellipse(stored.box)], *self.image_size)

    def create_object(self, class_name: str, mask: Mask, change: ChangeKind) -> StoredObject:
        """Return an object with this mask and its bounding box. `replace_objects` assigns its id."""
        points = np.concatenate(mask.polygons) if mask.polygons else np.reshape(mask.box, (2, 2))
        box = [*points.min(axis=0), *points.max(axis=0)]
        detections = Detections.from_arrays([box], [0], [class_name], *self.image_size, masks=[mask])
        (stored,) = to_stored_objects(detections, {})
        return stored.model_copy(update={"change": change})

    def replace_objects(
        self, old_objects: Sequence[StoredObject], new_objects: Sequence[StoredObject]
    ) -> ImageCorrections:
        """Return corrections without `old_objects`, and with `new_objects` appended.

        Each new object gets an unused id, so that an id always denotes the same mask and class.
        """
        old_ids = {stored.id for stored in old_objects}
        objects = [stored for stored in self.objects if stored.id not in old_ids]
        first_id = self.corrections.next_id
        for object_id, stored in enumerate(new_objects, start=first_id):
            objects.append(stored.model_copy(update={"id": object_id}))
        return self.copy_corrections(objects=objects, next_id=first_id + len(new_objects))

    def prepare_prompt_window(self, box: Sequence[float] | np.ndarray, visible_box: Sequence[float]) -> PromptWindow:
        """Return an encoded window of the image. Boxes are (x1, y1, x2, y2) in image pixels.

        Args:
            box: the region that the window must contain.
            visible_box: the region that the page shows, which limits the size of the window.
        """
        x1, y1, x2, y2 = visible_box
        max_size = MAX_WINDOW_TO_VIEW_RATIO * max(x2 - x1, y2 - y1)
        return self.prompt_segmenter.prepare_window(self.image_id, self.read_pixels(), np.array(box), max_size)
