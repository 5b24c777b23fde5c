"""The edits that the review page sends.

Each class is the JSON schema of one `kind` of edit. Its `apply` returns the image's corrections after the edit, or
raises an `InputError` whose message the page displays. Coordinates are (x, y) in image pixels.
"""

import time
from abc import abstractmethod
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat, StringConstraints

from d2agri.errors import InputError
from d2agri.inference.mask_refinement import refine_mask
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.pipeline.corrections import ChangeKind, FrozenModel, ImageCorrections, StoredObject, TwoPointScale
from d2agri.review.edit_context import EditContext
from d2agri.review.mask_editing import MIN_AREA_PX, merge_masks, rasterize_polygon, split_mask
from d2agri.structures import Mask

MAX_POINT_COUNT = 20_000

Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
Point = tuple[Coordinate, Coordinate]
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
Polyline = Annotated[list[Point], Field(min_length=2, max_length=MAX_POINT_COUNT)]
Polygon = Annotated[list[Point], Field(min_length=3, max_length=MAX_POINT_COUNT)]
ObjectIds = Annotated[list[int], Field(min_length=1)]
ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


def _replace_mask(context: EditContext, original: StoredObject, mask: Mask, change: ChangeKind) -> StoredObject:
    """Return an object of `original`'s class with a new mask. One that the model did not detect remains "added"."""
    if original.change == "added":
        change = "added"
    return context.create_object(original.name, mask, change)


class RemoveObjects(FrozenModel):
    """Remove objects, and count those that the model detected."""

    kind: Literal["remove"]
    ids: ObjectIds

    def apply(self, context: EditContext) -> ImageCorrections:
        old_objects = context.get_objects(self.ids)
        detection_count = sum(stored.change != "added" for stored in old_objects)
        corrections = context.replace_objects(old_objects, [])
        return corrections.model_copy(update={"removed": corrections.removed + detection_count})


class ReclassifyObjects(FrozenModel):
    """Set the class of objects, which clears the flags about their class."""

    kind: Literal["reclassify"]
    ids: ObjectIds
    class_name: ClassName

    def apply(self, context: EditContext) -> ImageCorrections:
        old_objects = context.get_objects(self.ids)
        new_objects = []
        for stored in old_objects:
            updates = {
                "name": self.class_name,
                "score": 1.0,
                "doubts": (QualityFlag.BOX_ONLY,) if QualityFlag.BOX_ONLY in stored.doubts else (),
                "change": stored.change or "reclassified",
            }
            new_objects.append(stored.model_copy(update=updates))
        return context.replace_objects(old_objects, new_objects)


class CreateMask(FrozenModel):
    """Base of the edits that add an object, or replace the mask of an existing one.

    Attributes:
        class_name: of an added object. A redrawn object keeps its class.
        redraw_id: the object whose mask is replaced. None adds an object.
        refine: whether the mask's contour is moved to nearby edges in the image.
    """

    class_name: ClassName
    redraw_id: int | None = None
    refine: bool = False

    @abstractmethod
    def compute_mask(self, context: EditContext) -> Mask:
        """Return the mask before refinement."""

    def apply(self, context: EditContext) -> ImageCorrections:
        old_objects = [] if self.redraw_id is None else context.get_objects([self.redraw_id])
        mask = self.compute_mask(context)
        if self.refine:
            mask = refine_mask(context.read_pixels(), mask)
        if old_objects:
            new_object = _replace_mask(context, old_objects[0], mask, "redrawn")
        else:
            new_object = context.create_object(self.class_name, mask, "added")
        return context.replace_objects(old_objects, [new_object])


class DrawMask(CreateMask):
    """Create a mask from a polygon."""

    kind: Literal["draw"]
    points: Polygon

    def compute_mask(self, context: EditContext) -> Mask:
        return rasterize_polygon(np.array(self.points), *context.image_size)


class PromptMask(CreateMask):
    """Create a mask with the prompt model.

    Attributes:
        points: one point on the object, or two opposite corners of its box.
        visible_box: the region that the page shows.
    """

    kind: Literal["prompt"]
    points: Annotated[list[Point], Field(min_length=1, max_length=2)]
    visible_box: Box

    def compute_mask(self, context: EditContext) -> Mask:
        height, width = context.image_size
        top_left = np.min(self.points, axis=0)
        bottom_right = np.max(self.points, axis=0)
        if (bottom_right <= 0).any() or (top_left >= (width, height)).any():
            raise InputError("That lies outside the photo.")

        box = np.concatenate([top_left, bottom_right]).clip(0, (width, height, width, height))
        prompt = box[:2] if len(self.points) == 1 else box
        window = context.prepare_prompt_window(box, self.visible_box)
        mask = context.prompt_segmenter.predict_mask(window, prompt)
        if mask is None or mask.area < MIN_AREA_PX:
            raise InputError("No outline was found there. Zoom in, or draw it.")
        return mask


class RefineMasks(FrozenModel):
    """Move the contours of objects to nearby edges in the image."""

    kind: Literal["refine"]
    ids: ObjectIds

    def apply(self, context: EditContext) -> ImageCorrections:
        old_objects = context.get_objects(self.ids)
        image = context.read_pixels()
        new_objects = []
        for stored in old_objects:
            mask = refine_mask(image, context.get_mask(stored))
            new_objects.append(_replace_mask(context, stored, mask, "redrawn"))
        return context.replace_objects(old_objects, new_objects)


class SplitObjects(FrozenModel):
    """Split those of the candidates `ids` that the polyline `points` divides."""

    kind: Literal["split"]
    ids: list[int]
    points: Polyline

    def apply(self, context: EditContext) -> ImageCorrections:
        polyline = np.array(self.points)
        old_objects = []
        new_objects = []
        for stored in context.get_objects(self.ids):
            parts = split_mask(context.get_mask(stored), polyline)
            if len(parts) > 1:
                old_objects.append(stored)
                new_objects += [_replace_mask(context, stored, part, "split") for part in parts]
        if not old_objects:
            raise InputError("The line must go right across an object.")
        return context.replace_objects(old_objects, new_objects)


class MergeObjects(FrozenModel):
    """Merge objects into one, which has the class of the largest."""

    kind: Literal["merge"]
    ids: Annotated[list[int], Field(min_length=2)]

    def apply(self, context: EditContext) -> ImageCorrections:
        old_objects = context.get_objects(self.ids)
        masks = [context.get_mask(stored) for stored in old_objects]
        largest_index = int(np.argmax([mask.area for mask in masks]))
        new_object = context.create_object(old_objects[largest_index].name, merge_masks(masks), "joined")
        return context.replace_objects(old_objects, [new_object])


class ExcludeRegion(FrozenModel):
    """Exclude the objects in a polygon from the results and from training."""

    kind: Literal["exclude_region"]
    points: Polygon

    def apply(self, context: EditContext) -> ImageCorrections:
        (polygon,) = rasterize_polygon(np.array(self.points), *context.image_size).polygons
        return context.copy_corrections(left_out=[*context.corrections.left_out, polygon.ravel().tolist()])


class RestoreRegion(FrozenModel):
    """Revert the exclusion of a region."""

    kind: Literal["restore_region"]
    region_index: int

    def apply(self, context: EditContext) -> ImageCorrections:
        regions = [region for index, region in enumerate(context.corrections.left_out) if index != self.region_index]
        return context.copy_corrections(left_out=regions)


class SetScale(FrozenModel):
    """Set the scale from two points. With `for_all`, it also applies to the other images of this size."""

    kind: Literal["set_scale"]
    points: tuple[Point, Point]
    distance_mm: PositiveFloat
    for_all: bool

    def apply(self, context: EditContext) -> ImageCorrections:
        distance_px = np.hypot(*np.subtract(*self.points))
        if distance_px < TwoPointScale.MIN_DISTANCE_PX:
            raise InputError(f"The two points must lie at least {TwoPointScale.MIN_DISTANCE_PX} pixels apart.")
        scale = TwoPointScale(points=self.points, mm=self.distance_mm, for_all=self.for_all, time=time.time())
        return context.copy_corrections(scale=scale)


class ClearScale(FrozenModel):
    """Revert `SetScale`."""

    kind: Literal["clear_scale"]

    def apply(self, context: EditContext) -> ImageCorrections:
        return context.copy_corrections(scale=None)


class SetChecked(FrozenModel):
    """Mark or unmark an image as checked. A checked image stores its objects, so a later model cannot change them."""

    kind: Literal["set_checked"]
    is_checked: bool

    def apply(self, context: EditContext) -> ImageCorrections:
        has_edited_objects = context.corrections.removed > 0 or any(stored.change for stored in context.objects)
        objects = context.objects if self.is_checked or has_edited_objects else None
        return context.copy_corrections(checked=self.is_checked, objects=objects)


class DiscardObjectEdits(FrozenModel):
    """Revert to the model's objects. The scale and the excluded regions remain."""

    kind: Literal["discard"]

    def apply(self, context: EditContext) -> ImageCorrections:
        return context.copy_corrections(checked=False, objects=None, removed=0)


class HistoryStep(FrozenModel):
    """Undo or redo an edit. It has no `apply`, because the session holds the history."""

    kind: Literal["undo", "redo"]


Edit = Annotated[
    RemoveObjects
    | ReclassifyObjects
    | DrawMask
    | PromptMask
    | RefineMasks
    | SplitObjects
    | MergeObjects
    | ExcludeRegion
    | RestoreRegion
    | SetScale
    | ClearScale
    | SetChecked
    | DiscardObjectEdits
    | HistoryStep,
    Field(discriminator="kind"),
]
