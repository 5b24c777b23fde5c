"""A tracker for objects that share the motion of a conveyor belt.

Shapes:
    N: detections in the current frame
    M: active tracks
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from d2agri.structures.boxes import compute_box_centers, compute_box_sizes
from d2agri.tracking.association import associate_points
from d2agri.tracking.belt import Belt
from d2agri.tracking.identification import ObjectRegistry
from d2agri.tracking.track import MAX_STATIONARY_SPEED, MIN_MOTION_FRACTION, Observation, Sighting, Track

# The belt's velocity is chosen among the displacements of at most this many tracks.
MAX_VELOCITY_PROBES = 12
# The standard deviation of a displaced track's position, as a fraction of the median object size.
POSITION_STD = 0.3
# A detection can match a track within this fraction of the track's size, plus this fraction of the belt's speed.
GATE_SIZE_FRACTION = 0.6
GATE_SPEED_FRACTION = 0.25
# A reversal at equal speed is as likely as a change of speed by this fraction.
REVERSAL_COST_FRACTION = 0.25
# Drift is mostly noise, which a long gap between frames must not amplify further than this.
MAX_DRIFT_FACTOR = 2


class TrackerOutput[T: Observation](NamedTuple):
    track_numbers: list[int | None]  # for each detection of the frame; None while its track is unidentified
    ended_tracks: list[Track[T]]  # those that are valid, and were not decided before


class Tracker[T: Observation]:
    """Associates detections across frames. A frame is one call of `update`, so it may span several video frames.

    An object that returns into the frame because the belt has reversed keeps its number, and is reported once.

    Args:
        first_number: the number of the first confirmed track.

    Attributes:
        velocity: (2,) of the belt, in pixels per frame. None until it has been estimated.
        unconfirmed_count: the tracks that ended as false positives.
    """

    def __init__(self, first_number: int = 1) -> None:
        self.tracks: list[Track[T]] = []
        self.velocity: np.ndarray | None = None
        self.unconfirmed_count = 0
        self._belt = Belt()
        self._registry = ObjectRegistry[T](self._belt, first_number)

    @property
    def object_count(self) -> int:
        """The numbered objects so far, without those that ended as false positives."""
        return self._registry.object_count

    @property
    def ambiguous_return_count(self) -> int:
        """The objects so far that were taken for earlier ones, although no reversal of the belt was observed."""
        return self._registry.ambiguous_return_count

    @property
    def visible_tracks(self) -> list[Track[T]]:
        """The tracks that were observed in the last frame."""
        return [track for track in self.tracks if track.missed_count == 0]

    def scale_frame_interval(self, factor: float) -> None:
        """Adapt the velocities to frames that will be `factor` times as far apart in time."""
        if self.velocity is not None:
            self.velocity = self.velocity * factor
        for track in self.tracks:
            track.drift = track.drift * min(factor, MAX_DRIFT_FACTOR)

    def update(
        self,
        boxes: np.ndarray,
        observations: Sequence[T],
        height: int,
        width: int,
        shows_background: Callable[[Track[T]], bool] = lambda track: False,
    ) -> TrackerOutput[T]:
        """Advance the tracks by one frame.

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in pixels.
            observations: what the tracks store for each box.
            height, width: the frame's size.
            shows_background: whether this frame shows only background where a track was last observed.
        """
        centers = compute_box_centers(boxes)
        sizes = compute_box_sizes(boxes).max(1)
        self._belt.frame_size = np.array([width, height])
        # Without objects, a belt at rest must not be extrapolated with the noise of its last measurement.
        if not len(centers) and any(self._belt.is_at_rest(track.size) for track in self.visible_tracks):
            self.velocity = np.zeros(2)
            for track in self.tracks:
                track.drift = np.zeros(2)
        self.velocity = self._estimate_velocity(centers)
        velocity = np.zeros(2) if self.velocity is None else self.velocity

        for track in self.tracks:
            track.center = track.center + velocity + track.drift
            track.missed_count += 1
            track.age += 1
        matched_tracks = self._associate_detections(centers, velocity)
        measured_tracks = self._refine_velocities(matched_tracks, centers, observations)
        self._record_motion(matched_tracks, centers, measured_tracks)

        track_numbers = []
        for index, observation in enumerate(observations):
            sighting = Sighting(centers[index].copy(), sizes[index], observation.is_truncated, self._belt.odometry)
            if index in matched_tracks:
                track = matched_tracks[index]
            else:
                track = Track(sighting, observation)
                if measured_tracks and not self._belt.is_at_rest(track.size):
                    track.entry_direction = self.velocity
                self.tracks.append(track)
            track.add_observation(sighting, observation)
            self._registry.identify_track(track, is_final=False)
            track_numbers.append(track.number)

        for track in self.tracks:
            is_slow = np.hypot(*(velocity + track.drift)) < MAX_STATIONARY_SPEED * track.size
            is_stationary = is_slow or self._belt.is_at_rest(track.size)
            if track.missed_count and is_stationary and shows_background(track):
                track.background_count += 1
            else:
                track.background_count = 0
        lost_tracks = [track for track in self.tracks if track.is_lost(height, width)]
        self._end_tracks(lost_tracks)
        if not self.tracks:
            self._registry.record_empty_frame()
        return TrackerOutput(track_numbers, self._registry.pop_finished_tracks())

    def decide_crossed_tracks(self, axis: int, position: float) -> list[Track[T]]:
        """Return the tracks that the belt has newly carried across a line. They stay active, so as to count once.

        Args:
            axis: 0 for the line x = `position`, and 1 for y = `position`.
        """
        speed = 0 if self.velocity is None else self.velocity[axis]
        crossed_tracks = []
        for track in self.visible_tracks:
            is_moving = abs(speed) > MAX_STATIONARY_SPEED * track.size
            has_crossed = (track.center[axis] - position) * speed >= 0
            # When the belt reverses, the objects that have yet to reach the line seem to be past it.
            is_retreating = track.entry_direction is not None and track.entry_direction[axis] * speed < 0
            if not is_moving or not has_crossed or is_retreating or not track.is_valid:
                continue
            self._belt.is_confirmed = True
            self._registry.identify_track(track, is_final=True)
            if not track.is_decided:
                track.is_decided = True
                crossed_tracks.append(track)
        return crossed_tracks

    def end_all_tracks(self) -> list[Track[T]]:
        """End the video, and return the valid tracks that were not decided before."""
        self._end_tracks(self.tracks)
        self._registry.finish_suspended_tracks()
        return self._registry.pop_finished_tracks()

    def _estimate_velocity(self, centers: np.ndarray) -> np.ndarray | None:
        """Find the translation, of any length, that maps the most visible tracks onto the (N, 2) `centers`."""
        tracks = self.visible_tracks
        if not tracks or not len(centers):
            return self.velocity
        median_size = np.median([track.size for track in tracks])
        position_std = POSITION_STD * median_size
        probe_stride = math.ceil(len(tracks) / MAX_VELOCITY_PROBES)
        probes = np.array([track.center for track in tracks[::probe_stride]])

        # The last candidate is the previous velocity.
        previous_velocity = np.zeros(2) if self.velocity is None else self.velocity
        displacements = (centers[:, None] - probes).reshape(-1, 2)
        candidates = np.concatenate([displacements, [previous_velocity]])
        distances, _ = scipy.spatial.KDTree(centers).query(
            probes + candidates[:, None], distance_upper_bound=3 * position_std
        )
        supports = np.exp(-((distances / position_std) ** 2) / 2).sum(1)

        # Evenly spaced objects support several translations equally. The smallest acceleration is the most likely.
        best_candidates = candidates[supports > supports.max() - 0.5]
        accelerations = np.hypot(*(best_candidates - previous_velocity).T)
        previous_speed = np.hypot(*previous_velocity)
        reversal_costs = np.hypot(*(best_candidates + previous_velocity).T) + REVERSAL_COST_FRACTION * previous_speed
        best_velocity = best_candidates[np.minimum(accelerations, reversal_costs).argmin()]
        if self.velocity is None:
            return best_velocity
        # A single match does not prove a large acceleration: one object may have left as another entered.
        # Stopping and reversing are plausible at any speed.
        braking_fraction = best_velocity @ previous_velocity / previous_speed**2 if previous_speed else 0
        braking_error = np.hypot(*(best_velocity - np.clip(braking_fraction, -1, 1) * previous_velocity))
        is_plausible = accelerations.min() <= 2 * median_size or braking_error <= GATE_SIZE_FRACTION * median_size
        min_support = 0.5 if is_plausible else 1.5
        if supports.max() > max(min_support, 1.5 * supports[-1]):
            return best_velocity
        return self.velocity

    def _associate_detections(self, centers: np.ndarray, velocity: np.ndarray) -> dict[int, Track[T]]:
        """Return the matched track by detection index."""
        predicted_centers = np.reshape([track.center for track in self.tracks], (-1, 2))
        speed = np.hypot(*velocity)
        gate_radii = np.array([GATE_SIZE_FRACTION * track.size + GATE_SPEED_FRACTION * speed for track in self.tracks])
        track_indices, detection_indices = associate_points(predicted_centers, centers, gate_radii)
        return {
            detection_index: self.tracks[track_index]
            for track_index, detection_index in zip(track_indices, detection_indices, strict=True)
        }

    def _refine_velocities(
        self, matched_tracks: Mapping[int, Track[T]], centers: np.ndarray, observations: Sequence[T]
    ) -> list[Track[T]]:
        """Attribute the median prediction error to the belt's velocity, and the rest to each track's drift.

        Returns:
            The tracks that contributed.
        """
        relative_velocities = {}
        for index, track in matched_tracks.items():
            # The center of a box that enters or leaves the frame does not move with its object.
            if not observations[index].is_truncated and not track.last_observation.is_truncated:
                relative_velocities[track] = (centers[index] - track.center) / track.missed_count + track.drift
        if not relative_velocities or self.velocity is None:
            return []
        correction = np.median(list(relative_velocities.values()), axis=0)
        self.velocity = self.velocity + correction
        for track, relative_velocity in relative_velocities.items():
            track.drift = (track.drift + relative_velocity - correction) / 2
        return list(relative_velocities)

    def _record_motion(
        self, matched_tracks: Mapping[int, Track[T]], centers: np.ndarray, measured_tracks: Sequence[Track[T]]
    ) -> None:
        """Advance the belt, and set the entry direction of each track that has begun to move."""
        velocity = np.zeros(2) if self.velocity is None else self.velocity
        self._belt.advance(velocity, [track.size for track in measured_tracks])
        for index, track in matched_tracks.items():
            displacement = centers[index] - track.first_center
            if np.hypot(*displacement) <= MIN_MOTION_FRACTION * track.size:
                continue
            is_belt_moving = bool(measured_tracks) and np.hypot(*velocity) >= MAX_STATIONARY_SPEED * track.size
            self._belt.is_confirmed |= is_belt_moving and len(measured_tracks) > 1
            if track.entry_direction is None:
                track.entry_direction = velocity if is_belt_moving else displacement
                self._belt.add_direction(track.entry_direction)

    def _end_tracks(self, ended_tracks: Sequence[Track[T]]) -> None:
        ended = set(ended_tracks)
        self.tracks = [track for track in self.tracks if track not in ended]
        for track in ended_tracks:
            if track.is_valid:
                self._registry.end_track(track)
            else:
                self._registry.discard_track(track)
                self.unconfirmed_count += 1
