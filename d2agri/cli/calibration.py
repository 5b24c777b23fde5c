"""The commands that print calibration targets, and calibrate a camera."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from d2agri.cli.terminal import print_result, terminal_session
from d2agri.errors import InputError


def run_calibrate(
    image_paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PHOTOS]...", help="The board in the objects' plane; then, optionally, at other angles."),
    ] = None,
    output_path: Annotated[Path, Option("--out", help="The calibration file to write.")] = Path("calibration.json"),
    board_path: Annotated[Path | None, Option("--board", help="Draw the board into this .pdf or .png instead.")] = None,
    square_mm: Annotated[float, Option(help="The measured side of a printed square.")] = 25.0,
    distance_mm: Annotated[float | None, Option(help="From the lens to the board, to correct for thickness.")] = None,
) -> None:
    """Draw a ChArUco board, or calibrate a camera from images of it."""
    with terminal_session():
        from d2agri.workflows.calibration import calibrate, write_board

        if bool(image_paths) == bool(board_path):
            raise InputError("Give either --board FILE.pdf to draw the board, or photos of it.")
        if board_path:
            write_board(board_path)
            print_result(
                f"Print {board_path} on A4 at 100%. Its squares should measure 25 mm; if not, give --square-mm."
            )
            return
        calibration = calibrate(image_paths or (), output_path, square_mm, distance_mm)

    print_result(f"Wrote {output_path}. The board's corners fit to {calibration.error_px:.2f} px.")
    if calibration.camera:
        print_result(f"The camera is {calibration.camera[2]:.0f} mm above the board.")
    else:
        print_result("To correct for the objects' thickness, give --distance-mm, or add a photo of the tilted board.")


def run_sheet(
    output_path: Annotated[Path, Option("--out", help="The .pdf or .png to write.")] = Path("sheet.pdf"),
    paper: Annotated[str, Option(help="a4 or letter.")] = "a4",
    dark: Annotated[bool, Option("--dark", help="A black field, for light objects.")] = False,
) -> None:
    """Draw the calibration sheet, which gives hand-held photos their scale and white balance."""
    with terminal_session():
        from d2agri.workflows.calibration import write_sheet

        write_sheet(output_path, paper, dark)
    print_result(f"Print {output_path} at 100%, lay the objects in its field, and give predict --sheet.")
