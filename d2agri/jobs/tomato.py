"""The tomato job: ripe fruit, its position in front of a depth camera, and a picking order."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from d2agri.calibration.scale import Scale
from d2agri.errors import InputError
from d2agri.io.images import read_depth_map
from d2agri.issues import Issue, IssueCode
from d2agri.jobs.base import Grading, Job, SampleData, Verdict, match_class_names
from d2agri.jobs.settings import JobSettings, StrictModel
from d2agri.measurement.color import extract_lab_pixels
from d2agri.measurement.contours import MeasuredInstance
from d2agri.results import ImageResult, InstanceResult, Row
from d2agri.results.image_result import ImageContent

# In CIELAB. Fruit that has begun to ripen has a positive a*, and gray has 0.
MAX_GREEN_A = -3
# Ripeness is judged at this quantile of a*, because leaves may cover much of a ripe fruit.
REDNESS_QUANTILE = 0.8
# The offset of the principal point from the image's center, as a fraction of the image's size.
MAX_PRINCIPAL_POINT_OFFSET = 0.1


class CameraIntrinsics(StrictModel):
    fx: PositiveFloat | None
    fy: PositiveFloat | None
    cx: float | None
    cy: float | None

    @model_validator(mode="after")
    def _validate_complete(self) -> Self:
        if len({value is None for _, value in self}) > 1:
            raise ValueError("either all of fx, fy, cx and cy must be set, or none")
        return self


class DepthSettings(StrictModel):
    suffix: Annotated[str, Field(pattern=r"^[^/]*\.\w+$")]
    folder: Path | None
    mm_per_unit: PositiveFloat
    min_mm: PositiveFloat
    max_mm: PositiveFloat

    @field_validator("folder")
    @classmethod
    def _resolve_directory(cls, directory: Path | None, info: ValidationInfo) -> Path | None:
        """The validation context is the directory of the settings file."""
        if directory is None:
            return None
        return Path(info.context or "") / directory


class TomatoSettings(JobSettings):
    class_name_keys = (*JobSettings.class_name_keys, "ripe_classes", "unripe_classes")

    ripe_classes: list[str]
    unripe_classes: list[str]
    camera: CameraIntrinsics
    depth: DepthSettings


class TomatoJob(Job):
    settings_class = TomatoSettings
    columns = ("pick_order", "x_mm", "y_mm", "z_mm", "diameter_mm")

    def __init__(self, settings: Any, class_names: Sequence[str], scale: Scale) -> None:
        super().__init__(settings, class_names, scale)
        self.fruit_classes = self.counted_classes
        ripe_classes = match_class_names(self.fruit_classes, settings.ripe_classes)
        unripe_classes = match_class_names(self.fruit_classes, settings.unripe_classes)
        unlisted_classes = self.fruit_classes - ripe_classes - unripe_classes
        if unlisted_classes and not ripe_classes and len(self.fruit_classes) > 1:
            raise InputError(f"ripe_classes of the tomato job must contain one of: {', '.join(class_names)}.")
        self.counted_classes = frozenset(ripe_classes or unlisted_classes)

    def describe_classes(self) -> list[str]:
        names = ", ".join(sorted(self.counted_classes)) or "none of the classes"
        return [f"Ripe, unless the fruit is green: {names}."]

    def format_caption(self, instance: InstanceResult) -> str:
        if not instance.grades["pick_order"]:
            return super().format_caption(instance)
        return f"pick {instance.grades['pick_order']}, at {instance.grades['z_mm']:.0f} mm"

    def is_auxiliary_file(self, path: Path) -> bool:
        depth_settings = self.settings.depth
        if not path.name.endswith(depth_settings.suffix):
            return False
        if depth_settings.folder is not None:
            return path.parent.resolve() == depth_settings.folder.resolve()
        # A bare extension would match the color images too.
        return not depth_settings.suffix.startswith(".")

    def includes_instance(self, instance: MeasuredInstance, pixels: np.ndarray) -> bool:
        """A one-class model gives all fruit the same class, so green fruit is excluded by its color."""
        if instance.name not in self.counted_classes:
            return False
        if not instance.mask.area:
            return True
        redness = np.quantile(extract_lab_pixels(pixels, instance.mask)[:, 1], REDNESS_QUANTILE)
        return bool(redness > MAX_GREEN_A)

    def _read_depth_mm(self, image: ImageContent) -> np.ndarray:
        """Return the (H, W) depth map that is aligned with `image`. An error's message is part of the `problem`."""
        if not isinstance(image.source, Path):
            raise InputError("depth images go with photo files only")
        height, width = image.pixels.shape[:2]
        camera = self.settings.camera
        principal_point = np.divide((camera.cx, camera.cy), (width, height))
        if np.abs(principal_point - 0.5).max() > MAX_PRINCIPAL_POINT_OFFSET:
            raise InputError("cx and cy are far from the photo's centre, so the intrinsics are for another resolution")

        depth_settings = self.settings.depth
        directory = depth_settings.folder or image.source.parent
        path = directory / (image.source.stem + depth_settings.suffix)
        depth = read_depth_map(path)
        if depth.shape != (height, width):
            raise InputError(f"{path} has another size than its photo, so it is not aligned with it")
        return depth * depth_settings.mm_per_unit

    def _locate_fruit(self, instance: MeasuredInstance, depth_mm: np.ndarray) -> Row:
        """Back-project the box's center at the median depth of the box's central half. Empty without a valid depth."""
        center = (instance.box[:2] + instance.box[2:]) / 2
        box_size = instance.box[2:] - instance.box[:2]
        left, top = (center - box_size / 4).astype(int)
        right, bottom = np.ceil(center + box_size / 4).astype(int)
        depths = depth_mm[top:bottom, left:right]
        valid_depths = depths[(depths >= self.settings.depth.min_mm) & (depths <= self.settings.depth.max_mm)]
        if not valid_depths.size:
            return {}

        camera = self.settings.camera
        focal_lengths = (camera.fx, camera.fy)
        z = float(np.median(valid_depths))
        x, y = ((center - (camera.cx, camera.cy)) * z / focal_lengths).tolist()
        diameter = None if instance.is_truncated else float((box_size * z / focal_lengths).mean())
        return {"x_mm": x, "y_mm": y, "z_mm": z, "diameter_mm": diameter}

    def grade_instances(self, image: ImageContent) -> Grading:
        image_values = {"unripe": sum(instance.name in self.fruit_classes for instance in image.uncounted_instances)}
        grades: list[Row] = [{} for _ in image.counted_indices]
        if self.settings.camera.fx is None:
            return Grading(instance_grades=grades, image_values=image_values)
        try:
            depth_mm = self._read_depth_mm(image)
        except InputError as error:
            issue = Issue(IssueCode.NO_DEPTH, {"reason": str(error)})
            return Grading(instance_grades=grades, image_values=image_values, issues=[issue])

        grades = [self._locate_fruit(instance, depth_mm) for instance in image.counted_instances]
        # The nearest fruit is picked first, because it occludes and blocks the fruit behind it.
        positions = [position for position in grades if position]
        positions.sort(key=lambda position: math.hypot(position["x_mm"], position["y_mm"], position["z_mm"]))
        for pick_order, position in enumerate(positions, 1):
            position["pick_order"] = pick_order
        return Grading(instance_grades=grades, image_values=image_values)

    def is_empty(self, result: ImageResult) -> bool:
        return not result.instances and not result.job_values.get("unripe")

    def aggregate_sample(self, sample: SampleData) -> Verdict:
        located_count = sum(instance.grades["z_mm"] is not None for instance in sample.instances)
        figures = {
            "ripe": len(sample.instances),
            "unripe": sum(image.job_values.get("unripe", 0) for image in sample.images),
            "located": located_count,
        }
        headline = f"{len(sample.instances)} ripe fruit, "
        if self.settings.camera.fx:
            headline += f"{located_count} with a position"
        else:
            headline += "no positions without the camera's intrinsics"
        return Verdict(headline=headline, figures=figures, sample_values=figures)
