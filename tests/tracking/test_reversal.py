"""The tracker on a belt that stops and reverses, and at a station, with simulated boxes."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

from d2agri.data.synthetic.scenes import SyntheticObject, scatter_objects
from d2agri.tracking import exit_history
from d2agri.tracking.tracker import Tracker

FRAME_SIZE = 300
OBJECT_SIZE = 24
BELT_LENGTH = 1500
END_POSITION = BELT_LENGTH + FRAME_SIZE + 100


class SimulatedObservation(NamedTuple):
    object_index: int
    is_truncated: bool


def scatter_centers(object_count, rng):
    """Return (object_count, 2) centers on a belt that lies above the frame."""
    template = SyntheticObject("object", 0, 0, OBJECT_SIZE, OBJECT_SIZE)
    objects = scatter_objects([template] * object_count, BELT_LENGTH, FRAME_SIZE, rng)
    return np.array([(placed.x, placed.y - BELT_LENGTH) for placed in objects])


def make_positions(waypoints, speed, pause_count=0):
    """Return the belt's position in each frame, as it moves from waypoint to waypoint and pauses at each."""
    positions = [0.0]
    for waypoint in waypoints:
        step = np.copysign(speed, waypoint - positions[-1])
        positions.extend(np.arange(positions[-1] + step, waypoint, step))
        positions.extend([waypoint] * (1 + pause_count))
    return positions


def update_tracker(tracker, centers, rng, **options):
    boxes = np.hstack([centers - OBJECT_SIZE / 2, centers + OBJECT_SIZE / 2])
    boxes = (boxes + rng.normal(0, 0.5, boxes.shape)).clip(0, FRAME_SIZE)
    is_detected = (boxes[:, 2:] - boxes[:, :2] > 8).all(1)
    is_truncated = ((boxes <= 0) | (boxes >= FRAME_SIZE)).any(1)
    observations = [SimulatedObservation(index, is_truncated[index]) for index in np.flatnonzero(is_detected)]
    return tracker.update(boxes[is_detected], observations, FRAME_SIZE, FRAME_SIZE, **options).ended_tracks


def track_belt(centers, positions, rng, direction=(0, 1)):
    tracker = Tracker()
    tracks = []
    for position in positions:
        tracks += update_tracker(tracker, centers + position * np.array(direction), rng)
    tracks += tracker.end_all_tracks()
    assert tracker.object_count == len(tracks)
    return tracks


def get_object_indices(tracks):
    return sorted(track.last_observation.object_index for track in tracks)


@pytest.mark.parametrize("object_count", [4, 15, 60])
@pytest.mark.parametrize("seed", range(3))
def test_update_counts_each_object_once_over_random_reversals(seed, object_count):
    """With few objects, the belt also reverses while the frame is empty."""
    rng = np.random.default_rng(seed)
    centers = scatter_centers(object_count, rng)
    waypoints = [*rng.uniform(0, END_POSITION, 4), END_POSITION]
    positions = make_positions(waypoints, speed=rng.uniform(15, 35), pause_count=rng.choice([0, 3, 35]))

    tracks = track_belt(centers, positions, rng)

    assert get_object_indices(tracks) == list(range(object_count))


def test_update_measures_object_that_only_reached_the_edge_before_reversal_when_it_returns():
    rng = np.random.default_rng(0)
    centers = np.array([[100.0, -50], [200, -200]])

    tracks = track_belt(centers, make_positions([204, 100, 600], speed=4), rng)

    assert [track.number for track in tracks] == [1, 2]
    assert all(track.untruncated_observations.elements for track in tracks)


@pytest.mark.parametrize("flags_truncation", [True, False])
def test_update_recognizes_small_object_that_returns_in_the_first_frame_after_a_stop(flags_truncation):
    """The belt's first displacement is small relative to the large object, so only the refined velocity has it."""
    belt_boxes = np.array([[50, -20, 70, 0], [150, -200, 230, -120]])
    tracker = Tracker()
    tracks = []
    for position in make_positions([320, 240, 600], speed=10, pause_count=35):
        boxes = (belt_boxes + position * np.array([0, 1, 0, 1])).clip(0, FRAME_SIZE)
        indices = np.flatnonzero(boxes[:, 3] - boxes[:, 1] > 8)
        is_truncated = ((boxes == 0) | (boxes == FRAME_SIZE)).any(1) & flags_truncation
        observations = [SimulatedObservation(index, is_truncated[index]) for index in indices]
        tracks += tracker.update(boxes[indices], observations, FRAME_SIZE, FRAME_SIZE).ended_tracks

    assert get_object_indices(tracks) == [0, 1]


def test_update_counts_each_object_once_on_diagonal_belt():
    rng = np.random.default_rng(0)
    direction = np.array([0.6, -0.8])
    centers = 150 - np.outer(300 + 70 * np.arange(8), direction) + np.outer(rng.uniform(-80, 80, 8), [0.8, 0.6])

    tracks = track_belt(centers, make_positions([800, 200, 1100], speed=20), rng, direction)

    assert get_object_indices(tracks) == list(range(8))


def test_update_counts_each_object_once_beyond_the_recorded_exits(monkeypatch):
    monkeypatch.setattr(exit_history, "MAX_EXIT_RECORDS", 4)
    rng = np.random.default_rng(0)

    tracks = track_belt(scatter_centers(20, rng), make_positions([END_POSITION, 0, END_POSITION], speed=30), rng)

    assert get_object_indices(tracks) == list(range(20))


def test_update_reports_object_that_was_taken_off_the_belt_after_reversal():
    rng = np.random.default_rng(0)
    centers = np.array([(50.0 + 100 * (index % 3), -50.0 - 60 * index) for index in range(12)])
    tracker = Tracker()
    tracks = []
    for position in make_positions([350, 150], speed=20):
        tracks += update_tracker(tracker, centers + np.array([0, position]), rng)

    centers[3, 0] = -1000
    for position in range(170, 1150, 20):
        tracks += update_tracker(tracker, centers + np.array([0, position]), rng)

    assert get_object_indices(tracks) == list(range(12))


def test_decide_crossed_tracks_decides_only_forward_crossings():
    rng = np.random.default_rng(0)
    centers = scatter_centers(15, rng)
    tracker = Tracker()
    tracks = []
    for position in make_positions([700, 200, 1000, 900, END_POSITION], speed=20):
        assert update_tracker(tracker, centers + np.array([0, position]), rng) == []
        for track in tracker.decide_crossed_tracks(1, 200):
            assert 200 <= track.center[1] < 225
            tracks.append(track)

    assert get_object_indices(tracks) == list(range(15))


def test_update_keeps_memory_constant_on_endless_belt(monkeypatch):
    monkeypatch.setattr(exit_history, "MAX_EXIT_RECORDS", 16)
    rng = np.random.default_rng(0)
    centers = scatter_centers(60, rng)
    tracker = Tracker()

    def run_belt(revolution_count):
        for position in list(range(0, BELT_LENGTH, 50)) * revolution_count:
            update_tracker(tracker, (centers + np.array([0, position])) % BELT_LENGTH - [0, 100], rng)
        return tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/d2agri/tracking/*")])

    run_count = 4
    tracemalloc.start()
    try:
        first_snapshot = run_belt(1)
        last_snapshot = run_belt(run_count)
    finally:
        tracemalloc.stop()

    growth_bytes = sum(statistic.size_diff for statistic in last_snapshot.compare_to(first_snapshot, "filename"))
    assert tracker.object_count >= 60 * run_count
    assert growth_bytes < 20_000


@pytest.mark.parametrize("last_offset", [1, 4])
def test_update_counts_each_part_at_station_despite_noise_in_its_last_box(last_offset):
    rng = np.random.default_rng(0)
    part = np.array([[150.0, 150]])
    tracker = Tracker()
    tracks = []
    for centers in ([part] * 8 + [part + last_offset] + [np.zeros((0, 2))] * 2) * 5:
        tracks += update_tracker(tracker, centers, rng, shows_background=lambda track: True)

    assert len(tracks) == 5


def test_update_counts_each_part_that_is_moved_in_and_out_at_one_edge():
    rng = np.random.default_rng(0)

    tracks = track_belt(np.array([[150.0, -60]]), make_positions([200, 0] * 3, speed=20, pause_count=5), rng)

    assert len(tracks) == 3


@pytest.mark.parametrize(
    ("waypoints", "expected_count"),
    [
        ([700], 0),  # passes through
        ([450, 200, 700], 0),  # reverses with objects in the frame
        ([700, 0], 3),  # leaves the frame empty, and returns from the same side
    ],
)
def test_update_reports_returns_after_reversal_in_empty_frame_as_ambiguous(waypoints, expected_count):
    rng = np.random.default_rng(0)
    centers = np.array([[80.0, -50], [200, -110], [140, -200]])
    tracker = Tracker()
    for position in make_positions(waypoints, speed=10):
        update_tracker(tracker, centers + np.array([0, position]), rng)
    assert tracker.object_count == 3
    assert tracker.ambiguous_return_count == expected_count
