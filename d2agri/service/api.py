"""The HTTP routes of `d2agri serve`.

The names of the routes and response models, and their docstrings, are published in /openapi.json.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field

from d2agri.errors import InputError
from d2agri.service.background_task import BackgroundTask
from d2agri.service.inspection_service import InspectionService
from d2agri.service.middleware import read_body
from d2agri.service.result_log import ResultLog
from d2agri.service.server import DISABLED_TELEMETRY

MAX_BODY_BYTES = 100_000_000
# Inference on one image occupies all cores. The second worker decodes and measures concurrently.
WORKER_COUNT = 2
# Includes the requests that are being uploaded, queued or processed.
MAX_PENDING_REQUESTS = 16
UPLOAD_TIMEOUT_SECONDS = 30
STREAM_POLL_INTERVAL_SECONDS = 0.005

IMAGE_REQUEST_BODY = {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
INSPECT_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not a readable image, or `name` names no view; `detail` gives the reason"},
    408: {"description": f"The upload exceeded the timeout of {UPLOAD_TIMEOUT_SECONDS} s"},
    413: {"description": f"The body exceeds {MAX_BODY_BYTES // 10**6} MB"},
    503: {"description": "Too many requests are pending; retry"},
    507: {"description": "The log cannot be written, so no result is returned"},
}
STREAM_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    410: {"description": "The requested lines are not buffered; read the log files instead"},
}


class Reply(BaseModel):
    """The result of one image, which is also one line of the log."""

    frame: int = Field(description="A sequence number that is unique within one output directory.")
    time: str = Field(description="When the image was received, in ISO 8601.")
    photo: str = Field(description="The name of the image.")
    objects: list[dict[str, Any]] = Field(description="The rows of objects.csv.")
    problem: str | None = Field(description="Why the rows are incomplete.")
    issue_codes: str | None = Field(description="The stable codes of `problem`, separated by spaces.")
    setup: dict[str, Any] = Field(description="The `model`, `job`, `unit` and `scale`, and an `id` of all settings.")
    view_group: str | None = Field(None, description="With several views: NAME, for an image called NAME_1.")
    view: str | None = Field(None, description="With several views: 1, for an image called NAME_1.")
    decisions: list[dict[str, Any]] | None = Field(
        None, description="With several views: the decision on each object, or null until the last view has arrived."
    )


class Health(BaseModel):
    """The state and configuration of the service."""

    status: str = Field(description="`ok`, or `unavailable` with the status code 503.")
    detail: str | None = Field(description="Why the service is unavailable.")
    frame: int = Field(description="The last frame number in the log.")
    waiting: int = Field(description="The number of pending requests.")
    job: str
    unit: str
    classes: list[str]
    setup: dict[str, Any] = Field(description="As in each line of the log.")
    camera: dict[str, Any] | None = Field(None, description="The state and frame counts of a watched camera.")
    streamed_frame: int | None = Field(None, description="The last frame number that `--stream` has printed.")


async def _stream_lines(log: ResultLog, frame_number: int, is_stopping: Callable[[], bool]) -> AsyncIterator[bytes]:
    """Yield the log's lines after `frame_number` as they are written.

    The stream ends if the client falls behind the log's buffer, so that it never skips a line silently.
    """
    while not is_stopping():
        if log.last_frame_number > frame_number:
            lines = log.get_lines_after(frame_number)
            if lines is None:
                return
            if lines:
                frame_number = lines[-1].frame_number
                yield b"".join(line.content + b"\n" for line in lines)
        await asyncio.sleep(STREAM_POLL_INTERVAL_SECONDS)


def create_app(
    service: InspectionService,
    tasks: Sequence[BackgroundTask],
    is_stopping: Callable[[], bool],
    has_token: bool = False,
) -> FastAPI:
    """Create the ASGI application. It has no access control, which `Server` adds.

    Args:
        service: inspects the images and logs the results.
        tasks: the service is healthy only while all of them are.
        is_stopping: returns True once the server is shutting down, which ends the open streams.
        has_token: whether the /docs page gets an input field for the bearer token.
    """
    dependencies = [Depends(HTTPBearer(auto_error=False))] if has_token else []
    app = FastAPIOffline(
        title="d2agri",
        version=version("d2agri"),
        redoc_url=None,
        dependencies=dependencies,
        telemetry=DISABLED_TELEMETRY,
        # By default, Swagger UI may send the schema's URL to validator.swagger.io.
        swagger_ui_parameters={"validatorUrl": None},
    )
    executor = ThreadPoolExecutor(WORKER_COUNT)
    log = service.log
    job = service.inspector.job
    pending_request_count = 0

    @app.get("/v1/health", name="health", responses={503: {"model": Health, "description": "See `detail`"}})
    def get_health(response: Response) -> Health:
        """Check the log's disk, the watched camera or directory, and the output of `--stream`."""
        problems = [log.find_storage_problem()]
        task_fields = {}
        for task in tasks:
            problems.append(task.find_problem())
            task_fields.update(task.get_health_fields())
        detail = " ".join(filter(None, problems)) or None
        if detail is not None:
            response.status_code = HTTPStatus.SERVICE_UNAVAILABLE
        return Health(
            status="ok" if detail is None else "unavailable",
            detail=detail,
            frame=log.last_frame_number,
            waiting=pending_request_count,
            job=job.settings.job,
            unit=job.scale.unit,
            classes=list(job.class_names),
            setup=service.setup.summary,
            **task_fields,
        )

    @app.post(
        "/v1/inspect",
        name="inspect",
        response_model=Reply,
        responses=INSPECT_ERROR_RESPONSES,
        openapi_extra={"requestBody": IMAGE_REQUEST_BODY},
    )
    async def inspect_image(request: Request, name: Annotated[str, Query(max_length=200)] = "photo") -> Response:
        """Inspect the image file in the body. `name` is returned as `photo`. The result is logged before it is sent."""
        nonlocal pending_request_count
        if pending_request_count >= MAX_PENDING_REQUESTS:
            message = f"The limit of {MAX_PENDING_REQUESTS} pending requests is reached. Retry the request."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})
        if request.headers.get("content-type", "").startswith("multipart/"):
            message = "The body must be an image file, got a multipart form. Use: curl --data-binary @image.jpg"
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)

        pending_request_count += 1
        try:
            with service.view_groups.suspend_timeouts([name]):
                async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                    content = await read_body(request, MAX_BODY_BYTES)
                line = await asyncio.get_running_loop().run_in_executor(executor, service.inspect_bytes, content, name)
        except InputError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
        except TimeoutError as error:
            message = f"The upload exceeded the timeout of {UPLOAD_TIMEOUT_SECONDS} s."
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from error
        except OSError as error:
            message = f"The log cannot be written: {error.strerror}."
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, message) from error
        finally:
            pending_request_count -= 1
        return Response(line, media_type="application/json")

    @app.get("/v1/stream", name="stream", response_class=StreamingResponse, responses=STREAM_ERROR_RESPONSES)
    async def stream_log(after: int | None = None) -> StreamingResponse:
        """Stream each new line of the log. With `after`, start with the lines that follow that recent frame number."""
        frame_number = log.last_frame_number if after is None else after
        if log.get_lines_after(frame_number) is None:
            message = f"The lines after frame {frame_number} are not buffered. Read them from the log files."
            raise HTTPException(HTTPStatus.GONE, message)
        return StreamingResponse(_stream_lines(log, frame_number, is_stopping), media_type="application/x-ndjson")

    return app
