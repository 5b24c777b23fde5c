"""Tracks objects through a camera's frames, and logs them as they are decided."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from d2agri.io.camera import Camera, CameraState
from d2agri.io.camera_source import CameraFrame, CameraSource
from d2agri.jobs.decisions import DecisionState, apply_decisions
from d2agri.pipeline.video_inspector import VideoInspector
from d2agri.results import ImageResult, InstanceResult
from d2agri.service.background_task import BackgroundTask
from d2agri.service.inspection_service import InspectionService
from d2agri.utils.filesystem import format_timestamp

# Without decisions, a camera still logs a line at this interval, which shows that it runs and reports its issues.
HEARTBEAT_INTERVAL_FRAMES = 300


def _shift_track(instance: InstanceResult, frame_offset: int) -> InstanceResult:
    track = instance.track
    assert track is not None
    track = track._replace(first_frame=track.first_frame + frame_offset, last_frame=track.last_frame + frame_offset)
    return replace(instance, track=track)


class CameraWatcher(BackgroundTask):
    """Logs a line for each frame in which an object is decided.

    Args:
        log_message: receives the changes of the camera's connection.
    """

    description = "The camera watcher"

    def __init__(
        self,
        service: InspectionService,
        source: CameraSource,
        log_message: Callable[[str], None] = lambda message: None,
    ) -> None:
        super().__init__()
        self._service = service
        self._source = source
        self._log_message = log_message
        self._camera: Camera | None = None
        self._video_inspector = VideoInspector(source.name, service.inspector, service.log.counters["object"] + 1)
        self._logged_frame_count = 0

    def run(self) -> None:
        with Camera(self._source, self._log_message) as self._camera:
            self.process_frames(self._camera.read_frames(self.stop_event))

    def process_frames(self, frames: Iterable[CameraFrame]) -> None:
        """Track `frames`. When they end or fail, the objects that are still in view are decided too."""
        video_inspector = self._video_inspector
        try:
            for frame in frames:
                instances = video_inspector.process_camera_frame(frame)
                unlogged_frame_count = video_inspector.frame_count - self._logged_frame_count
                if instances or unlogged_frame_count >= HEARTBEAT_INTERVAL_FRAMES:
                    self._log_tracks(instances, format_timestamp(frame.time))
                self.report_progress()
        finally:
            self._log_tracks(video_inspector.flush_tracks(), format_timestamp())

    def find_problem(self) -> str | None:
        state = CameraState.CONNECTING if self._camera is None else self._camera.get_status().state
        if self.error is None and state != CameraState.STREAMING:
            return f"{self._source} delivers no frames: its state is {state}."
        return super().find_problem()

    def get_health_fields(self) -> dict[str, Any]:
        return {} if self._camera is None else {"camera": self._camera.get_status()._asdict()}

    def _log_tracks(self, instances: Sequence[InstanceResult], timestamp: str) -> None:
        """Log decided tracks, with the issues of the current frame and of the camera."""
        video_inspector = self._video_inspector
        result = video_inspector.build_result(instances)
        if video_inspector.last_frame_result is not None:
            result = result.with_issues(video_inspector.last_frame_result.issues)
        result = result.with_issues(video_inspector.pop_drop_issues() + video_inspector.pop_return_issues())
        if self._camera is not None:
            result = result.with_issues(self._camera.get_issues())
        self.retry_write(partial(self._decide_and_log, result, timestamp))
        self._logged_frame_count = video_inspector.frame_count

    def _decide_and_log(self, result: ImageResult, timestamp: str) -> None:
        service = self._service
        frame_count = self._video_inspector.frame_count
        frame_increment = max(frame_count - self._logged_frame_count, 1)
        fields = {"dropped_frames": self._video_inspector.dropped_frame_count or 0}
        with service.log.lock:
            # From the camera's frame indices to the log's frame numbers.
            frame_offset = service.log.last_frame_number + frame_increment - (frame_count - 1)
            instances = tuple(_shift_track(instance, frame_offset) for instance in result.instances)
            result = replace(result, instances=instances)
            _, decisions = service.job.make_decisions(DecisionState(service.get_decision_count()), result)
            (result,) = apply_decisions([result], decisions)
            service.log_result(result, timestamp, fields, frame_increment)
