"""The server-side state of a review: the run, its corrections and their history."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from d2agri.data.formats.polygons import mask_to_polygons
from d2agri.errors import InputError
from d2agri.inference.prompts import PromptSegmenter
from d2agri.io.images import read_image
from d2agri.pipeline.corrected_results import get_model_detections
from d2agri.pipeline.corrections import CorrectionStore, ImageCorrections, StoredObject, to_stored_objects
from d2agri.reporting.polygon_encoding import encode_polygons
from d2agri.results.source_file import SourceFile
from d2agri.review.edit_context import EditContext
from d2agri.review.edit_history import EditHistory
from d2agri.review.edits import Edit, HistoryStep, SetScale
from d2agri.review.image_measurements import ImageMeasurements, count_model_detections
from d2agri.review.output_refresher import OutputRefresher
from d2agri.review.source_verifier import SourceVerifier, describe_unavailable_file
from d2agri.review.stored_run import StoredRun
from d2agri.structures.polygons import box_to_corners

MAX_CACHED_IMAGES = 3  # for their pixels and for the model's objects
# The files of a copied directory have new modification times. Each status request hashes some of them for this long.
MAX_HASHING_SECONDS = 0.05


class ImageNotFoundError(InputError):
    """No image of the current run has the name and the content that an image id denotes."""


class VersionConflictError(InputError):
    """An edit is based on an outdated version of the image, for example because another tab has edited it."""


def _get_object_polygons(stored: StoredObject, image_size: tuple[int, int]) -> Sequence[np.ndarray]:
    """Return the (K, 2) polygons of an object's mask, or its box if it has no mask."""
    polygons: Sequence[np.ndarray]
    if isinstance(stored.segmentation, list):
        polygons = [np.reshape(coordinates, (-1, 2)) for coordinates in stored.segmentation]
    else:
        mask = stored.decode_mask(*image_size)
        polygons = [] if mask is None else mask_to_polygons(mask)[0]
    return polygons or [box_to_corners(stored.box)]


def _serialize_object(stored: StoredObject, image_size: tuple[int, int]) -> dict[str, Any]:
    polygons = encode_polygons(_get_object_polygons(stored, image_size))
    return {"id": stored.id, "class_name": stored.name, "polygons": polygons}


class ReviewSession:
    """Serves and edits the images of one output directory. It is thread-safe.

    Images are addressed by the ids of `StoredRun.image_names_by_id`. An image can be viewed and edited only while its
    file has the content that its result was computed from.

    Attributes:
        directory: the output directory.
        run, correction_store: replaced by `reload_run_if_changed`.
        output_refresher: the owner of the session must close it.
    """

    def __init__(self, run: StoredRun, prompt_segmenter: PromptSegmenter) -> None:
        self.directory = run.directory
        self._prompt_segmenter = prompt_segmenter
        self._lock = threading.RLock()
        self._source_verifier = SourceVerifier()
        self._histories_by_id: dict[str, EditHistory] = defaultdict(EditHistory)
        self._set_run(run)
        self.output_refresher = OutputRefresher(run)
        if self.correction_store.by_name:
            self.output_refresher.request_refresh()

    def reload_run_if_changed(self) -> None:
        """Read the journal again if another run has changed it. Raises `InputError` if it is gone."""
        with self._lock:
            if not self.run.is_current:
                self._set_run(StoredRun.read(self.directory))
                self.output_refresher.request_refresh()

    def get_status(self) -> dict[str, Any]:
        """Return JSON with a summary of each image, the class names, the verdict and the state of the outputs."""
        refresher = self.output_refresher
        # Read before the measurements, which are then at least as recent as this revision.
        outputs = {"is_current": refresher.is_current, "revision": refresher.revision, "error": refresher.error}
        unavailable_reasons = self._describe_unavailable_files()
        with self._lock:
            summaries = [
                self._summarize_image(image_id, name, unavailable_reasons.get(image_id, ""))
                for image_id, name in self.run.image_names_by_id.items()
            ]
            return {
                "images": summaries,
                "class_names": self.correction_store.extend_class_names(self.run.setup.class_names),
                "verdict": refresher.snapshot.verdict,
                "outputs": outputs,
            }

    def get_pixels(self, image_id: str) -> np.ndarray:
        """Return the upright image as (H, W, 3) uint8, in BGR order."""
        with self._lock:
            source_file = self.run.source_files[self._get_image_name(image_id)]
        return self._read_pixels_cached(source_file)

    def get_image_state(self, image_id: str) -> dict[str, Any]:
        """Return JSON with an image's size, version and corrections, and all of its objects in `added_objects`."""
        with self._lock:
            context = self.get_edit_context(image_id)
            height, width = context.image_size
            state = self._serialize_state(context, context.corrections, context.objects)
            return {"height": height, "width": width, **state}

    def get_measurements(self, image_id: str) -> ImageMeasurements:
        """Return an image's measurements. They include an edit only once the outputs have been refreshed."""
        with self._lock:
            return self._get_latest_measurements(self._get_image_name(image_id))

    def get_edit_context(self, image_id: str) -> EditContext:
        """Return a snapshot of an image's current corrections and objects."""
        with self._lock:
            name = self._get_image_name(image_id)
            result = self.run.reviewable_results[name]
            corrections = self._get_saved_corrections(name)
            if corrections is None:
                # The content hash is set on the first save.
                corrections = ImageCorrections(sha256="", size=(result.height, result.width))
            # The ids below the detection count are reserved for the model's objects.
            next_id = max(corrections.next_id, count_model_detections(result))
            corrections = corrections.model_copy(update={"next_id": next_id})
            objects = self._get_objects(name, corrections)
            read_pixels = partial(self._read_pixels_cached, self.run.source_files[name])
            return EditContext(image_id, name, corrections, objects, read_pixels, self._prompt_segmenter)

    def apply_edit(self, image_id: str, version: str, edit: Edit) -> dict[str, Any]:
        """Apply an edit, save the corrections, and schedule a refresh of the outputs.

        Args:
            version: the version of the image that the edit is based on.

        Returns:
            JSON with the image's new state, and the changes to its objects in `added_objects` and `removed_ids`.

        Raises:
            ImageNotFoundError: if the run has no image with this id.
            ImageUnavailableError: if the image's file has been moved, deleted or replaced.
            VersionConflictError: if `version` is not the current one.
            InputError: if the edit is invalid.
        """
        with self._lock:
            self._validate_version(image_id, version)
            context = self.get_edit_context(image_id)
            history = self._histories_by_id[image_id]

            if isinstance(edit, HistoryStep):
                corrections = self._save_corrections(context, history.peek_snapshot(edit.kind))
                history.record_step(edit.kind, context.corrections)
                return self._serialize_changes(context, corrections)

        if isinstance(edit, SetScale):
            self._validate_scale_is_settable()
        # The lock is released here, because a prompt can take seconds and must not block other requests.
        corrections = edit.apply(context)

        with self._lock:
            self._validate_version(image_id, version)
            corrections = self._save_corrections(context, corrections)
            history.record_edit(context.corrections)
            return self._serialize_changes(context, corrections)

    def _set_run(self, run: StoredRun) -> None:
        self.correction_store = CorrectionStore.read(run.directory)
        self.run = run
        # Part of each image's version, so that edits based on another run or another server are rejected.
        self._load_id = uuid.uuid4().hex[:8]
        results = run.reviewable_results
        self._model_measurements = {name: ImageMeasurements.from_result(result) for name, result in results.items()}
        self._stored_names = self.correction_store.match_images(results)
        self._read_pixels_cached = lru_cache(MAX_CACHED_IMAGES)(self._read_pixels)
        self._decode_model_objects_cached = lru_cache(MAX_CACHED_IMAGES)(self._decode_model_objects)

    def _get_image_name(self, image_id: str) -> str:
        """Return the name of an image of the run, after verifying that its file has the content of its result."""
        name = self.run.image_names_by_id.get(image_id)
        if name is None:
            raise ImageNotFoundError("This image is not in the current results.")
        self._source_verifier.require_path(self.run.source_files[name])
        return name

    def _describe_unavailable_files(self) -> dict[str, str]:
        """Return the reason for each image whose file is known to be unavailable, by image id."""
        run = self.run
        deadline = time.monotonic() + MAX_HASHING_SECONDS
        reasons = {}
        for image_id, name in run.image_names_by_id.items():
            source_file = run.source_files[name]
            if self._source_verifier.is_known_unavailable(source_file, may_hash=time.monotonic() < deadline):
                reasons[image_id] = describe_unavailable_file(source_file)
        return reasons

    def _read_pixels(self, source_file: SourceFile) -> np.ndarray:
        image = read_image(self._source_verifier.require_path(source_file))
        # The file may have been replaced while it was read.
        self._source_verifier.require_path(source_file)
        return image

    def _decode_model_objects(self, name: str) -> list[StoredObject]:
        detections, flag_masks = get_model_detections(self.run.reviewable_results[name])
        return to_stored_objects(detections, flag_masks)

    def _get_objects(self, name: str, corrections: ImageCorrections) -> list[StoredObject]:
        if corrections.objects is None:
            return self._decode_model_objects_cached(name)
        return corrections.objects

    def _get_saved_corrections(self, name: str) -> ImageCorrections | None:
        stored_name = self._stored_names.get(name)
        if stored_name is None:
            return None
        return self.correction_store.by_name[stored_name]

    def _get_version(self, name: str) -> str:
        corrections = self._get_saved_corrections(name)
        revision = 0 if corrections is None else corrections.revision
        return f"{self._load_id}.{revision}"

    def _get_latest_measurements(self, name: str) -> ImageMeasurements:
        snapshot = self.output_refresher.snapshot
        if snapshot.journal_signature == self.run.journal_signature and name in snapshot.measurements_by_name:
            return snapshot.measurements_by_name[name]

        measurements = self._model_measurements[name]
        corrections = self._get_saved_corrections(name)
        if corrections is not None and corrections.objects is not None:
            # The corrections may be based on another model, whose object ids do not match the journal's rows.
            return measurements._replace(object_rows_by_id={}, uncounted_ids=[])
        return measurements

    def _validate_version(self, image_id: str, version: str) -> None:
        if version != self._get_version(self._get_image_name(image_id)):
            raise VersionConflictError("Another tab or a new run has changed this image. Its current state is shown.")

    def _validate_scale_is_settable(self) -> None:
        """The objects of a video cannot be measured again, and all results of a lot must have the same unit."""
        setup = self.run.setup
        if setup.video_names and setup.build_job().scale.unit == "px":
            raise InputError("These results hold video in pixels. Run d2agri predict again with a scale.")

    def _validate_rescaled_images(self, name: str, corrections: ImageCorrections) -> None:
        """Reject a change of scale that would require measuring an unavailable image, which would lose its rows."""
        by_name = {other: self.correction_store.by_name[stored] for other, stored in self._stored_names.items()}
        old_store = CorrectionStore(self.correction_store.directory, by_name)
        new_store = CorrectionStore(self.correction_store.directory, by_name | {name: corrections})
        run_scale = self.run.setup.build_job().scale
        changes_unit = old_store.get_lot_scale(run_scale).unit != new_store.get_lot_scale(run_scale).unit
        for other_name, result in self.run.reviewable_results.items():
            other_corrections = by_name.get(other_name)
            size = (result.height, result.width)
            old_scale = old_store.get_image_scale(other_corrections, size)
            new_scale = new_store.get_image_scale(other_corrections, size)
            source_file = self.run.source_files[other_name]
            is_rescaled = changes_unit or old_scale != new_scale
            if is_rescaled and self._source_verifier.is_known_unavailable(source_file, may_hash=True):
                raise InputError(
                    f"This change of scale requires measuring {other_name} again, but "
                    f"{describe_unavailable_file(source_file)}. Restore it, or run d2agri predict again."
                )

    def _save_corrections(self, context: EditContext, corrections: ImageCorrections) -> ImageCorrections:
        """Save `corrections` as the revision after `context.corrections`, and return them as saved."""
        name = context.image_name
        previous = context.corrections
        if corrections.scale != previous.scale:
            self._validate_rescaled_images(name, corrections)
        # The revision and the next id never decrease, even when an undo restores an earlier snapshot.
        updates = {
            "sha256": previous.sha256 or self.run.source_files[name].get_content_hash(),
            "revision": previous.revision + 1,
            "next_id": max(previous.next_id, corrections.next_id),
        }
        corrections = corrections.model_copy(update=updates)
        with self.output_refresher.track_edit(self.run):
            self._stored_names[name] = self.correction_store.save(self._stored_names.get(name, name), corrections)
        return corrections

    def _summarize_image(self, image_id: str, name: str, unavailable_reason: str) -> dict[str, Any]:
        measurements = self._get_latest_measurements(name)
        corrections = self._get_saved_corrections(name)
        return {
            "id": image_id,
            "name": name,
            "version": self._get_version(name),
            "object_count": None if unavailable_reason else measurements.image_row.get("objects"),
            "flagged_count": measurements.flagged_count,
            "issue_text": measurements.image_row["problem"],
            "unavailable_reason": unavailable_reason,
            "is_checked": corrections is not None and corrections.checked,
        }

    def _serialize_state(
        self, context: EditContext, corrections: ImageCorrections, added_objects: Sequence[StoredObject]
    ) -> dict[str, Any]:
        history = self._histories_by_id[context.image_id]
        return {
            "version": self._get_version(context.image_name),
            "added_objects": [_serialize_object(stored, corrections.size) for stored in added_objects],
            "excluded_regions": encode_polygons(corrections.get_excluded_polygons()),
            "scale": None if corrections.scale is None else corrections.scale.model_dump(),
            "is_checked": corrections.checked,
            "is_corrected": corrections.objects is not None,
            "can_undo": bool(history.undo_stack),
            "can_redo": bool(history.redo_stack),
        }

    def _serialize_changes(self, context: EditContext, corrections: ImageCorrections) -> dict[str, Any]:
        """Serialize the state after an edit, with only the objects that differ from those of `context`."""
        old_objects_by_id = {stored.id: stored for stored in context.objects}
        new_objects = self._get_objects(context.image_name, corrections)
        # Objects are compared by identity, because those of the current model and of an earlier one share ids.
        unchanged_ids = {stored.id for stored in new_objects if old_objects_by_id.get(stored.id) is stored}
        added_objects = [stored for stored in new_objects if stored.id not in unchanged_ids]
        removed_ids = sorted(old_objects_by_id.keys() - unchanged_ids)
        return {**self._serialize_state(context, corrections, added_objects), "removed_ids": removed_ids}
