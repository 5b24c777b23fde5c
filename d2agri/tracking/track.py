"""The state of one tracked object."""

from typing import NamedTuple, Protocol

import numpy as np

# A track is confirmed at this many observations.
MIN_OBSERVATIONS = 2
# A track that was observed in a smaller fraction of its frames is a false positive, unless it reaches the count below.
MIN_OBSERVED_FRACTION = 0.25
SUFFICIENT_OBSERVATIONS = 6
# A confirmed track ends after this many consecutive misses, if the belt has not carried it out of the frame before.
MAX_MISSED_FRAMES = 30
MAX_UNCONFIRMED_MISSED_FRAMES = 3
# A stationary object has been removed when its position has shown the background for this many frames.
MAX_BACKGROUND_FRAMES = 2
# An object is stationary if it moves by less than this fraction of its size in a frame.
MAX_STATIONARY_SPEED = 0.02
# A smaller displacement, as a fraction of the object's size, may be noise in the detected box.
MIN_MOTION_FRACTION = 0.25
MAX_BUFFERED_OBSERVATIONS = 32


class Observation(Protocol):
    """What the tracker needs to know about a detection, besides its box."""

    @property
    def is_truncated(self) -> bool: ...


class Odometry(NamedTuple):
    """The motion of a belt since the first frame, in pixels.

    Attributes:
        position: (2,) the sum of its displacements.
        path_length: the sum of their lengths.
        unmeasured_count: the frames in which no untruncated object showed the displacement. In those, the belt may
            have stopped or reversed unnoticed.
    """

    position: np.ndarray
    path_length: float
    unmeasured_count: int


class Sighting(NamedTuple):
    """The geometry of one observation in pixels, with the belt's odometry at that time."""

    center: np.ndarray
    size: float
    is_truncated: bool
    odometry: Odometry


class DecimatingBuffer[T]:
    """Holds at most `MAX_BUFFERED_OBSERVATIONS` evenly spaced elements of a sequence of any length."""

    def __init__(self) -> None:
        self.elements: list[T] = []
        self._appended_count = 0
        self._stride = 1

    def append(self, element: T) -> None:
        if self._appended_count % self._stride == 0:
            self.elements.append(element)
        self._appended_count += 1
        if len(self.elements) > MAX_BUFFERED_OBSERVATIONS:
            self.elements = self.elements[::2]
            self._stride *= 2


class Track[T: Observation]:
    """One object. Lengths are in pixels, and times in the frames that the tracker is given.

    Attributes:
        center: (2,) its last observed position, advanced by the estimated motion since then.
        size: the longest side of any of its boxes.
        drift: (2,) its velocity relative to the belt.
        number: None until it is identified.
        sighting: of its last untruncated observation, or of its last one if all are truncated.
        entry_direction: (2,) of its first motion, or None before that.
        is_identified: whether it is confirmed, and is known to be either a new or a returning object.
        age: the frames since its first observation, inclusive.
        missed_count: the frames since its last observation.
        background_count: the consecutive frames in which it was stationary, missed, and replaced by background.
        is_decided: whether it has been reported, at the decision line or when it left the frame before.
    """

    def __init__(self, sighting: Sighting, first_observation: T) -> None:
        self.center = sighting.center
        self.first_center = sighting.center
        self.size = sighting.size
        self.sighting = sighting
        self.entry_direction: np.ndarray | None = None
        self.is_identified = False
        self.drift = np.zeros(2)
        self.number: int | None = None
        self.age = 1
        self.observation_count = 0
        self.missed_count = 0
        self.background_count = 0
        self.is_decided = False
        self.first_observation = first_observation
        self.last_observation = first_observation
        # Two buffers, so that a long stop at the frame's edge does not displace the untruncated observations.
        self.untruncated_observations = DecimatingBuffer[T]()
        self.truncated_observations = DecimatingBuffer[T]()

    @property
    def observations(self) -> list[T]:
        """A bounded subset of its observations, the untruncated ones first."""
        return self.untruncated_observations.elements + self.truncated_observations.elements

    @property
    def is_confirmed(self) -> bool:
        return self.observation_count >= MIN_OBSERVATIONS

    @property
    def is_valid(self) -> bool:
        """Whether it counts as an object, and not as a false positive."""
        if self.is_decided:
            return True
        min_count = min(MIN_OBSERVED_FRACTION * self.age, SUFFICIENT_OBSERVATIONS)
        return self.is_confirmed and self.observation_count >= min_count

    def add_observation(self, sighting: Sighting, observation: T) -> None:
        self.center = sighting.center
        self.size = max(self.size, sighting.size)
        if self.sighting.is_truncated or not sighting.is_truncated:
            self.sighting = sighting
        self.missed_count = 0
        self.observation_count += 1
        self.last_observation = observation
        self._store_observation(observation)

    def merge_earlier_track(self, earlier_track: Track[T]) -> None:
        """Take over the observations of the same object from before it left the frame."""
        self.first_observation = earlier_track.first_observation
        self.observation_count += earlier_track.observation_count
        self.age += earlier_track.observation_count
        self.size = max(self.size, earlier_track.size)
        later_observations = self.observations
        self.untruncated_observations = earlier_track.untruncated_observations
        self.truncated_observations = earlier_track.truncated_observations
        for observation in later_observations:
            self._store_observation(observation)

    def _store_observation(self, observation: T) -> None:
        if observation.is_truncated:
            self.truncated_observations.append(observation)
        else:
            self.untruncated_observations.append(observation)

    def is_lost(self, height: int, width: int) -> bool:
        """Return whether it has left a frame of this size, has been removed, or has been missed for too long."""
        distance_outside = np.maximum(-self.center, self.center - (width, height)).max()
        if distance_outside > self.size / 2 or self.background_count >= MAX_BACKGROUND_FRAMES:
            return True
        max_missed_count = MAX_MISSED_FRAMES if self.is_confirmed else MAX_UNCONFIRMED_MISSED_FRAMES
        return self.missed_count >= max_missed_count
