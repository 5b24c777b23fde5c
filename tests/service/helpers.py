"""Images and log readers for the tests of the service."""

import json
import time

from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import encode_image

TIMEOUT_SECONDS = 60
NUT_COUNT = 3


def create_nut(x, y, length, width, angle):
    """Return an object that is bright enough for the threshold predictor."""
    return SyntheticObject("nut", x, y, length, width, angle, (230, 230, 230), "plain")


def draw_image(nuts):
    image, _ = draw_scene(nuts, 128, 256)
    return image


IMAGE = draw_image([create_nut(50 + 70 * index, 60, 48 - 5 * index, 28, 20) for index in range(NUT_COUNT)])
PNG_BYTES = encode_image(IMAGE, ".png")


def encode_nuts(*lengths, suffix=".png"):
    """Return an image file with a row of nuts of these lengths in pixels."""
    nuts = [create_nut(50 + 70 * index, 60, length, 28, 20) for index, length in enumerate(lengths)]
    return encode_image(draw_image(nuts), suffix)


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, "The condition did not become true."
        time.sleep(0.01)


def post_image(client, **options):
    return client.post("/v1/inspect", content=PNG_BYTES, **options)


def read_log(directory):
    paths = [*sorted(directory.glob("log-*.jsonl")), directory / "log.jsonl"]
    paths = [path for path in paths if path.exists()]
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def collect_object_rows(entries):
    return [row for entry in entries for row in entry["objects"]]
