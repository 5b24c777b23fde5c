import numpy as np
import pytest
from PIL import Image, ImageDraw

from d2agri.io.images import read_image


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("object_levels", "expected_background_level"),
    [([90], 255), ([0], 255), ([255], 0), ([240, 90], 0), ([255, 0], 128)],
)
def test_read_image_composites_objects_onto_contrasting_background(
    tmp_path, mode, object_levels, expected_background_level
):
    image = Image.new("RGBA", (64, 32))
    for index, level in enumerate(object_levels):
        ImageDraw.Draw(image).ellipse((4 + 32 * index, 4, 28 + 32 * index, 28), fill=(level, level, level, 255))
    image.convert(mode).save(tmp_path / "a.png")

    actual = read_image(tmp_path / "a.png")

    assert actual[0, 0].tolist() == [expected_background_level] * 3
    assert actual[16, 16].tolist() == [object_levels[0]] * 3


def test_read_image_composites_tightly_cropped_white_object_onto_black(tmp_path):
    image = Image.new("RGBA", (64, 32))
    ImageDraw.Draw(image).ellipse((0, 0, 63, 31), fill="white")
    image.save(tmp_path / "a.png")

    assert read_image(tmp_path / "a.png")[0, 0].tolist() == [0, 0, 0]


def test_read_image_fills_corners_of_rotated_scan_with_white(tmp_path):
    scan = Image.new("RGBA", (64, 64), "white")
    ImageDraw.Draw(scan).ellipse((28, 28, 36, 36), fill="brown")
    scan.rotate(10, expand=True).save(tmp_path / "a.png")

    assert np.all(read_image(tmp_path / "a.png")[:8] == 255)
