"""Construction of a `Scale` from user options, or from its serialized form in a summary."""

import math
import os
from pathlib import Path
from typing import Any

from d2agri.calibration.aruco_sheet import SheetScale
from d2agri.calibration.charuco import CameraCalibration
from d2agri.calibration.scale import MM_PER_INCH, PIXEL_SCALE, DpiTagScale, FixedScale, ReferenceScale, Scale
from d2agri.errors import InputError

# The scales whose serialized keys are their constructor's parameters.
_SCALE_CLASS_BY_SOURCE: dict[str, type[Scale]] = {
    "none": Scale,
    "mm_per_px": FixedScale,
    "dpi_tag": DpiTagScale,
    "sheet": SheetScale,
    "calibration": CameraCalibration,
}


def _parse_float(value: object) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None


def _parse_reference(reference: str) -> ReferenceScale:
    class_name, _, size_text = str(reference).rpartition("=")
    size_mm = _parse_float(size_text)
    if not class_name.strip() or size_mm is None:
        raise InputError(f"--reference must be CLASS=MM, such as coin=23.25, got {reference!r}.")
    return ReferenceScale(class_name.strip(), size_mm)


def _parse_dpi(dpi: float | str) -> float:
    parsed_dpi = _parse_float(dpi)
    if parsed_dpi is None or not 0 < parsed_dpi < math.inf:
        raise InputError(f"--dpi must be a positive number or 'file', got {dpi!r}.")
    return parsed_dpi


def build_scale(
    mm_per_px: float | None = None,
    reference: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    ignore_dpi: bool = False,
    dpi: float | str | None = None,
    sheet: bool = False,
) -> Scale:
    """Build the scale that the command-line options of the same names select.

    Args:
        mm_per_px: a constant scale.
        reference: "CLASS=MM", the class and size of a reference object in each image.
        calibration: the path of a file written by `d2agri calibrate`.
        ignore_dpi: whether a constant scale accepts images whose resolution tag contradicts it.
        dpi: a constant resolution, or "file" for each image's resolution tag.
        sheet: whether the objects lie on the printed calibration sheet.

    Returns:
        The selected scale; `PIXEL_SCALE` if no option selects one.

    Raises:
        InputError: if a value is invalid, or if more than one option selects a scale.
    """
    selected_count = sheet + sum(option is not None for option in (mm_per_px, reference, calibration, dpi))
    if selected_count > 1:
        raise InputError("Give only one of --dpi, --mm-per-px, --reference, --sheet and --calibration.")
    if reference is not None:
        return _parse_reference(reference)
    if calibration is not None:
        return CameraCalibration.load(Path(calibration))
    if dpi == "file":
        return DpiTagScale()
    if dpi is not None:
        return FixedScale(MM_PER_INCH / _parse_dpi(dpi), ignore_dpi)
    if mm_per_px is not None:
        return FixedScale(mm_per_px, ignore_dpi)
    if sheet:
        return SheetScale()
    return PIXEL_SCALE


def deserialize_scale(serialized_scale: dict[str, Any]) -> Scale:
    """Reconstruct a scale from the result of its `to_dict`."""
    fields = dict(serialized_scale)
    source = fields.pop("source")
    if source == "reference":
        return ReferenceScale(fields["class"], fields["diameter_mm"])
    return _SCALE_CLASS_BY_SOURCE[source](**fields)
