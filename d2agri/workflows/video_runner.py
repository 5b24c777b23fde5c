"""A video or a camera as part of a run. Threads decode ahead of the network, and draw and encode behind it."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2agri.errors import InputError
from d2agri.io.camera import Camera
from d2agri.io.camera_source import CameraSource
from d2agri.io.prefetch import prefetch_iterator, prefetch_map
from d2agri.io.video import DEFAULT_FRAME_RATE, VideoFrame, VideoWriter, open_video
from d2agri.issues import Issue
from d2agri.pipeline.image_processor import make_read_issue
from d2agri.pipeline.inspector import Inspector
from d2agri.pipeline.video_inspector import VideoInspector
from d2agri.reporting.lot_page import build_page_image
from d2agri.reporting.output_directory import get_overlay_name
from d2agri.reporting.overlays import draw_video_frame
from d2agri.results import ImageResult, InstanceResult
from d2agri.results.image_result import Rendering
from d2agri.results.source_file import describe_source_file
from d2agri.workflows.runner import InspectionRun

# The frames that may be queued before the network, and behind it.
FRAME_BUFFER_SIZE = 16


class _TrackedFrame(NamedTuple):
    pixels: np.ndarray
    time: float  # in seconds since the first frame
    result: ImageResult  # of the last frame that the network ran on
    displacement: np.ndarray  # (2,) of the belt since that frame
    object_count: int


class _VideoRunner:
    """Journals one video in parts, and writes its overlay video."""

    def __init__(self, run: InspectionRun, name: str, source: Path | CameraSource, inspector: Inspector) -> None:
        self.run = run
        self.source = source
        self.source_file = describe_source_file(source)
        self.video_inspector = VideoInspector(name, inspector)
        self.overlay_path = get_overlay_name(name, is_video=True)
        self.read_issue: Issue | None = None
        self.is_interrupted = False
        self._camera: Camera | None = None
        self._drop_issues: list[Issue] = []  # that of the longest gap, if any
        self._has_journal_entry = False
        self._has_preview = False
        # The result and overlay of the frame with the most instances, which the report shows.
        self._preview_frame: tuple[ImageResult, np.ndarray] | None = None

    def process_file(self, path: Path) -> None:
        """Process frames until the file ends or fails, or the run is stopped."""
        with open_video(path) as video, closing(prefetch_iterator(video.frames, FRAME_BUFFER_SIZE)) as frames:
            self._write_overlay(self._track_file_frames(frames, video.frame_count), video.frame_rate)

    def process_camera(self, source: CameraSource) -> None:
        """Process frames until the camera fails or the run is stopped."""
        frame_rate = Fraction(source.settings.frame_rate or DEFAULT_FRAME_RATE)
        self._camera = Camera(source, self.run.progress.log_message)
        with self._camera:
            self.run.progress.log_message("Press Ctrl-C to end the recording.")
            self._write_overlay(self._track_camera_frames(self._camera), frame_rate)
        # The signal ends this recording normally, and the run continues.
        if self.read_issue is None:
            self.run.stop_event.clear()

    def write_last_part(self) -> None:
        """Journal the objects that are still in view, with the video's issues."""
        instances = self.video_inspector.flush_tracks()
        result = self.video_inspector.build_result(instances, is_finished=not self.is_interrupted)
        if self.read_issue is not None:
            result = replace(result, issues=(self.read_issue,), failed=True)
        issues = self.video_inspector.get_persistent_issues() + self.video_inspector.pop_return_issues()
        self._add_part(result.with_issues(issues), update_preview=True)

    def _write_overlay(self, frames: Iterator[_TrackedFrame], frame_rate: Fraction) -> None:
        """Consume `frames`. The output directory is left unchanged unless there is at least one."""
        first_frame = next(frames, None)
        if first_frame is None:
            return
        directory = self.run.directory
        self.run.writer.open()
        writer = VideoWriter(directory.back_up_if_modified(self.overlay_path), frame_rate)
        try:
            with closing(writer):
                encoded_frames = prefetch_map(
                    partial(self._encode_frame, writer),
                    chain([first_frame], self._end_at_read_error(frames)),
                    thread_count=1,
                    buffer_size=FRAME_BUFFER_SIZE,
                )
                deque(encoded_frames, maxlen=0)
        finally:
            directory.register_file(self.overlay_path)

    def _end_at_read_error(self, frames: Iterator[_TrackedFrame]) -> Iterator[_TrackedFrame]:
        try:
            yield from frames
        except InputError as error:
            # Raising it would cancel the encoding of the queued frames.
            self.read_issue = make_read_issue(error, self.source)

    def _track_file_frames(self, frames: Iterator[VideoFrame], frame_count: int | None) -> Iterator[_TrackedFrame]:
        video_inspector = self.video_inspector
        for frame in frames:
            self._add_instances(video_inspector.process_frame(frame.pixels, round(frame.time, 3), frame.interval))
            yield self._describe_frame(frame.pixels, frame.time)
            # A container's frame count may be too low, and a fraction of 1 would end the progress bar.
            self._report_progress(min(video_inspector.frame_count / frame_count, 0.999) if frame_count else None)
            if self.run.stop_event.is_set():
                self.is_interrupted = True
                return

    def _track_camera_frames(self, camera: Camera) -> Iterator[_TrackedFrame]:
        start_time = None
        for frame in camera.read_frames(self.run.stop_event):
            if start_time is None:
                start_time = frame.monotonic_time
            self._add_instances(self.video_inspector.process_camera_frame(frame))
            yield self._describe_frame(frame.pixels, frame.monotonic_time - start_time)
            self._report_progress(None)
        if start_time is None:
            raise InputError(f"{camera.source} delivered no frame before the run was stopped.")

    def _describe_frame(self, pixels: np.ndarray, time: float) -> _TrackedFrame:
        video_inspector = self.video_inspector
        result = video_inspector.last_frame_result
        assert result is not None, "The first frame is never skipped."
        return _TrackedFrame(pixels, time, result, video_inspector.displacement, video_inspector.tracker.object_count)

    def _report_progress(self, fraction: float | None) -> None:
        video_inspector = self.video_inspector
        message = f"{video_inspector.tracker.object_count} counted"
        if video_inspector.dropped_frame_count:
            message += f", {video_inspector.dropped_frame_count} frames dropped"
        self.run.progress.update(video_inspector.name, fraction, message)

    def _collect_camera_issues(self) -> list[Issue]:
        """Return the camera's issues so far. Every part has them, as any part may be the last before a kill."""
        if self._camera is None:
            return []
        issues = self._drop_issues + self.video_inspector.pop_drop_issues()
        self._drop_issues = sorted(issues, key=lambda issue: float(issue.parameters["seconds"]))[-1:]
        return self._drop_issues + self._camera.get_issues()

    def _encode_frame(self, writer: VideoWriter, frame: _TrackedFrame) -> None:
        overlay = draw_video_frame(frame.pixels, frame.result, self.run.job, frame.displacement, frame.object_count)
        if self._preview_frame is None or len(frame.result.instances) > len(self._preview_frame[0].instances):
            self._preview_frame = frame.result, overlay
        self.run.directory.touch()
        writer.write(overlay, frame.time)

    def _add_instances(self, instances: Sequence[InstanceResult]) -> None:
        if instances:
            self._add_part(self.video_inspector.build_result(instances), update_preview=not self._has_preview)

    def _add_part(self, result: ImageResult, update_preview: bool) -> None:
        rendering = None
        if self._preview_frame is not None:
            frame_result, overlay = self._preview_frame
            preview = {}
            if update_preview:
                assert frame_result.content is not None
                preview = build_page_image(frame_result.content, overlay, len(self.run.setup.subdirectories))
                self._has_preview = True
            rendering = Rendering(self.overlay_path, preview)
        result = result.with_issues(self._collect_camera_issues())
        result = replace(result, source_file=self.source_file, rendering=rendering)
        self.run.add_result(result, is_continuation=self._has_journal_entry)
        self._has_journal_entry = True


def inspect_video(run: InspectionRun, name: str, source: Path | CameraSource, inspector: Inspector) -> None:
    """Add a video to a run. The objects before a read error count, and the error becomes the video's issue.

    Args:
        name: the video's name in the outputs.
        source: a file, or a camera, which is recorded until the run's stop event is set.
    """
    runner = _VideoRunner(run, name, source, inspector)
    try:
        inspector.job.validate_video()
        if isinstance(source, Path):
            runner.process_file(source)
        else:
            runner.process_camera(source)
    except InputError as error:
        runner.read_issue = make_read_issue(error, source)
    runner.write_last_part()
    run.progress.update(name, 1)
