"""Host, origin, token, size and queue checks. They run before an upload is read, or while it arrives."""

import asyncio
import ipaddress
import re
import secrets
from collections.abc import Collection
from http import HTTPStatus

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hilum.server.limits import Limits

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_PUBLIC_PATHS = ("/", "/health", "/openapi.json")  # they disclose nothing about the model or a patient
_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[^\[\]:/@\s]+))(?::\d{1,5})?")
_SECURITY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
]


def parse_ip_address(host: str) -> IpAddress | None:
    """Parse an IP address or `localhost`. Any other name gives None, and is never resolved."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None


class AccessControlMiddleware:
    """Rejects unauthorized and oversized requests, and adds security headers to every response.

    Args:
        app: The wrapped application.
        limits: The limits on uploads.
        token: The required bearer token, or "" for none.
        allowed_hosts: Host names that the Host header may contain, besides `localhost`.
        public_paths: The paths that need no token.
    """

    def __init__(
        self,
        app: ASGIApp,
        limits: Limits,
        token: str,
        allowed_hosts: Collection[str],
        public_paths: Collection[str] = _PUBLIC_PATHS,
    ) -> None:
        self._public_paths = public_paths
        self._app = app
        self._limits = limits
        self._token = token
        self._allowed_hosts = {host.lower() for host in allowed_hosts}
        self._upload_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if "headers" in message:
                message = {**message, "headers": [*message["headers"], *_SECURITY_HEADERS]}
            await send(message)

        is_upload = scope["method"] == "POST"
        try:
            self._validate_request(scope["path"], Headers(scope=scope), is_upload)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send_with_headers)
            return

        slot_count = 1 if is_upload else 0
        self._upload_count += slot_count
        try:
            await self._app(scope, self._limit_receive(receive), send_with_headers)
        finally:
            self._upload_count -= slot_count

    def _validate_request(self, path: str, headers: Headers, is_upload: bool) -> None:
        host_header = headers.get("host", "").lower()
        if not self._is_allowed_host(host_header):
            detail = "The Host header does not name this service. Start it with --allow-host NAME."
            raise HTTPException(HTTPStatus.BAD_REQUEST, detail)
        origin = headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host_header:
            raise HTTPException(HTTPStatus.FORBIDDEN, "Cross-origin requests are not allowed.")
        if self._token and path not in self._public_paths and not self._has_valid_token(headers):
            detail = "Send the header Authorization: Bearer TOKEN."
            raise HTTPException(HTTPStatus.UNAUTHORIZED, detail, {"WWW-Authenticate": "Bearer"})
        self._validate_size(float(headers.get("content-length", 0)))
        if is_upload and self._upload_count >= self._limits.queue:
            detail = f"The queue is full, with {self._limits.queue} uploads. Try again shortly."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, detail, {"Retry-After": "1"})

    def _is_allowed_host(self, host_header: str) -> bool:
        """Prevent DNS rebinding: a web page can point its own host name at this machine, but not an IP address."""
        match = _HOST_PATTERN.fullmatch(host_header)
        if match is None:
            return False
        host = match["ipv6"] or match["name"]
        if host in self._allowed_hosts:
            return True
        address = parse_ip_address(host)
        return address is not None and (address.is_loopback or bool(self._token))

    def _has_valid_token(self, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(credentials.strip().encode(), self._token.encode())

    def _validate_size(self, byte_count: float) -> None:
        if byte_count > self._limits.max_upload_bytes:
            detail = f"The upload is over the limit of {self._limits.megabytes:g} MB (--megabytes)."
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)

    def _limit_receive(self, receive: Receive) -> Receive:
        """Wrap `receive` with the idle timeout and the size limit, since a chunked upload has no Content-Length."""
        byte_count = 0

        async def receive_within_limits() -> Message:
            nonlocal byte_count
            try:
                async with asyncio.timeout(self._limits.idle_timeout):
                    message = await receive()
            except TimeoutError:
                detail = f"The upload stalled for {self._limits.idle_timeout:g} s."
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail) from None
            byte_count += len(message.get("body", b""))
            self._validate_size(byte_count)
            return message

        return receive_within_limits
