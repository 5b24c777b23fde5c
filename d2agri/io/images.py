"""Image decoding, encoding and resizing. Every decoded image is upright, (H, W, 3) uint8 BGR, in sRGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from d2agri.errors import InputError, UnreadableImageError
from d2agri.io.color_management import convert_to_bgr, convert_to_uint8
from d2agri.io.color_profiles import get_icc_profile
from d2agri.io.file_listing import UNSUPPORTED_PILLOW_FORMATS, is_raw_file
from d2agri.io.image_metadata import (
    DEFAULT_ORIENTATION,
    TRANSPOSED_ORIENTATIONS,
    compute_focal_length_px,
    get_orientation,
    load_container_tags,
)
from d2agri.io.resolution import Dpi, RejectedResolution, read_resolution

ANIMATION_FORMATS = {"AVIF", "GIF", "PNG", "WEBP"}
FORMATS_WITH_16_BIT_COLOR = {"PNG", "PPM", "TIFF"}
MAX_PIXELS = 250_000_000

# Raise Pillow's decompression bomb threshold to this module's limit.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)


@dataclass(frozen=True)
class EmbeddedImage:
    """An encoded image in memory, such as Labelme's `imageData`.

    Attributes:
        label_path: the label file that contains the image, for error messages.
        content: the bytes of the image file.
    """

    label_path: Path
    content: bytes

    def read_bytes(self) -> bytes:
        """Return `content`, with the same interface as `Path`."""
        return self.content

    def __str__(self) -> str:
        return f"the image in {self.label_path}"


class ImageWithMetadata(NamedTuple):
    """A decoded image, with the tags that calibration uses.

    Attributes:
        pixels: (H, W, 3) uint8 BGR.
        dpi: the (horizontal, vertical) resolution, if a scanner may have written it or the file is calibrated.
        focal_px: the focal length in pixels, if a camera wrote it.
        rejected_resolution: why `dpi` is None, if the file has resolution tags other than software defaults.
    """

    pixels: np.ndarray
    dpi: Dpi | None = None
    focal_px: float | None = None
    rejected_resolution: RejectedResolution | None = None


class ImageGeometry(NamedTuple):
    """The size in pixels of the upright image, and the EXIF orientation (1 to 8) of its file."""

    height: int
    width: int
    orientation: int


ImageSource = Path | EmbeddedImage
type ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open `source` with Pillow, which decodes its pixels on first access.

    Raises:
        UnreadableImageError: opening fails, or the `with` block raises any exception. The message starts with
            `source`.
    """
    if isinstance(source, Path) and is_raw_file(source):
        raise UnreadableImageError(f"{source}: camera raw files are not supported. Export it as JPEG, PNG or TIFF.")
    try:
        with _open_with_pillow(source) as image:
            if image.format in UNSUPPORTED_PILLOW_FORMATS:
                raise Image.UnidentifiedImageError
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(
            f"{source}: exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Split it into smaller images."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(
            f"{source}: not an image in a supported format. Save it as JPEG, PNG or TIFF."
        ) from error
    except Exception as error:  # The decoders have no common exception type.
        message = str(getattr(error, "strerror", None) or error)
        single_line_message = " ".join(message.split())
        raise UnreadableImageError(f"{source}: cannot be read ({single_line_message}).") from error


def _open_with_pillow(source: ImageSource) -> Image.Image:
    file = io.BytesIO(source.content) if isinstance(source, EmbeddedImage) else source
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        # HEIF is detected by content, not by suffix, because such files from phones are often renamed to .jpg.
        import pillow_heif

        pillow_heif.register_heif_opener()
        return Image.open(file)


def read_image_with_metadata(source: ImageSource, min_size: int | None = None) -> ImageWithMetadata:
    """Decode `source`, and read its resolution and focal length.

    Args:
        min_size: if given, a JPEG may be decoded at a reduced size of at least this many pixels in both dimensions.

    Raises:
        UnreadableImageError: the file is missing, corrupt or unsupported, or has several frames.
    """
    with open_image(source) as image:
        _validate_single_frame(image)
        load_container_tags(image)
        dpi, rejected_resolution = read_resolution(image)
        icc_profile = get_icc_profile(image)
        if min_size:
            image.draft(None, (min_size, min_size))
        focal_px = compute_focal_length_px(image)
        pixels = convert_to_bgr(_restore_low_bits(image, source), icc_profile)
        return ImageWithMetadata(pixels, dpi, focal_px, rejected_resolution)


def read_image(source: ImageSource, min_size: int | None = None) -> np.ndarray:
    """Return the (H, W, 3) uint8 BGR pixels of `source`. See `read_image_with_metadata`."""
    return read_image_with_metadata(source, min_size).pixels


def _validate_single_frame(image: Image.Image) -> None:
    if image.format in ANIMATION_FORMATS and getattr(image, "is_animated", False):
        raise ValueError("it is an animation; save it as a video, or each frame as a separate file")
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        first_page_size = min(image.size)
        image.seek(1)
        is_thumbnail = 2 * min(image.size) <= first_page_size + 1
        if not is_thumbnail:
            raise ValueError("it has several pages; save each page as a separate file")
        image.seek(0)


def _restore_low_bits(image: Image.Image, source: ImageSource) -> Image.Image:
    """Decode a color image again with OpenCV if it may hold 10-bit or 12-bit data in a 16-bit file.

    Pillow keeps only the high byte of 16-bit color, which leaves at most 4 significant bits of such data.
    """
    if image.format not in FORMATS_WITH_16_BIT_COLOR or image.mode != "RGB":
        return image
    if np.max(image.getextrema()) > 2 ** (12 - 8):
        return image
    stored_pixels = cv2.imdecode(np.frombuffer(source.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if stored_pixels is None or stored_pixels.dtype != np.uint16:
        return image

    rgb_pixels = stored_pixels[:, :, 2::-1]
    restored_image = Image.fromarray(convert_to_uint8(rgb_pixels))
    # OpenCV applies a TIFF's orientation when decoding, so its EXIF tags must not be copied.
    if image.format != "TIFF":
        restored_image.info = dict(image.info)
    return restored_image


def read_depth_map(path: Path) -> np.ndarray:
    """Return the (H, W) float32 values of a depth image, in the unit and orientation in which they are stored."""
    with open_image(path) as image:
        if image.mode != "F" and not image.mode.startswith("I"):
            raise ValueError(f"a depth image must have one 16-bit or floating-point channel, got mode {image.mode}")
        return np.asarray(image, np.float32)


def probe_image(source: ImageSource) -> ImageGeometry:
    """Return the size and orientation of `source`, after verifying that it decodes completely.

    Raises:
        UnreadableImageError: the file is missing, corrupt or unsupported.
    """
    with open_image(source) as image:
        orientation = get_orientation(image)
        if orientation not in range(1, 9):
            orientation = DEFAULT_ORIENTATION
        width, height = image.size
        # Pillow applies the orientation to a TIFF's size.
        if orientation in TRANSPOSED_ORIENTATIONS and image.format != "TIFF":
            width, height = height, width
        # Decoding at a reduced size is enough to detect truncation.
        image.draft(None, (32, 32))
        image.load()
        return ImageGeometry(height, width, orientation)


def to_image_with_metadata(image: ImageInput) -> ImageWithMetadata:
    """Convert an image argument of the Python API.

    Args:
        image: a path, a PIL image, or a uint8 array that is (H, W, 3) BGR or (H, W) grayscale.

    Raises:
        InputError: the file cannot be read, or the array has another shape or dtype.
    """
    if isinstance(image, Image.Image):
        load_container_tags(image)
        dpi, rejected_resolution = read_resolution(image)
        focal_px = compute_focal_length_px(image)
        return ImageWithMetadata(convert_to_bgr(image, get_icc_profile(image)), dpi, focal_px, rejected_resolution)
    if not isinstance(image, np.ndarray):
        return read_image_with_metadata(Path(image))

    is_grayscale = image.ndim == 2
    is_bgr = image.ndim == 3 and image.shape[2] == 3
    if image.dtype != np.uint8 or image.size == 0 or not (is_grayscale or is_bgr):
        raise InputError(
            "An image array must be non-empty uint8, either (height, width, 3) BGR or (height, width) grayscale, "
            f"got shape {image.shape} and dtype {image.dtype}."
        )
    if is_grayscale:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return ImageWithMetadata(image)


def encode_image(image: np.ndarray, suffix: str = ".jpg", quality: int = 90) -> bytes:
    """Encode `image` as the content of an image file.

    Args:
        image: (H, W, 3) BGR or (H, W) grayscale.
        suffix: selects the format.
        quality: the JPEG quality in [0, 100], used only if `suffix` is ".jpg".
    """
    encoder_options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else []
    _, buffer = cv2.imencode(suffix, image, encoder_options)
    return buffer.tobytes()


def write_image(path: Path, image: np.ndarray | bytes) -> None:
    """Write `image` to `path`, creating its directory.

    Args:
        image: pixels, which are encoded in the format of the suffix of `path`, or an already encoded file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    content = image if isinstance(image, bytes) else encode_image(image, path.suffix)
    path.write_bytes(content)


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (H, W, ...) `image` to (height, width, ...) without aliasing. At equal size, `image` is not copied."""
    if (height, width) == image.shape[:2]:
        return image
    # Bilinear interpolation skips no pixel down to half the size. Repeated halving is much faster than INTER_AREA.
    while image.shape[0] > 2 * height and image.shape[1] > 2 * width:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, (width, height))
