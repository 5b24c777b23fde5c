"""The HTTP API of the review page.

Every path starts with the server's token, so the relative URLs of the page and of the reports carry it. A cookie would
also be sent to other ports of this host. No request can name an arbitrary file: images are addressed by id, and output
files must be on an allowlist.
"""

import importlib.util
import json
import re
import secrets
import threading
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse
from pydantic import Field, ValidationError

from d2agri.errors import InputError
from d2agri.inference import prompts
from d2agri.io.images import encode_image
from d2agri.pipeline.corrections import FrozenModel
from d2agri.reporting.outputs import OUTPUT_FILENAMES
from d2agri.reporting.pages import render_page
from d2agri.review.edits import Box, Edit
from d2agri.review.session import ImageNotFoundError, ReviewSession, VersionConflictError
from d2agri.review.source_verifier import ImageUnavailableError
from d2agri.review.training_job import MODELS_DIRECTORY, TrainingJob, write_training_labels
from d2agri.service.middleware import read_body
from d2agri.service.server import DISABLED_TELEMETRY
from d2agri.utils.filesystem import to_absolute_path

MAX_BODY_BYTES = 2_000_000
MAX_TRAINING_MINUTES = 24 * 60
JPEG_QUALITY = 95
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
STATUS_BY_ERROR_TYPE: dict[type[Exception], HTTPStatus] = {
    VersionConflictError: HTTPStatus.CONFLICT,
    ImageNotFoundError: HTTPStatus.NOT_FOUND,
    ImageUnavailableError: HTTPStatus.GONE,
}
TRAINING_REPORT_PATTERN = re.compile(rf"{MODELS_DIRECTORY}/\d+/report\.html")
INVALID_TOKEN_MESSAGE = "The token in this address is missing or outdated. Open the address that d2agri review printed."
TRAINING_INSTALL_HINT = "Training needs torch and Detectron2. In the checkout, run make install."


class EditRequest(FrozenModel):
    """An edit, and the version of the image that the page last received."""

    version: str
    edit: Edit


class PrepareRequest(FrozenModel):
    """The region that the page shows, for the prompt model to encode in advance."""

    visible_box: Box


class TrainingRequest(FrozenModel):
    """The time budget of a training run."""

    minutes: Annotated[float, Field(gt=0, le=MAX_TRAINING_MINUTES)]


def _require_json_body[Model: FrozenModel](model_type: type[Model]) -> Any:
    """Return a FastAPI dependency that parses a request body of limited size as `model_type`."""

    async def parse_body(request: Request) -> Model:
        # A cross-origin page cannot send this media type without a CORS preflight.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type != "application/json":
            message = f"Content-Type must be application/json, got {media_type!r}."
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        body = await read_body(request, MAX_BODY_BYTES)
        try:
            return model_type.model_validate_json(body)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, f"{key}: {first_error['msg']}.") from error

    return Depends(parse_body)


def _create_json_response(content: Any) -> Response:
    """Much faster than FastAPI's encoder for thousands of polygons, and it escapes surrogates in file names."""
    text = json.dumps(content, separators=(",", ":"), default=lambda numpy_scalar: numpy_scalar.item())
    return Response(text, media_type="application/json")


def _replace_surrogates(text: str) -> str:
    """A file name that is not valid UTF-8 contains surrogates, which cannot be encoded in a response."""
    return text.encode(errors="replace").decode()


def _resolve_output_path(session: ReviewSession, relative_path: str) -> Path:
    """Return the path of an allowed output file. A symbolic link must not lead out of the output directory."""
    overlay_paths = (result.rendering.overlay_path for result in session.run.results.values() if result.rendering)
    is_allowed = (
        relative_path in OUTPUT_FILENAMES
        or relative_path in overlay_paths
        or TRAINING_REPORT_PATTERN.fullmatch(relative_path) is not None
    )
    path = session.directory / relative_path
    if is_allowed and path.is_file() and path.resolve().is_relative_to(session.directory.resolve()):
        return path
    raise HTTPException(HTTPStatus.NOT_FOUND, "There is no such output.")


async def _authenticate_request(
    token: str, request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Reject a request whose path does not start with `token`, and add `SECURITY_HEADERS` to the response."""
    first_segment = request.scope["path"].removeprefix("/").partition("/")[0]
    if secrets.compare_digest(first_segment.encode(errors="replace"), token.encode()):
        response = await call_next(request)
    else:
        response = PlainTextResponse(INVALID_TOKEN_MESSAGE, HTTPStatus.FORBIDDEN)
    response.headers.update(SECURITY_HEADERS)
    return response


def _handle_input_error(request: Request, error: Exception) -> Response:
    status = STATUS_BY_ERROR_TYPE.get(type(error), HTTPStatus.BAD_REQUEST)
    return JSONResponse({"detail": _replace_surrogates(str(error))}, status)


def _handle_os_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, OSError)
    message = f"That could not be done: {error.strerror or error}."
    return JSONResponse({"detail": message}, HTTPStatus.INSUFFICIENT_STORAGE)


def create_app(session: ReviewSession, training_job: TrainingJob, token: str) -> FastAPI:
    """Create the application that serves the review page, its API and the output files of `session` below /TOKEN/."""
    app = FastAPI(openapi_url=None, telemetry=DISABLED_TELEMETRY)
    router = APIRouter(prefix=f"/{token}")
    app.middleware("http")(partial(_authenticate_request, token))
    app.add_exception_handler(InputError, _handle_input_error)
    app.add_exception_handler(OSError, _handle_os_error)

    can_prompt = prompts.is_installed()
    can_train = importlib.util.find_spec("detectron2") is not None
    training_start_lock = threading.Lock()

    def reload_run() -> None:
        # A running job may be rewriting the journal.
        if not training_job.state.is_running:
            session.reload_run_if_changed()

    @router.get("/")
    def get_page() -> Response:
        directory = to_absolute_path(session.directory)
        html = render_page(
            "review.html",
            "d2agri.review",
            title=f"{directory.parent.name}/{directory.name}",
            prompt_install_hint="" if can_prompt else prompts.INSTALL_HINT,
            training_install_hint="" if can_train else TRAINING_INSTALL_HINT,
        )
        return HTMLResponse(_replace_surrogates(html))

    @router.get("/api/status")
    def get_status() -> Response:
        reload_run()
        return _create_json_response({**session.get_status(), "training": asdict(training_job.state)})

    @router.get("/api/photos/{image_id}")
    def get_image_state(image_id: str) -> Response:
        return _create_json_response(session.get_image_state(image_id))

    @router.get("/api/photos/{image_id}/pixels")
    def get_pixels(image_id: str) -> Response:
        jpeg = encode_image(session.get_pixels(image_id), quality=JPEG_QUALITY)
        return Response(jpeg, media_type="image/jpeg")

    @router.get("/api/photos/{image_id}/rows")
    def get_measurements(image_id: str) -> Response:
        return _create_json_response(session.get_measurements(image_id).to_json())

    @router.post("/api/photos/{image_id}/edits")
    def apply_edit(image_id: str, body: Annotated[EditRequest, _require_json_body(EditRequest)]) -> Response:
        reload_run()
        return _create_json_response(session.apply_edit(image_id, body.version, body.edit))

    @router.post("/api/photos/{image_id}/prepare")
    def prepare_prompts(image_id: str, body: Annotated[PrepareRequest, _require_json_body(PrepareRequest)]) -> None:
        context = session.get_edit_context(image_id)
        context.prepare_prompt_window(box=body.visible_box, visible_box=body.visible_box)

    @router.post("/api/training")
    def start_training(body: Annotated[TrainingRequest, _require_json_body(TrainingRequest)]) -> None:
        if not can_train:
            raise InputError(TRAINING_INSTALL_HINT)
        with training_start_lock:
            if training_job.state.is_running:
                raise InputError("Training is under way already.")
            session.reload_run_if_changed()
            labels_path, log_lines = write_training_labels(session.run, session.correction_store)
            training_job.start(session.directory, labels_path, body.minutes, log_lines)

    @router.delete("/api/training")
    def stop_training() -> None:
        training_job.stop()

    @router.get("/files/{relative_path:path}")
    def get_output_file(relative_path: str) -> Response:
        return FileResponse(_resolve_output_path(session, relative_path))

    app.include_router(router)
    return app
