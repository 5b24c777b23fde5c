"""The measurements of one image, as the review page shows them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from d2agri.measurement.quality_flags import QualityFlag
from d2agri.reporting.columns import describe_columns, get_display_values
from d2agri.reporting.tables import collect_columns
from d2agri.results import ImageResult, Row

# templates/scripts/image-document.js and sidebar.js rely on this order.
LEADING_COLUMNS = ("object", "class", "flags")


def count_model_detections(result: ImageResult) -> int:
    """Return the number of detections in an image's result from the journal. Their indices are their object ids."""
    assert result.encoded_detections is not None
    return len(result.encoded_detections.annotations)


class ImageMeasurements(NamedTuple):
    """The table rows of one image.

    Attributes:
        image_row: its row of photos.csv.
        object_rows_by_id: its rows of objects.csv, by object id.
        uncounted_ids: the objects that have no row, such as references and those in excluded regions.
        flagged_count: the number of objects with a quality flag other than `CUT_BY_EDGE`.
    """

    image_row: Row
    object_rows_by_id: dict[int, Row]
    uncounted_ids: list[int]
    flagged_count: int

    @classmethod
    def from_result(cls, result: ImageResult) -> Self:
        """Collect the rows of a result, which may be corrected or failed."""
        detection_ids: Sequence[int] = ()
        excluded_ids: Sequence[int] = ()
        if result.corrections is not None:
            detection_ids = result.corrections.detection_ids
            excluded_ids = result.corrections.excluded_ids
        elif result.encoded_detections is not None:
            detection_ids = range(count_model_detections(result))

        object_rows_by_id = {
            detection_ids[instance.detection_index]: row
            for instance, row in zip(result.instances, result.rows, strict=True)
            if instance.detection_index is not None
        }
        uncounted_ids = sorted({*detection_ids, *excluded_ids} - object_rows_by_id.keys())
        flagged_count = sum(bool(instance.quality_flags - {QualityFlag.CUT_BY_EDGE}) for instance in result.instances)
        return cls(result.row, object_rows_by_id, uncounted_ids, flagged_count)

    def to_json(self) -> dict[str, Any]:
        """Return the column descriptions, and each row as a list of values rounded for display."""
        object_rows = list(self.object_rows_by_id.values())
        other_names = [name for name in collect_columns(object_rows) if name not in ("photo", *LEADING_COLUMNS)]
        object_columns = describe_columns(object_rows, [*LEADING_COLUMNS, *other_names])
        image_columns = describe_columns([self.image_row], list(self.image_row))
        return {
            "object_columns": object_columns,
            "object_values_by_id": {
                object_id: get_display_values(row, object_columns) for object_id, row in self.object_rows_by_id.items()
            },
            "uncounted_ids": self.uncounted_ids,
            "image_columns": image_columns,
            "image_values": get_display_values(self.image_row, image_columns),
        }
