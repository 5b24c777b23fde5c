"""Manual corrections, stored as one JSON file for each image in the output directory's `corrections` subdirectory.

The field names of the models in this module are the keys of those files.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import cv2
import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from d2agri.calibration.scale import FixedScale, Scale, UnavailableScale
from d2agri.data.formats.coco import to_coco_annotations
from d2agri.data.rle import decode_rle
from d2agri.errors import InputError
from d2agri.measurement.quality_flags import QualityFlag, QualityFlagMasks
from d2agri.results import ImageResult
from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import compute_box_centers
from d2agri.utils.filesystem import read_json, validate_format_version, write_text

CORRECTIONS_DIRECTORY = "corrections"
FORMAT_VERSION = 1


def _validate_flat_polygon(coordinates: list[float]) -> list[float]:
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(f"a polygon requires the x and y of at least three points, got {len(coordinates)} numbers")
    return coordinates


type ChangeKind = Literal["added", "redrawn", "split", "joined", "reclassified"]
FlatPolygon = Annotated[list[float], AfterValidator(_validate_flat_polygon)]  # x1, y1, x2, y2, ... as in COCO


class FrozenModel(BaseModel):
    """Immutable, and rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)


class RunLengthMask(FrozenModel):
    """COCO's compressed run-length encoding."""

    size: tuple[int, int]
    counts: str


class StoredObject(FrozenModel):
    """One object of a corrected image.

    Attributes:
        id: never reused within an image.
        name: its class.
        doubts: the quality flags that the model gave it.
        change: the edit that produced it. None for an object of the model.
    """

    id: int
    name: Annotated[str, Field(min_length=1)]
    score: float = 1.0
    box: tuple[float, float, float, float]
    segmentation: list[FlatPolygon] | RunLengthMask | None = None
    doubts: tuple[QualityFlag, ...] = ()
    change: ChangeKind | None = None

    def decode_mask(self, height: int, width: int) -> Mask | None:
        """Return its mask in an image of this size, or None if it has only a box."""
        if isinstance(self.segmentation, RunLengthMask):
            return decode_rle(self.segmentation.model_dump())
        if not self.segmentation:
            return None
        return Mask.from_polygons([np.reshape(polygon, (-1, 2)) for polygon in self.segmentation], height, width)


def to_stored_objects(detections: Detections, flag_masks: QualityFlagMasks) -> list[StoredObject]:
    """Convert detections and their quality flags. Each object's id is its index."""
    annotations = to_coco_annotations(detections, 0)
    return [
        StoredObject(
            id=index,
            name=class_name,
            score=detections.scores[index],
            box=detections.boxes[index].tolist(),
            segmentation=annotations[index].get("segmentation"),
            doubts=tuple(flag for flag, is_flagged in flag_masks.items() if is_flagged[index]),
        )
        for index, class_name in enumerate(detections.names)
    ]


def to_detections(objects: Sequence[StoredObject], class_names: Sequence[str], height: int, width: int) -> Detections:
    """Convert stored objects, whose classes must be among `class_names`, for an image of this size."""
    return Detections.from_arrays(
        [stored.box for stored in objects],
        [class_names.index(stored.name) for stored in objects],
        class_names,
        height,
        width,
        [stored.score for stored in objects],
        [stored.decode_mask(height, width) for stored in objects],
    )


class TwoPointScale(FrozenModel):
    """A scale from two points in an image, and their distance in millimeters.

    Attributes:
        for_all: applies it to all images of this size that have no scale of their own.
        time: when it was set, in Unix time. Of several with `for_all`, the latest applies.
    """

    MIN_DISTANCE_PX: ClassVar[int] = 5

    points: tuple[tuple[float, float], tuple[float, float]]
    mm: PositiveFloat
    for_all: bool = False
    time: float = 0

    def model_post_init(self, context: Any) -> None:
        if self.distance_px < self.MIN_DISTANCE_PX:
            raise ValueError(f"points must be at least {self.MIN_DISTANCE_PX} px apart, got {self.distance_px:g}")

    @property
    def distance_px(self) -> float:
        return float(np.hypot(*np.subtract(*self.points)))


class CorrectedDetections(NamedTuple):
    """The objects of an image outside its excluded regions."""

    detections: Detections
    flag_masks: QualityFlagMasks
    ids: list[int]  # for each detection
    changes: list[ChangeKind | None]  # for each detection
    excluded_ids: list[int]


class ImageCorrections(FrozenModel):
    """The corrections of one image.

    Attributes:
        revision: the number of edits so far.
        sha256: of the image's file.
        size: the image's (height, width).
        checked: whether a person has confirmed all of its objects.
        left_out: the excluded regions.
        next_id: the id of the next new object.
        removed: how many of the model's objects were removed.
        objects: all objects of the image, or None while they are still the model's.
    """

    format: int = FORMAT_VERSION
    revision: int = 0
    sha256: str
    size: tuple[PositiveInt, PositiveInt]
    checked: bool = False
    scale: TwoPointScale | None = None
    left_out: list[FlatPolygon] = []
    next_id: int = 0
    removed: int = 0
    objects: list[StoredObject] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises `InputError` if the file is invalid or has a newer format."""
        content = read_json(path)
        if isinstance(content, dict) and isinstance(content.get("format"), int):
            validate_format_version(path, content["format"], FORMAT_VERSION)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"])) or "the file"
            raise InputError(
                f"{path}: not a valid corrections file ({key}: {first_error['msg']}). Repair it, or move it away."
            ) from error

    def get_excluded_polygons(self) -> list[np.ndarray]:
        """Return the (K, 2) vertices of each excluded region."""
        return [np.reshape(polygon, (-1, 2)) for polygon in self.left_out]

    def is_included(self, boxes: np.ndarray) -> np.ndarray:
        """Return (N,) booleans: whether the center of each of the (N, 4) `boxes` is outside all excluded regions."""
        polygons = [polygon.astype(np.float32) for polygon in self.get_excluded_polygons()]
        is_included = [
            all(cv2.pointPolygonTest(polygon, center, measureDist=False) < 0 for polygon in polygons)
            for center in compute_box_centers(boxes).tolist()
        ]
        return np.array(is_included, bool)

    def filter_model_detections(
        self, detections: Detections, flag_masks: QualityFlagMasks, class_names: Sequence[str]
    ) -> CorrectedDetections:
        """Apply the excluded regions to the model's detections, and index their classes by `class_names`."""
        ids = list(range(len(detections)))
        return self._exclude_regions(detections.with_classes(class_names), flag_masks, ids, [None] * len(ids))

    def decode_objects(self, class_names: Sequence[str]) -> CorrectedDetections:
        """Return `objects` outside the excluded regions, with their classes indexed by `class_names`."""
        objects = self.objects or []
        flags = {flag for stored in objects for flag in stored.doubts}
        return self._exclude_regions(
            to_detections(objects, class_names, *self.size),
            {flag: np.array([flag in stored.doubts for stored in objects]) for flag in flags},
            [stored.id for stored in objects],
            [stored.change for stored in objects],
        )

    def _exclude_regions(
        self,
        detections: Detections,
        flag_masks: QualityFlagMasks,
        ids: Sequence[int],
        changes: Sequence[ChangeKind | None],
    ) -> CorrectedDetections:
        keep_indices = np.flatnonzero(self.is_included(detections.boxes))
        included_ids = [ids[index] for index in keep_indices]
        return CorrectedDetections(
            detections=detections[keep_indices],
            flag_masks={flag: is_flagged[keep_indices] for flag, is_flagged in flag_masks.items()},
            ids=included_ids,
            changes=[changes[index] for index in keep_indices],
            excluded_ids=sorted(set(ids) - set(included_ids)),
        )


@dataclass(frozen=True)
class ManualLotScale(UnavailableScale):
    """The scale of a lot in pixels, once a `TwoPointScale` has given some of its images millimeters."""

    reason: str = "its scale has not been set by two points"

    def to_dict(self) -> dict[str, Any]:
        return {"source": "two points"}


def _qualify_name(name: str, content_hash: str) -> str:
    """Return the stored name for an image whose own name is taken by the corrections of another image."""
    return f"{name}.{content_hash[:8]}"


class CorrectionStore:
    """The corrections in one output directory.

    Attributes:
        directory: the `corrections` subdirectory.
        by_name: by stored name, which is the name that the image had when it was first corrected. See `match_images`.
    """

    def __init__(self, directory: Path, by_name: dict[str, ImageCorrections]) -> None:
        self.directory = directory
        self.by_name = by_name
        # The last saved objects and their JSON, by `id()`, because an edit changes one object of thousands. The cache
        # holds the objects so that their `id()` is not reused.
        self._json_cache: dict[int, tuple[StoredObject, str]] = {}

    @classmethod
    def read(cls, output_directory: Path) -> Self:
        """Read all corrections in an output directory. Raises `InputError` if a file is invalid."""
        directory = output_directory / CORRECTIONS_DIRECTORY
        by_name = {}
        for path in sorted(directory.rglob("*.json")):
            if not path.name.startswith("."):
                name = path.relative_to(directory).as_posix().removesuffix(".json")
                by_name[name] = ImageCorrections.read(path)
        return cls(directory, by_name)

    def save(self, name: str, corrections: ImageCorrections) -> str:
        """Write an image's corrections atomically. Those of a different image are never replaced.

        Args:
            name: the image's stored name from `match_images` or, if it has none, its name.

        Returns:
            The stored name.
        """
        previous = self.by_name.get(name)
        if previous is not None and previous.sha256 != corrections.sha256:
            name = _qualify_name(name, corrections.sha256)
        write_text(self.directory / f"{name}.json", self._serialize_corrections(corrections))
        self.by_name[name] = corrections
        return name

    def match_images(self, results: Mapping[str, ImageResult]) -> dict[str, str]:
        """Return the stored name of each still image among `results` that has corrections, by image name.

        Corrections apply only to the content that they were made on, and follow it to any name. Of equal images, each
        keeps its own corrections, as their labels may differ. Only results without a hash cause files to be read.
        """
        # The items are copied, because another thread may save meanwhile.
        stored_items = list(self.by_name.items())
        if not stored_items:
            return {}
        stored_names_by_hash = defaultdict(list)
        for stored_name, corrections in sorted(stored_items, key=lambda pair: -pair[1].revision):
            stored_names_by_hash[corrections.sha256].append(stored_name)

        matches = {}
        unmatched_candidates = {}
        for name, result in results.items():
            if not result.is_image or result.source_file is None:
                continue
            content_hash = result.source_file.get_content_hash()
            if content_hash is None:
                if name in self.by_name:
                    matches[name] = name
                continue
            candidates = stored_names_by_hash[content_hash]
            exact_names = [stored for stored in candidates if stored in (name, _qualify_name(name, content_hash))]
            if exact_names:
                matches[name] = exact_names[0]
            else:
                unmatched_candidates[name] = candidates

        claimed_names = set(matches.values())
        for name, candidates in unmatched_candidates.items():
            for stored_name in candidates:
                if stored_name not in claimed_names or PurePosixPath(stored_name).name == PurePosixPath(name).name:
                    matches[name] = stored_name
                    break
        return matches

    def _serialize_corrections(self, corrections: ImageCorrections) -> str:
        """Return JSON with one line for each object."""
        header = corrections.model_dump_json(exclude_none=True, exclude={"objects"})
        if corrections.objects is None:
            return header
        self._json_cache = {
            id(stored): self._json_cache.get(id(stored)) or (stored, stored.model_dump_json(exclude_none=True))
            for stored in corrections.objects
        }
        object_lines = ",\n".join(line for _, line in self._json_cache.values())
        return f'{header.removesuffix("}")},"objects":[\n{object_lines}\n]}}\n'

    def extend_class_names(self, class_names: Sequence[str]) -> tuple[str, ...]:
        """Return `class_names`, followed by the classes that only the corrections have."""
        used_names = {stored.name for corrections in self.by_name.values() for stored in corrections.objects or ()}
        return (*class_names, *sorted(used_names - set(class_names)))

    def get_lot_scale(self, run_scale: Scale) -> Scale:
        """Return `run_scale`, unless it is in pixels and any image has a `TwoPointScale`."""
        if run_scale.unit == "px" and any(corrections.scale for corrections in self.by_name.values()):
            return ManualLotScale()
        return run_scale

    def get_image_scale(self, corrections: ImageCorrections | None, size: tuple[int, int]) -> Scale | None:
        """Return the scale that a `TwoPointScale` gives an image, or None.

        Args:
            corrections: the image's own.
            size: its (height, width). A shared scale applies in either orientation.
        """
        two_points = corrections.scale if corrections else None
        if two_points is None or two_points.for_all:
            shared_scales = [
                other.scale
                for other in self.by_name.values()
                if other.scale and other.scale.for_all and sorted(other.size) == sorted(size)
            ]
            two_points = max(shared_scales, key=lambda scale: scale.time, default=None)
        if two_points is None:
            return None
        return FixedScale(two_points.mm / two_points.distance_px, ignore_dpi=True)
