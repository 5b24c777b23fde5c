"""Inspection of a video: each object is tracked, and gets one result from all of its observations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy

from d2agri.io.camera_source import CameraFrame
from d2agri.io.images import ImageWithMetadata
from d2agri.issues import Issue, IssueCode
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.pipeline.content_check import estimate_background_color, is_background
from d2agri.pipeline.input_scale_cache import InputScaleCache
from d2agri.pipeline.inspector import Inspector
from d2agri.results import ImageResult, InstanceResult
from d2agri.results.image_result import VideoSummary
from d2agri.results.instance_result import TrackSummary
from d2agri.tracking.drop_monitor import DropMonitor
from d2agri.tracking.merging import merge_observations
from d2agri.tracking.track import MAX_STATIONARY_SPEED, Track
from d2agri.tracking.tracker import Tracker
from d2agri.utils.filesystem import format_timestamp

# On a moving belt, the network runs on every stride-th frame. The stride is limited so that each object is observed
# this often, and moves by at most this fraction of the distance to its neighbors between two observations.
MIN_OBSERVATIONS_PER_OBJECT = 10
MAX_DISPLACEMENT_FRACTION = 0.4
MAX_STRIDE = 8
# An issue's parameters may contain a measurement, so the number of distinct issues needs a bound.
MAX_DISTINCT_ISSUES = 100
MAX_REPORTED_ISSUES = 3


class FrameObservation(NamedTuple):
    instance: InstanceResult
    frame_index: int
    time: float | str

    @property
    def is_truncated(self) -> bool:
        return self.instance.is_truncated


class VideoInspector:
    """Runs an inspector and a tracker over the frames of one video or camera.

    Args:
        name: the video's name in the outputs.
        first_number: the number of the first object.

    Attributes:
        frame_count: the frames so far, including those that the network skipped.
        dropped_frame_count: the frames that a camera dropped, which are not among those. None for a file.
        last_frame_result: of the last frame that the network ran on, with its instances numbered by their tracks.
        displacement: (2,) in pixels, of the belt since that frame.
    """

    def __init__(self, name: str, inspector: Inspector, first_number: int = 1) -> None:
        self.name = name
        self.inspector = inspector
        self.job = inspector.job
        self.tracker = Tracker[FrameObservation](first_number)
        self.frame_count = 0
        self.dropped_frame_count: int | None = None
        self.last_frame_result: ImageResult | None = None
        self.displacement = np.zeros(2)
        self._stride = 1
        # A view is a frame that the network ran on. The frame periods between the last two views, and since then:
        self._view_interval = 1.0
        self._elapsed_periods = 0.0
        self._view_time: float | None = None
        self._has_drops_since_view = False
        self._drop_monitor = DropMonitor()
        self._previous_frame: np.ndarray | None = None
        self._input_scale_cache = InputScaleCache()
        self._background_colors: WeakKeyDictionary[Track[FrameObservation], np.ndarray] = WeakKeyDictionary()
        self._issue_counts = Counter[Issue]()
        self._reported_return_count = 0
        self._instance_count = 0
        self._truncated_count = 0
        self._has_unscaled_instance = False
        # Holds the latest known size and scale of the frames.
        self._video_result = ImageResult(name=name)

    def process_camera_frame(self, frame: CameraFrame) -> list[InstanceResult]:
        """Advance by one frame of a camera and the dropped ones before it, and return the objects that it decides."""
        self.dropped_frame_count = (self.dropped_frame_count or 0) + frame.dropped_count
        self._has_drops_since_view |= frame.dropped_count > 0
        unconfirmed_count = self.tracker.unconfirmed_count
        instances = self.process_frame(frame.pixels, format_timestamp(frame.time), 1 + frame.dropped_count)
        if self._elapsed_periods:  # the network skipped it
            return instances

        displacement = None
        if self.tracker.velocity is not None and self.tracker.visible_tracks:
            height, width = frame.pixels.shape[:2]
            displacement = float(np.abs(self.tracker.velocity / (width, height)).max())
        seconds = 0.0 if self._view_time is None else frame.monotonic_time - self._view_time
        has_unconfirmed_track_ended = self.tracker.unconfirmed_count > unconfirmed_count
        self._drop_monitor.record_view(seconds, self._has_drops_since_view, displacement, has_unconfirmed_track_ended)
        self._view_time = frame.monotonic_time
        self._has_drops_since_view = False
        return instances

    def pop_return_issues(self) -> list[Issue]:
        """Return an issue if, since the last call, objects that may be new were taken for earlier ones."""
        count = self.tracker.ambiguous_return_count - self._reported_return_count
        self._reported_return_count += count
        return [Issue(IssueCode.RETURN_AMBIGUOUS, {"count": count})] if count else []

    def pop_drop_issues(self) -> list[Issue]:
        """Return an issue if frames that were dropped since the last call could have changed the count."""
        return self._drop_monitor.pop_issues()

    def process_frame(self, frame: np.ndarray, time: float | str, interval: float = 1.0) -> list[InstanceResult]:
        """Advance by one (H, W, 3) BGR frame, and return the objects that it decides.

        Args:
            time: seconds into a video file, or a camera's ISO 8601 time.
            interval: the time since the previous frame, in nominal frame periods. It is positive.
        """
        frame_index = self.frame_count
        self.frame_count += 1
        self._elapsed_periods += interval
        # The frame is skipped if the next one, after an equal interval, is still within the stride.
        if round(self._elapsed_periods + interval) <= self._stride > 1 and self.tracker.velocity is not None:
            self.displacement = self.tracker.velocity * self._elapsed_periods / self._view_interval
            return []
        self.tracker.scale_frame_interval(self._elapsed_periods / self._view_interval)
        self._view_interval = self._elapsed_periods
        self._elapsed_periods = 0.0
        self.displacement = np.zeros(2)

        result = self.inspector.inspect_image(self.name, None, ImageWithMetadata(frame), self._input_scale_cache)
        assert result.content is not None
        self._record_frame_result(result)

        height, width = frame.shape[:2]
        previous_frame = frame if self._previous_frame is None else self._previous_frame
        track_numbers, decided_tracks = self.tracker.update(
            np.reshape([instance.box for instance in result.content.counted_instances], (-1, 4)),
            [FrameObservation(instance, frame_index, time) for instance in result.instances],
            height,
            width,
            partial(self._shows_background, previous_frame, frame),
        )
        decision_line = self.job.settings.decide_at.get_axis_and_position()
        if decision_line is not None:
            decided_tracks += self.tracker.decide_crossed_tracks(*decision_line)

        numbered_instances = tuple(
            replace(instance, number=number) for instance, number in zip(result.instances, track_numbers, strict=True)
        )
        self.last_frame_result = replace(result, instances=numbered_instances)
        self._previous_frame = result.content.pixels

        self._stride = self._choose_stride(height, width)
        return self._finalize_tracks(decided_tracks)

    def flush_tracks(self) -> list[InstanceResult]:
        """End the video, and return the undecided objects that are still in view."""
        self._drop_monitor.end_stream()
        return self._finalize_tracks(self.tracker.end_all_tracks())

    def build_result(self, instances: Sequence[InstanceResult], is_finished: bool = False) -> ImageResult:
        """Return the next part of the video's result: the newly decided `instances`, and the totals so far."""
        summary = VideoSummary(
            frame_count=self.frame_count,
            instance_count=self._instance_count,
            truncated_count=self._truncated_count,
            unconfirmed_track_count=self.tracker.unconfirmed_count,
            is_finished=is_finished,
            dropped_frame_count=self.dropped_frame_count,
        )
        return replace(self._video_result, instances=tuple(instances), video=summary)

    def get_persistent_issues(self) -> list[Issue]:
        """Return the most frequent issues of the frames, except those that other frames compensate for."""
        compensated_codes = set()
        if self._instance_count:
            compensated_codes.add(IssueCode.NOTHING_FOUND)
            if not self._has_unscaled_instance:
                compensated_codes |= {IssueCode.NO_SCALE, IssueCode.REFERENCE_REJECTED}
        issues = [
            replace(issue, frame_count=frame_count)
            for issue, frame_count in self._issue_counts.most_common()
            if issue.code not in compensated_codes
        ]
        return issues[:MAX_REPORTED_ISSUES]

    def _record_frame_result(self, result: ImageResult) -> None:
        self._issue_counts.update(result.issues)
        if len(self._issue_counts) > 2 * MAX_DISTINCT_ISSUES:
            self._issue_counts = Counter(dict(self._issue_counts.most_common(MAX_DISTINCT_ISSUES)))
        previous = self._video_result
        self._video_result = replace(
            previous,
            height=result.height,
            width=result.width,
            mm_per_px=result.mm_per_px or previous.mm_per_px,
            camera_height_mm=result.camera_height_mm or previous.camera_height_mm,
            input_scale=result.input_scale or previous.input_scale,
            reached_limit=result.reached_limit or previous.reached_limit,
        )

    def _finalize_tracks(self, tracks: Sequence[Track[FrameObservation]]) -> list[InstanceResult]:
        instances = []
        for track in tracks:
            observed_instances = [observation.instance for observation in track.observations]
            instance = merge_observations(observed_instances).with_grades(self.job.merge_grades(observed_instances))
            last_observation = track.last_observation
            summary = TrackSummary(
                first_frame=track.first_observation.frame_index,
                last_frame=last_observation.frame_index,
                observation_count=track.observation_count,
                last_time=last_observation.time,
                last_x=last_observation.instance.center[0],
                last_y=last_observation.instance.center[1],
            )
            instances.append(replace(instance, number=track.number, track=summary))
            self._instance_count += 1
            self._truncated_count += instance.is_truncated
            self._has_unscaled_instance |= QualityFlag.NO_SCALE in instance.quality_flags
        return instances

    def _shows_background(self, previous_frame: np.ndarray, frame: np.ndarray, track: Track[FrameObservation]) -> bool:
        """Always False for an object that had no contrast with its background, which may only have been missed."""
        box = np.array(track.last_observation.instance.box)
        if track.missed_count == 1:
            self._background_colors[track] = estimate_background_color(previous_frame, box)
            if is_background(previous_frame, box, self._background_colors[track]):
                del self._background_colors[track]
        return track in self._background_colors and is_background(frame, box, self._background_colors[track])

    def _choose_stride(self, height: int, width: int) -> int:
        """No frame is skipped until the belt's speed is known, while it stands, or where an object is to be decided."""
        if self.tracker.velocity is None or self.tracker.object_count == 0:
            return 1
        tracks = self.tracker.visible_tracks
        velocity = self.tracker.velocity / self._view_interval  # in pixels per frame period
        speed = float(np.hypot(*velocity))
        if speed == 0 or any(speed * MAX_STRIDE < MAX_STATIONARY_SPEED * track.size for track in tracks):
            return 1

        frames_in_view = 1 / np.abs(velocity / (width, height)).max()
        max_strides = [MAX_STRIDE, 2 * self._stride, frames_in_view / MIN_OBSERVATIONS_PER_OBJECT]
        if len(tracks) > 1:
            centers = np.array([track.center for track in tracks])
            neighbor_distances, _ = scipy.spatial.KDTree(centers).query(centers, [2])
            max_strides.append(MAX_DISPLACEMENT_FRACTION * np.median(neighbor_distances) / speed)

        decision_line = self.job.settings.decide_at.get_axis_and_position()
        if decision_line is not None:
            axis, position = decision_line
            for track in tracks:
                if velocity[axis] and not track.is_decided:
                    frames_to_line = np.ceil((position - track.center[axis]) / velocity[axis])
                    max_strides.append(frames_to_line)
        return max(int(min(max_strides)), 1)
