"""Runs an ASGI application behind `AuthMiddleware`."""

import signal
import socket
import threading
from contextlib import suppress

import uvicorn
from fastapi.telemetry import TelemetryConfig
from starlette.types import ASGIApp

from d2agri.errors import InputError
from d2agri.service.middleware import AuthMiddleware, BodyDrainMiddleware, validate_token

LOOPBACK_HOST = "127.0.0.1"
# How long requests in progress may take to finish after a stop.
SHUTDOWN_TIMEOUT_SECONDS = 10
# The `telemetry` argument of every FastAPI application. By default, FastAPI reports to OpenTelemetry.
DISABLED_TELEMETRY = TelemetryConfig(
    tracing=False, metrics=False, logs=False, operation_spans=False, auto_configure=False
)


def _is_ipv6_address(host: str) -> bool:
    return ":" in host


def create_listener(host: str, port: int, token: str | None = None) -> socket.socket:
    """Create a listening TCP socket.

    Args:
        host: the address to bind. Any but loopback requires `token`.
        port: 0 selects a free one.
        token: the bearer token of the server, which is only validated here.

    Raises:
        InputError: if the token is missing or too weak, or the address cannot be bound.
    """
    validate_token(host, token)
    family = socket.AF_INET6 if _is_ipv6_address(host) else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot listen on port {port} of {host}: {reason}.") from error
    # The headers and the body of a response are sent separately. With Nagle's algorithm, the body would wait until
    # the client acknowledges the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    """Return the base URL of a listening socket, such as "http://127.0.0.1:8000"."""
    host, port = listener.getsockname()[:2]
    if _is_ipv6_address(host):
        host = f"[{host}]"
    return f"http://{host}:{port}"


class Server(uvicorn.Server):
    """A Uvicorn server with access control.

    Args:
        app: the application.
        listener: from `create_listener`. It is closed when the server stops.
        token: the bearer token that clients must send.
        hostname: if `token` is set, clients may address the server by this name or by the computer's.
    """

    def __init__(
        self, app: ASGIApp, listener: socket.socket, token: str | None = None, hostname: str = LOOPBACK_HOST
    ) -> None:
        self.listener = listener
        allowed_hostnames = (hostname, socket.gethostname()) if token else ()
        config = uvicorn.Config(
            BodyDrainMiddleware(AuthMiddleware(app, token, allowed_hostnames)),
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)

    def stop(self) -> None:
        """Request a graceful shutdown. Any thread may call this."""
        self.should_exit = True

    def run_until_stopped(self) -> None:
        """Serve until `stop` is called or, on the main thread, until SIGINT or SIGTERM. Then return normally."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread:
            # Uvicorn raises the signal again after its shutdown, and the default handler would end the process.
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt), self.listener:
                self.run([self.listener])
        finally:
            if is_main_thread:
                signal.signal(signal.SIGTERM, previous_handler)
