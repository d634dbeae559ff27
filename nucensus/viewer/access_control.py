"""ASGI middleware that admits only requests with the viewer's token, ``Host`` and ``Origin``."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_ADDRESS = "127.0.0.1"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessControl:
    """Serves ``app`` under ``/TOKEN/``.

    The token is in the path because a browser would send a cookie to every other port of the host.
    """

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app = app
        self._root_path = f"/{token}"
        self._hosts = (f"{LOOPBACK_ADDRESS}:{port}", f"localhost:{port}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        if reason := self._find_rejection_reason(scope):
            await PlainTextResponse(reason, 403)(scope, receive, send_with_headers)
        else:
            await self._app({**scope, "root_path": self._root_path}, receive, send_with_headers)

    def _find_rejection_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host")
        if host not in self._hosts:
            return f"The Host header must be {self._hosts[0]}. In an SSH tunnel, use the same port at both ends."
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Requests from another Origin are rejected."
        first_segment = "/".join(scope["path"].split("/")[:2])
        if not secrets.compare_digest(first_segment.encode(errors="replace"), self._root_path.encode()):
            return "The token is missing or wrong. Open the URL that `nucensus view` printed."
        return None
