"""The motion of a belt, accumulated from that of the objects on it. Lengths are in pixels, and times in frames."""

import math

import numpy as np

from d2agri.tracking.track import MAX_STATIONARY_SPEED, MIN_MOTION_FRACTION, Odometry

# An edge of the frame is an end of the belt if the sine of their angle exceeds this.
MIN_END_STEEPNESS = 0.2
# `recent_speed` decays by this factor in each frame in which the belt has at least this fraction of it.
SPEED_DECAY = 0.9
MIN_DECAY_SPEED_FRACTION = 0.25


class Belt:
    """Accumulates a belt's displacements.

    Attributes:
        frame_size: (2,) the width and height of the frames.
        is_confirmed: whether it has carried an object across the frame, or several objects at once. Until then, the
            motion may be that of single parts which are put into view and taken out again.
        recent_speed: the peak of its measured speed, which decays while it moves and not while it stands.
    """

    def __init__(self) -> None:
        self.frame_size = np.zeros(2)
        self.odometry = Odometry(np.zeros(2), 0.0, 0)
        self.is_confirmed = False
        self.recent_speed = 0.0
        self._axis_sum = np.zeros(2)
        self._rest_position: np.ndarray | None = None

    def advance(self, displacement: np.ndarray, measured_sizes: list[float]) -> None:
        """Add the (2,) displacement of one frame.

        Args:
            measured_sizes: of the untruncated objects that showed it. Without any, it is an extrapolation.
        """
        speed = float(np.hypot(*displacement))
        position = self.odometry.position + displacement
        unmeasured_count = self.odometry.unmeasured_count + (0 if measured_sizes else 1)
        self.odometry = Odometry(position, self.odometry.path_length + speed, unmeasured_count)
        if not measured_sizes:
            return

        self.add_direction(displacement)
        if speed > MIN_DECAY_SPEED_FRACTION * self.recent_speed:
            self.recent_speed = max(speed, SPEED_DECAY * self.recent_speed)
        object_size = max(measured_sizes)
        if speed < MAX_STATIONARY_SPEED * object_size:
            self._rest_position = position
        elif not self.is_at_rest(object_size):
            self._rest_position = None

    def add_direction(self, displacement: np.ndarray) -> None:
        """Refine the axis with an object's (2,) displacement, in either direction."""
        sign = -1 if displacement @ self._axis_sum < 0 else 1
        self._axis_sum = self._axis_sum + sign * displacement

    def get_axis(self) -> np.ndarray:
        """Return the (2,) unit vector along which the belt moves, or zeros if nothing has moved."""
        return self._axis_sum / (np.hypot(*self._axis_sum) or 1)

    def is_at_rest(self, object_size: float) -> bool:
        """Return whether the motion since it last stood still can be noise in the boxes of objects of this size."""
        if self._rest_position is None:
            return False
        return np.hypot(*(self.odometry.position - self._rest_position)) < MIN_MOTION_FRACTION * object_size

    def find_nearest_end(self, center: np.ndarray) -> tuple[int, float]:
        """Find the nearer of the two points where the line through the (2,) `center` along the axis leaves the frame.

        Returns:
            1 if that point is in the direction of the axis, otherwise -1; and its distance, which is negative if
            `center` is beyond it, and infinite if nothing has moved.
        """
        axis = self.get_axis()
        dimensions = np.flatnonzero(np.abs(axis) > MIN_END_STEEPNESS)
        # Where the line meets the two edges of each dimension, as multiples of the axis.
        crossings = np.stack([-center, self.frame_size - center])[:, dimensions] / axis[dimensions]
        forward_distance = float(crossings.max(0).min(initial=math.inf))
        backward_distance = float(-crossings.min(0).max(initial=-math.inf))
        if forward_distance < backward_distance:
            return 1, forward_distance
        return -1, backward_distance
