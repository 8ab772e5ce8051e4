"""What each request passes before any route sees it: its origin, its token and its size."""

import json
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stabsearch.service.models import Refusal

# None of these tells anything about a workload or a sweep.
_PUBLIC = ("/", "/health", "/openapi.json")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    413: {"Connection": "close"},
    503: {"Connection": "close", "Retry-After": "1"},
}


def refused(refusal: Refusal) -> Response:
    # Escaped to ASCII, since the message may quote input that is not valid Unicode.
    body = json.dumps({"detail": str(refusal)[:2000]})
    return Response(body, refusal.status, _ADVICE.get(refusal.status), "application/json")


class Gate:
    def __init__(self, app: ASGIApp, token: str, body_bytes: int) -> None:
        self._app = app
        self._token = token.encode()
        self._body_bytes = body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *_HEADERS]
            await send(message)

        headers = Headers(scope=scope)
        path = scope["path"]
        try:
            if not (path in _PUBLIC or path.startswith("/static/")):
                _check_origin(headers)
                self._check_token(headers)
            unread = [await self._body(headers, receive)]
        except Refusal as refusal:
            await refused(refusal)(scope, receive, send_with_headers)
            return

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send_with_headers)

    def _check_token(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(given.strip().encode(), self._token)
        if not (right and scheme.lower() == "bearer"):
            raise Refusal(
                401, "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            )

    async def _body(self, headers: Headers, receive: Receive) -> Message:
        body = bytearray()
        declared = int(headers.get("content-length", 0))
        while max(declared, len(body)) <= self._body_bytes:
            message = await receive()
            if message["type"] != "http.request":
                return message
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= self._body_bytes:
                return {"type": "http.request", "body": bytes(body)}
        raise Refusal(413, f"The body is over this service's limit of {self._body_bytes:,} bytes.")


def _check_origin(headers: Headers) -> None:
    """Refuse another site's page. This is a second lock: with no cookie, it has no token anyway."""
    site = headers.get("sec-fetch-site")
    origin = headers.get("origin")
    if site:  # the browser's own word, which also holds behind a proxy that changes the host
        foreign = site not in ("same-origin", "none")
    else:
        try:
            foreign = origin is not None and urlsplit(origin).netloc != headers.get("host")
        except ValueError:
            foreign = True
    if foreign:
        raise Refusal(403, "A web page from another origin may not use this service.")
