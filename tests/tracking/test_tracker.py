"""The tracker on simulated boxes, without images."""

from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest

from d2agri.data.synthetic.scenes import SyntheticObject, scatter_objects
from d2agri.tracking.tracker import Tracker

FRAME_SIZE = 300
BELT_LENGTH = 3000
OBJECT_SIZE = 24


class SimulatedObservation(NamedTuple):
    object_index: int
    is_truncated: bool


@pytest.mark.parametrize(
    ("speeds", "object_count", "miss_probability"),
    [([6], 60, 0), ([45], 60, 0), ([70], 8, 0), ([-15], 150, 0.08), ([20] * 10 + [0] * 10 + [35] * 10, 80, 0.02)],
)
@pytest.mark.parametrize("seed", range(3))
def test_update_gives_each_object_exactly_one_track(seed, speeds, object_count, miss_probability):
    """Some objects move by more than their size in a frame, and some detections are missed."""
    rng = np.random.default_rng(seed)
    template = SyntheticObject("object", 0, 0, OBJECT_SIZE, OBJECT_SIZE)
    objects = scatter_objects([template] * object_count, BELT_LENGTH, FRAME_SIZE, rng)
    centers = np.array([(placed.x, placed.y) for placed in objects])
    belt_boxes = np.hstack([centers - OBJECT_SIZE / 2, centers + OBJECT_SIZE / 2])
    start_offset = -BELT_LENGTH if speeds[0] > 0 else FRAME_SIZE

    tracker = Tracker()
    tracks = []
    displacement = 0
    for speed in cycle(speeds):
        displacement += speed
        if abs(displacement) > BELT_LENGTH + FRAME_SIZE + 100:
            break
        offset = start_offset + displacement
        noise = rng.normal(0, 0.5, belt_boxes.shape)
        boxes = (belt_boxes + np.array([0, offset, 0, offset]) + noise).clip(0, FRAME_SIZE)
        is_detected = (boxes[:, 3] - boxes[:, 1] > 8) & (rng.random(object_count) >= miss_probability)
        is_truncated = (boxes[:, 1] <= 0) | (boxes[:, 3] >= FRAME_SIZE)
        observations = [SimulatedObservation(index, is_truncated[index]) for index in np.flatnonzero(is_detected)]
        tracks += tracker.update(boxes[is_detected], observations, FRAME_SIZE, FRAME_SIZE).ended_tracks
    tracks += tracker.end_all_tracks()

    actual = sorted(sorted({observation.object_index for observation in track.observations}) for track in tracks)
    assert actual == [[index] for index in range(object_count)]


def test_update_bounds_observations_of_stopped_belt_and_keeps_untruncated_ones():
    tracker = Tracker()
    for y in [0] * 2990 + list(range(5, 55, 5)):
        box = [50.0, y, 50 + OBJECT_SIZE, y + OBJECT_SIZE]
        tracker.update(np.array([box]), [SimulatedObservation(0, is_truncated=y == 0)], FRAME_SIZE, FRAME_SIZE)

    (track,) = tracker.end_all_tracks()

    assert track.observation_count == 3000
    assert len(track.observations) <= 43
    assert len(track.untruncated_observations.elements) == 10
