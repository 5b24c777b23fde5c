"""The identity and location of the file that a result was computed from."""

import base64
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from d2agri.errors import InputError
from d2agri.io.images import read_image, resize_image
from d2agri.utils.filesystem import get_file_signature, to_absolute_path
from d2agri.utils.hashing import compute_file_hash

# In these formats, different images of equal dimensions usually have equal file sizes.
UNCOMPRESSED_SUFFIXES = frozenset({".bmp", ".dib", ".pbm", ".pgm", ".pnm", ".ppm", ".tga", ".tif", ".tiff"})
# An image is compared with its preview by local means, which JPEG compression preserves.
PREVIEW_WINDOW_SIZE = (8, 8)
MAX_PREVIEW_DIFFERENCE = 8  # in gray levels


def _matches_preview(path: Path, preview_url: str) -> bool:
    """Return whether the image at `path` shows the same scene as the JPEG in the data URL `preview_url`."""
    try:
        image = read_image(path)
    except InputError:
        return False
    _, _, encoded_jpeg = preview_url.partition(",")
    preview = cv2.imdecode(np.frombuffer(base64.b64decode(encoded_jpeg), np.uint8), cv2.IMREAD_GRAYSCALE)
    assert preview is not None
    gray_image = cv2.cvtColor(resize_image(image, *preview.shape), cv2.COLOR_BGR2GRAY)
    differences = cv2.blur(gray_image.astype(np.int16) - preview, PREVIEW_WINDOW_SIZE)
    return bool(np.abs(differences).max() <= MAX_PREVIEW_DIFFERENCE)


class SourceFile(NamedTuple):
    """An input file. `sha256` identifies it, and the paths only say where to look for it.

    Attributes:
        path: absolute. `read_journal` resolves it against the output directory's current location.
        signature: (size in bytes, modification time in ns) from before the file was read.
        sha256: of its content. None in a journal of format 1, and for a file that could not be opened.
        fallback_path: its location before the output directory was moved or copied, if that is not `path`.
        preview_url: the report's preview of the image as a data URL. Only set if `sha256` is None.
    """

    path: str
    signature: tuple[int, ...]
    sha256: str | None = None
    fallback_path: str | None = None
    preview_url: str | None = None

    @property
    def candidate_paths(self) -> list[Path]:
        return [Path(path) for path in (self.path, self.fallback_path) if path is not None]

    def matches_file(self, path: Path) -> bool:
        """Return whether the file at `path` has this content. This reads the whole file.

        Without `sha256`, the evidence is an equal signature or, because copying changes the modification time, the
        equal size. An uncompressed image must then also match its preview.
        """
        signature = get_file_signature(path)
        if signature is None or signature[0] != self.signature[0]:
            return False
        if self.sha256 is not None:
            return compute_file_hash(path) == self.sha256
        if tuple(signature) == self.signature or path.suffix.lower() not in UNCOMPRESSED_SUFFIXES:
            return True
        return self.preview_url is not None and _matches_preview(path, self.preview_url)

    def find_path(self) -> Path | None:
        """Return the first of `candidate_paths` that has this content, or None."""
        return next(filter(self.matches_file, self.candidate_paths), None)

    def require_path(self) -> Path:
        """Return the result of `find_path`, and raise `InputError` if the file is missing or has been replaced."""
        path = self.find_path()
        if path is not None:
            return path
        state = "replaced" if Path(self.path).exists() else "moved or deleted"
        raise InputError(f"{self.path} has been {state} since the run. Restore it, or run d2agri predict again.")

    def get_content_hash(self) -> str | None:
        """Return `sha256` or, if the journal has none, the hash of the file at `find_path`."""
        if self.sha256 is not None:
            return self.sha256
        path = self.find_path()
        return None if path is None else compute_file_hash(path)


def describe_source_file(source: object) -> SourceFile | None:
    """Read an input and return its identity, or None if it is not an existing file of its own."""
    if not isinstance(source, Path):
        return None
    signature = get_file_signature(source)
    if signature is None:
        return None
    return SourceFile(str(to_absolute_path(source)), tuple(signature), compute_file_hash(source))
