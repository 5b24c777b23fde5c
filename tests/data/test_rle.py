import numpy as np
import pytest
from pycocotools import mask as coco_mask

from d2agri.data.rle import decode_rle, encode_rle
from d2agri.structures import Mask

FOREGROUND_DENSITIES = (0, 0.02, 0.5, 0.99, 1)


@pytest.mark.parametrize("seed", range(30))
def test_encode_rle_matches_pycocotools_and_decode_rle_inverts_it(seed):
    rng = np.random.default_rng(seed)
    density = FOREGROUND_DENSITIES[seed % len(FOREGROUND_DENSITIES)]
    pixels = rng.random(rng.integers(1, 90, 2)) < density
    # Without padding, runs continue from one column into the next.
    if seed % 2:
        pixels = np.pad(pixels, rng.integers(0, 300, (2, 2)))
    expected_counts = coco_mask.encode(np.asfortranarray(pixels))["counts"].decode()

    rle = encode_rle(Mask(pixels), *pixels.shape)
    decoded_mask = decode_rle(rle)

    assert rle["counts"] == expected_counts
    assert decoded_mask.area == pixels.sum()
    assert np.array_equal(decoded_mask.pixels, pixels[decoded_mask.window])
