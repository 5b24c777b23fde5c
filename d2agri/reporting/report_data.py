"""The tables and previews of a lot, from which report.html and results.xlsx are rendered."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d2agri.io.images import ImageSource
from d2agri.jobs.base import Job, Verdict
from d2agri.results import Row


@dataclass(frozen=True)
class ImagePreview:
    """What the report displays of one image or video.

    Attributes:
        source: the input. None for a video.
        overlay_path: relative to the output directory.
        polygons: by object number, a (K, 2) polygon for each connected component. Empty for a video.
        embedded_image: the result of `build_page_image`. May be empty for an interrupted video.
    """

    source: ImageSource | None
    overlay_path: str
    polygons: Mapping[int, list[np.ndarray]]
    embedded_image: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """A `LotResult` in tabular form.

    Attributes:
        summary: the content of summary.json.
        object_columns: the columns of objects.csv.
        object_rows: the rows of objects.csv.
        image_rows: the rows of photos.csv.
        sample_rows: the rows of samples.csv.
        previews: by input name, for the inputs that could be read.
        distributions: by column, the (N,) values of a histogram.
    """

    output_directory: Path
    job: Job
    verdict: Verdict
    summary: dict[str, Any]
    object_columns: list[str]
    object_rows: list[Row]
    image_rows: list[Row]
    sample_rows: list[Row]
    previews: Mapping[str, ImagePreview]
    distributions: Mapping[str, np.ndarray]
