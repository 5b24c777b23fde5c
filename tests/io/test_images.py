import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from d2agri import InputError
from d2agri.io import images
from d2agri.io.file_listing import is_image_file
from d2agri.io.images import probe_image, read_image, to_image_with_metadata

# A red square in the top left corner of a gray image.
UPRIGHT_RGB = np.full((32, 48, 3), 128, np.uint8)
UPRIGHT_RGB[:16, :16] = (255, 0, 0)

# For each EXIF orientation, the transposition from the upright to the stored pixels.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def create_stored_image(orientation):
    """Return the stored pixels and the EXIF tags of a file that displays as `UPRIGHT_RGB`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return Image.fromarray(UPRIGHT_RGB).transpose(TRANSPOSE_BY_ORIENTATION[orientation]), exif


def assert_matches_upright_image(actual_bgr):
    actual_rgb = actual_bgr[:, :, ::-1].astype(int)
    assert np.abs(actual_rgb - UPRIGHT_RGB).mean() < 4


@pytest.fixture
def noise_image():
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    path = tmp_path / f"番茄 (1){suffix}"
    stored_image, exif = create_stored_image(orientation)
    stored_image.save(path, exif=exif)

    assert probe_image(path) == (32, 48, orientation)
    assert_matches_upright_image(read_image(path))
    assert_matches_upright_image(to_image_with_metadata(Image.open(path)).pixels)


@pytest.mark.parametrize("file_name", ["IMG_1.HEIC", "renamed.jpg"])
def test_read_image_decodes_heic_upright_regardless_of_suffix(tmp_path, file_name):
    path = tmp_path / file_name
    stored_image, exif = create_stored_image(orientation=6)
    pillow_heif.from_pillow(stored_image).save(path, exif=exif.tobytes(), quality=95)

    assert is_image_file(path)
    assert probe_image(path)[:2] == (32, 48)
    assert_matches_upright_image(read_image(path))


@pytest.mark.parametrize(
    ("image", "file_name", "expected_bgr"),
    [
        (Image.new("L", (4, 4), 90), "a.png", (90, 90, 90)),
        (Image.new("I;16", (4, 4), 90 * 257), "a.png", (90, 90, 90)),
        (Image.new("I;16", (4, 4), 90 * 257), "a.tiff", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", (0, 0, 255)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "a.png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (1, 2, 3, 255)), "a.png", (3, 2, 1)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "a.png", (0, 0, 255)),
    ],
)
def test_read_image_converts_every_mode_to_bgr(tmp_path, image, file_name, expected_bgr):
    image.save(tmp_path / file_name)

    assert tuple(read_image(tmp_path / file_name)[1, 1]) == expected_bgr


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
@pytest.mark.parametrize(
    ("suffix", "is_grayscale"), [(".png", False), (".tif", False), (".ppm", False), (".png", True), (".tif", True)]
)
def test_read_image_infers_bit_depth_of_16_bit_file(tmp_path, suffix, is_grayscale, bit_depth):
    path = tmp_path / f"a{suffix}"
    expected = UPRIGHT_RGB[:, :, [0, 0, 0]] if is_grayscale else UPRIGHT_RGB
    stored_pixels = (expected / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
    cv2.imwrite(str(path), stored_pixels[:, :, 0] if is_grayscale else stored_pixels)

    actual = read_image(path)

    assert np.abs(actual.astype(int) - expected).max() <= 1


def create_icc_profile(swap_red_and_blue):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if swap_red_and_blue:
        profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return profile


@pytest.mark.parametrize("file_name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize(("swap_red_and_blue", "stored_color"), [(False, (200, 150, 60)), (True, (60, 150, 200))])
def test_read_image_applies_icc_profile(tmp_path, file_name, swap_red_and_blue, stored_color):
    path = tmp_path / file_name
    Image.new("RGB", (8, 8), stored_color).save(path, icc_profile=create_icc_profile(swap_red_and_blue))

    assert read_image(path)[4, 4].tolist() == pytest.approx([60, 150, 200], abs=2)


@pytest.mark.parametrize("file_name", ["a.png", "a.tif", "a.jpg"])
def test_read_image_ignores_rgb_profile_of_grayscale_image(tmp_path, file_name):
    path = tmp_path / file_name
    Image.new("L", (8, 8), 90).save(path, icc_profile=create_icc_profile(swap_red_and_blue=True))

    assert read_image(path)[4, 4].tolist() == [90, 90, 90]


@pytest.mark.parametrize("suffix", [".jpe", ".pnm", ".tga", ".pcx", ".j2k", ".dib", ".qoi", ".sgi"])
def test_read_image_decodes_uncommon_format_and_rejects_it_when_truncated(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(UPRIGHT_RGB).save(path)
    assert is_image_file(path)
    assert_matches_upright_image(read_image(path))

    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 3])
    with pytest.raises(InputError, match=f"a{suffix}"):
        read_image(path)


def test_read_image_rejects_truncated_jpeg(tmp_path, noise_image):
    path = tmp_path / "a.jpg"
    noise_image.save(path)
    path.write_bytes(path.read_bytes()[:3000])

    with pytest.raises(InputError, match=r"a\.jpg: .*truncated"):
        read_image(path)


def test_read_image_rejects_text_file(tmp_path):
    (tmp_path / "a.jpg").write_text("hello")

    with pytest.raises(InputError, match=r"a\.jpg: not an image in a supported format"):
        read_image(tmp_path / "a.jpg")


def test_read_image_rejects_multi_page_tiff(tmp_path, noise_image):
    noise_image.save(tmp_path / "a.tif", save_all=True, append_images=[noise_image])

    with pytest.raises(InputError, match=r"a\.tif: .*several pages"):
        read_image(tmp_path / "a.tif")


def test_read_image_rejects_animation(tmp_path):
    second_frame = Image.fromarray(255 - UPRIGHT_RGB)
    Image.fromarray(UPRIGHT_RGB).save(tmp_path / "a.gif", save_all=True, append_images=[second_frame])

    with pytest.raises(InputError, match="animation"):
        read_image(tmp_path / "a.gif")


def test_read_image_rejects_image_above_pixel_limit(tmp_path, noise_image, monkeypatch):
    noise_image.save(tmp_path / "a.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)

    with pytest.raises(InputError, match=r"a\.jpg: .*limit"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    "array",
    [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 4, 3), np.uint8)],
    ids=["float", "channels first", "empty"],
)
def test_to_image_with_metadata_rejects_invalid_array(array):
    with pytest.raises(InputError, match="BGR"):
        to_image_with_metadata(array)
