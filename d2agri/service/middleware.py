"""Access control and request size limits, for every server of d2agri."""

import asyncio
import ipaddress
import secrets
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from d2agri.errors import InputError

MIN_TOKEN_LENGTH = 16
TOKEN_VARIABLE = "D2AGRI_TOKEN"
# These need no token: the API documentation contains no data, and a browser cannot send a token when it navigates.
PUBLIC_PATH_PREFIXES = ("/docs", "/openapi.json", "/static-offline-docs/")
# How long the rest of a rejected request's body is read and discarded.
DRAIN_TIMEOUT_SECONDS = 30


def _parse_ip_address(hostname: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(hostname)
    except ValueError:
        return None


def is_loopback(hostname: str) -> bool:
    """Return whether `hostname` is "localhost" or a loopback IP address. No name is resolved."""
    if hostname == "localhost":
        return True
    address = _parse_ip_address(hostname)
    return address is not None and address.is_loopback


def validate_token(host: str, token: str | None) -> None:
    """Raise `InputError` if `token` is too weak, or is missing although `host` is not a loopback address."""
    if not token:
        if not is_loopback(host):
            raise InputError(
                f"host {host!r} is reachable from other computers, so it requires a token. "
                f"Set the environment variable {TOKEN_VARIABLE}."
            )
    elif len(token) < MIN_TOKEN_LENGTH or not token.isascii():
        raise InputError(f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters, all of them ASCII.")


def _is_cross_origin(headers: Headers, host: str) -> bool:
    """Return whether a page of another origin sent the request. Following a link from such a page is allowed."""
    origin = headers.get("origin")
    if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
        return True
    is_from_other_origin = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_navigation = headers.get("sec-fetch-dest") == "document"
    return is_from_other_origin and not is_navigation


class AuthMiddleware:
    """Validates the Host header, the origin and the bearer token of each request.

    The first two checks block pages of other sites, which a browser on this computer would let reach a local server.

    Args:
        app: receives the accepted requests.
        token: the bearer token that clients must send. If it is set, Host may be any IP address.
        allowed_hostnames: the names that Host may have, in addition to loopback's.
    """

    def __init__(self, app: ASGIApp, token: str | None = None, allowed_hostnames: tuple[str, ...] = ()) -> None:
        self.app = app
        self.token = token
        self.allowed_hostnames = {hostname.lower() for hostname in allowed_hostnames}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._validate_request(Headers(scope=scope), scope["path"])
            except HTTPException as error:
                response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
                await response(scope, receive, send)
                return
        await self.app(scope, receive, send)

    def _is_allowed_host(self, host: str) -> bool:
        if "@" in host:  # `urlsplit` would discard the text before it as user information.
            return False
        try:
            hostname = urlsplit(f"//{host}").hostname
        except ValueError:
            return False
        if hostname is None:
            return False
        if is_loopback(hostname) or hostname in self.allowed_hostnames:
            return True
        return bool(self.token) and _parse_ip_address(hostname) is not None

    def _validate_request(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "")
        if not self._is_allowed_host(host):
            raise HTTPException(HTTPStatus.FORBIDDEN, f"The Host header must name this server, got {host!r}.")
        if _is_cross_origin(headers, host):
            raise HTTPException(HTTPStatus.FORBIDDEN, "Cross-origin requests are not allowed.")
        if self.token and not path.startswith(PUBLIC_PATH_PREFIXES):
            authorization = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(authorization, f"Bearer {self.token}".encode()):
                message = "The token is missing or invalid. Send the header Authorization: Bearer TOKEN."
                raise HTTPException(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})


class BodyDrainMiddleware:
    """Discards the unread body of a request before its error response ends.

    Closing a socket that has unread data resets the connection, and most clients send their whole body before they
    read the response. The response's content is sent first, for those that read earlier.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True
        is_error = False

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            nonlocal is_error
            if message["type"] == "http.response.start":
                is_error = message["status"] >= HTTPStatus.BAD_REQUEST
            elif is_error and has_unread_body and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, receive_message, send_message)


def _validate_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise HTTPException(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The request body exceeds the limit of {max_bytes // 10**6} MB."
        )


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Read the body of a request, which may be chunked.

    Raises:
        HTTPException: 413 as soon as the body is known to exceed `max_bytes`, or 400 if the client disconnects.
    """
    _validate_body_size(int(request.headers.get("content-length", 0)), max_bytes)
    chunks = []
    byte_count = 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            byte_count += len(chunk)
            _validate_body_size(byte_count, max_bytes)
    except ClientDisconnect as error:
        message = f"The client disconnected after {byte_count} bytes of the request body."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from error
    return b"".join(chunks)
