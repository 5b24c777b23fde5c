"""`d2agri calibrate` and `d2agri sheet`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from d2agri.calibration import aruco_sheet, charuco
from d2agri.calibration.charuco import CameraCalibration
from d2agri.calibration.scale import MM_PER_INCH
from d2agri.errors import InputError
from d2agri.io.images import read_image_with_metadata
from d2agri.io.sources import list_inputs
from d2agri.utils.filesystem import atomic_write
from d2agri.utils.output_protection import validate_not_exists


def _write_page(path: Path, page: np.ndarray, dpi: float, option: str) -> None:
    """Write a grayscale `page` at its physical size. `option` is the command-line option that sets `path`."""
    if path.suffix.lower() not in (".pdf", ".png"):
        raise InputError(f"{option} must end in .pdf or .png, got {path}.")
    validate_not_exists(path, option)
    with atomic_write(path) as temporary_path:
        Image.fromarray(page).save(temporary_path, dpi=(dpi, dpi), quality=100)


def write_board(path: Path) -> None:
    """Write the printable ChArUco board to `path`, a .pdf or .png file that does not exist."""
    _write_page(path, charuco.draw_board(), charuco.DPI, "--board")


def write_sheet(path: Path, paper: str = "a4", dark: bool = False) -> None:
    """Write the printable calibration sheet.

    Args:
        path: a .pdf or .png file that does not exist.
        paper: "a4" or "letter", in any letter case.
        dark: whether the field is dark, for light objects.
    """
    if paper.lower() not in aruco_sheet.PAPER_SIZES_MM:
        raise InputError(f"--paper must be {' or '.join(aruco_sheet.PAPER_SIZES_MM)}, got {paper!r}.")
    page = aruco_sheet.draw_sheet(aruco_sheet.SheetLayout(paper.lower(), dark))
    _write_page(path, page, MM_PER_INCH * aruco_sheet.PX_PER_MM, "--out")


def calibrate(
    photos: Sequence[Path], out: Path, square_mm: float = charuco.SQUARE_MM, distance_mm: float | None = None
) -> CameraCalibration:
    """Calibrate a fixed camera from images of the ChArUco board, and write the calibration file.

    Args:
        photos: image files or directories. The first image shows the board on the plane of the objects.
        out: the JSON file to write, which must not exist.
        square_mm: the measured side length of a printed square.
        distance_mm: the distance from the lens to the board, which enables the thickness correction.

    Returns:
        The calibration that was written.
    """
    validate_not_exists(out)
    images = {name: read_image_with_metadata(path) for name, path in list_inputs(photos).images.items()}
    if not images:
        raise InputError("Calibration requires image files, but the inputs contain none.")
    pixels_by_name = {name: image.pixels for name, image in images.items()}
    first_image = next(iter(images.values()))
    calibration = charuco.calibrate_camera(pixels_by_name, square_mm, distance_mm, first_image.focal_px)
    calibration.save(out)
    return calibration
