"""The seedling job: growth stages, canopy areas and a map of the tray."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Self

import cv2
import numpy as np
from pydantic import PositiveInt, model_validator

from d2agri.errors import InputError
from d2agri.issues import Issue, IssueCode
from d2agri.jobs.base import Grading, Job, SampleData, Verdict, build_frequency_table
from d2agri.jobs.settings import JobSettings, StrictModel
from d2agri.measurement.contours import MeasuredInstance
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results import Row
from d2agri.results.image_result import ImageContent
from d2agri.structures import Mask
from d2agri.structures.polygons import apply_homography, box_to_corners

CELLS_TABLE = "cells"
CELLS_FILE = "cells.csv"

Point = tuple[float, float]


class TraySettings(StrictModel):
    rows: PositiveInt | None
    columns: PositiveInt | None
    corners: tuple[Point, Point, Point, Point] | None

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        if bool(self.rows) != bool(self.columns) or (self.corners and not self.rows):
            raise ValueError("a tray requires both rows and columns")
        if self.corners and not cv2.isContourConvex(np.array(self.corners, np.float32)):
            raise ValueError("corners must be in the order top left, top right, bottom right, bottom left")
        return self


class SeedlingSettings(JobSettings):
    tray: TraySettings


def _compute_grid_lines(row_count: int, column_count: int, grid_to_image: np.ndarray) -> list[np.ndarray]:
    """Return the (2, 2) end points, in the image, of the lines between the cells."""
    horizontal_lines = [[(0, y), (column_count, y)] for y in range(row_count + 1)]
    vertical_lines = [[(x, 0), (x, row_count)] for x in range(column_count + 1)]
    return [apply_homography(line, grid_to_image) for line in horizontal_lines + vertical_lines]


def _compute_canopy_area(instances: Sequence[MeasuredInstance]) -> float | None:
    """Return the area of the union of the instances, or None if one has only a box or none has a size."""
    areas = [instance.sizes.area for instance in instances if instance.sizes]
    if not areas or any(QualityFlag.BOX_ONLY in instance.flags for instance in instances):
        return None
    masks = [instance.mask for instance in instances if instance.sizes]
    union_fraction = Mask.union(masks).area / sum(mask.area for mask in masks)
    return union_fraction * sum(areas)


class SeedlingJob(Job):
    settings_class = SeedlingSettings
    columns = ("stage", "row", "column")
    output_files = (CELLS_FILE,)
    overview_columns = ("emergence_percent",)
    settings: SeedlingSettings

    @property
    def canopy_column(self) -> str:
        return f"canopy_{self.get_size_column('area')}"

    def validate_video(self) -> None:
        if self.settings.tray.rows:
            raise InputError("A tray map requires still images. For video, leave tray.rows and tray.columns empty.")

    def grade_instances(self, image: ImageContent) -> Grading:
        instances = image.counted_instances
        grades: list[Row] = [{"stage": instance.name} for instance in instances]
        tray = self.settings.tray
        if not tray.rows or not tray.columns:
            return Grading(instance_grades=grades)

        height, width = image.pixels.shape[:2]
        tray_corners = np.array(tray.corners or box_to_corners((0, 0, width, height)), np.float32)
        # Cells outside the image would be counted as empty.
        half_cell_size = np.ptp(tray_corners, axis=0) / (tray.columns, tray.rows) / 2
        if (tray_corners < -half_cell_size).any() or (tray_corners > half_cell_size + np.array([width, height])).any():
            return Grading(instance_grades=grades, issues=[Issue(IssueCode.TRAY_OUTSIDE_IMAGE)])

        grid_corners = box_to_corners((0, 0, tray.columns, tray.rows)).astype(np.float32)
        image_to_grid = cv2.getPerspectiveTransform(tray_corners, grid_corners)
        instances_by_cell = defaultdict(list)
        for instance, instance_grades in zip(instances, grades, strict=True):
            x, y = apply_homography([instance.center], image_to_grid)[0]
            if 0 <= x < tray.columns and 0 <= y < tray.rows:
                row = int(y) + 1
                column = int(x) + 1
                instance_grades.update(row=row, column=column)
                instances_by_cell[row, column].append(instance)

        cells = [
            {"photo": image.name, "row": row, "column": column, **self._describe_cell(instances_by_cell[row, column])}
            for row, column in product(range(1, tray.rows + 1), range(1, tray.columns + 1))
        ]
        return Grading(
            instance_grades=grades,
            image_values=self._compute_tray_statistics(cells),
            tables={CELLS_TABLE: cells},
            guide_lines=_compute_grid_lines(tray.rows, tray.columns, np.linalg.inv(image_to_grid)),
        )

    def _describe_cell(self, instances: Sequence[MeasuredInstance]) -> Row:
        """All instances in a cell, such as separate leaves, are one plant."""
        stage_counts = Counter(instance.name for instance in instances)
        return {
            "objects": len(instances),
            "stage": stage_counts.most_common(1)[0][0] if instances else None,
            self.canopy_column: _compute_canopy_area(instances),
            "cut_by_edge": any(instance.is_truncated for instance in instances),
        }

    def _compute_tray_statistics(self, cells: Sequence[Row]) -> Row:
        empty_count = sum(not cell["objects"] for cell in cells)
        canopy_column = self.canopy_column
        areas = np.array([cell[canopy_column] for cell in cells if cell[canopy_column] and not cell["cut_by_edge"]])
        uniformity_percent = None
        if len(areas) > 1:
            uniformity_percent = max(100 * (1 - areas.std(ddof=1) / areas.mean()), 0.0)
        return {
            "cells": len(cells),
            "empty_cells": empty_count,
            "emergence_percent": 100 * (1 - empty_count / len(cells)),
            "uniformity_percent": uniformity_percent,
        }

    def aggregate_sample(self, sample: SampleData) -> Verdict:
        stage_table = build_frequency_table([instance.grades["stage"] for instance in sample.instances], "stage")
        stage_counts = {row["stage"]: row["count"] for row in stage_table}
        cells = [cell for image in sample.images for cell in image.job_tables.get(CELLS_TABLE, ())]
        if not cells:
            return Verdict(
                headline=f"{len(sample.instances)} plants",
                figures={"stages": stage_counts},
                tables={"Stages": stage_table},
            )

        statistics = self._compute_tray_statistics(cells)
        statistics["outside_tray"] = sum(instance.grades["row"] is None for instance in sample.instances)
        return Verdict(
            headline=(
                f"{statistics['emergence_percent']:.1f}% emergence: "
                f"{statistics['empty_cells']} of {statistics['cells']} cells are empty"
            ),
            figures={"stages": stage_counts, **statistics},
            sample_values=statistics,
            tables={"Stages": stage_table, "Trays": [statistics]},
            grid=cells,
            files={CELLS_FILE: cells},
        )
