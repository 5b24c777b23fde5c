"""`d2agri serve`: answers images over HTTP, and optionally watches a directory or a camera."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from d2agri.errors import InputError
from d2agri.io.camera_source import CameraSource, parse_camera_settings, parse_camera_source, validate_camera_settings
from d2agri.pipeline.inspector import Inspector
from d2agri.service.api import create_app
from d2agri.service.background_task import BackgroundTask, LineForwarder, ViewTimeoutMonitor
from d2agri.service.directory_watcher import DirectoryWatcher
from d2agri.service.inspection_service import InspectionService
from d2agri.service.result_log import ResultLog
from d2agri.service.server import LOOPBACK_HOST, Server, create_listener, get_listener_url
from d2agri.service.setup_record import describe_setup_change, save_setup
from d2agri.service.view_groups import DEFAULT_VIEW_TIMEOUT_SECONDS
from d2agri.utils.output_protection import lock_output_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress

DEFAULT_PORT = 8000
# After a stop, how long a watcher may take to finish its image, and `on_line` to accept the remaining lines.
TASK_STOP_TIMEOUT_SECONDS = 5
FORWARDER_STOP_TIMEOUT_SECONDS = 2


def _parse_watched_source(
    inspector: Inspector, watch: str | None, camera_resolution: str | None, camera_fps: float | None
) -> CameraSource | Path | None:
    camera_settings = parse_camera_settings(camera_resolution, camera_fps)
    camera_source = parse_camera_source(watch, camera_settings) if watch else None
    validate_camera_settings(camera_settings, has_camera=camera_source is not None)
    if camera_source is not None:
        inspector.job.validate_video()
        return camera_source
    if not watch:
        return None
    if not Path(watch).is_dir():
        raise InputError(f"--watch must be a directory, camera:N or rtsp://HOST/PATH, got {watch!r}.")
    return Path(watch)


def _create_logging_tasks(
    service: InspectionService, source: CameraSource | Path | None, progress: Progress
) -> list[BackgroundTask]:
    tasks: list[BackgroundTask] = []
    if isinstance(source, Path):
        tasks.append(DirectoryWatcher(service, source))
    elif source is not None:
        from d2agri.service.camera_watcher import CameraWatcher  # only video needs PyAV

        tasks.append(CameraWatcher(service, source, progress.log_message))
    if service.job.view_count > 1:
        tasks.append(ViewTimeoutMonitor(service))
    return tasks


def _run_server(
    server: Server, service: InspectionService, tasks: Sequence[BackgroundTask], on_start: Callable[[Server], None]
) -> None:
    """Serve until the server is stopped or one of `tasks` fails, and then raise that task's error."""
    for task in tasks:
        task.start(on_error=server.stop)
    try:
        on_start(server)
        server.run_until_stopped()
    finally:
        for task in tasks:
            task.stop(TASK_STOP_TIMEOUT_SECONDS)
    service.finish()
    for task in tasks:
        if task.error is not None:
            raise task.error


def serve(
    inspector: Inspector,
    out: Path,
    port: int = DEFAULT_PORT,
    host: str = LOOPBACK_HOST,
    token: str | None = None,
    watch: str | None = None,
    progress: Progress = NULL_PROGRESS,
    on_line: Callable[[bytes], None] | None = None,
    on_start: Callable[[Server], None] = lambda server: None,
    view_timeout: float = DEFAULT_VIEW_TIMEOUT_SECONDS,
    camera_resolution: str | None = None,
    camera_fps: float | None = None,
) -> int | None:
    """Run the HTTP service until SIGINT or SIGTERM, or until the watched source fails.

    Args:
        inspector: the model, job and scale.
        out: the directory for the log.
        port: 0 selects a free one.
        host: the address to listen on. Any but loopback requires `token`.
        token: the bearer token that clients must send.
        watch: a directory whose new images are inspected, `camera:0`, or an `rtsp://` URL.
        progress: receives the start-up messages.
        on_line: receives each line of the log in order, on its own thread. It may block without delaying requests.
        on_start: receives the server, whose `stop` any thread may call.
        view_timeout: with the pecan job's `views` above 1, the seconds for which a group waits for its next view.
        camera_resolution: the resolution to request from a watched camera, such as "1280x720".
        camera_fps: the frame rate to request from it.

    Returns:
        None or, if `on_line` has not accepted all lines, the frame number that the remaining ones follow.
    """
    if not 0 < view_timeout < math.inf:
        raise InputError(f"--view-timeout must be a positive number of seconds, got {view_timeout}.")
    source = _parse_watched_source(inspector, watch, camera_resolution, camera_fps)
    with create_listener(host, port, token) as listener, lock_output_directory(out, "serve") as directory:
        log = ResultLog(out)
        service = InspectionService(inspector, log, view_timeout)
        directory.save_manifest()
        log.save_counters()
        save_setup(service.setup, log)
        # Warm up, so that the first request is as fast as the later ones.
        inspector.model(np.zeros((64, 64, 3), np.uint8))

        logging_tasks = _create_logging_tasks(service, source, progress)
        forwarder = None if on_line is None else LineForwarder(log, on_line)
        all_tasks = logging_tasks if forwarder is None else [*logging_tasks, forwarder]
        app = create_app(service, all_tasks, lambda: server.should_exit, bool(token))
        server: Server = Server(app, listener, token, host)
        for line in inspector.job.describe_classes():
            progress.log_message(line)
        progress.log_message(f"Listening on {get_listener_url(listener)}; see /docs. Ctrl-C stops it.")
        progress.log_message(f"Running on {inspector.model.backend.describe_device()}.")
        setup_change = describe_setup_change(service.setup, log)
        if setup_change is not None:
            progress.log_message(setup_change)

        if forwarder is None:
            _run_server(server, service, logging_tasks, on_start)
            return None
        forwarder.start()
        try:
            _run_server(server, service, logging_tasks, on_start)
        finally:
            forwarder.stop(FORWARDER_STOP_TIMEOUT_SECONDS)
        return forwarder.frame_number if forwarder.frame_number < log.last_frame_number else None
