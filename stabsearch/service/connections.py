"""Keep the open connections within a limit, so that the service never runs out of descriptors."""

import asyncio
import json
import resource
import socket
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from stabsearch.service.models import Limits

# Asyncio accepts this many at a time, each holding a descriptor before it can be refused.
ACCEPTED_AT_ONCE = 8
BACKLOG = 2048


def within_descriptors(limits: Limits) -> Limits:
    """Lower the limits to fit the descriptors that this process may open.

    Half of them are left for files and sweeps, and half of the connections for requests.
    """
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = descriptors // 2 if descriptors > 0 else limits.connections
    connections = min(limits.connections, most)
    streams = min(limits.streams, connections // 2)
    return limits.model_copy(update={"connections": connections, "streams": streams})


class _Connection(H11Protocol):
    """Drops a half-sent request or an unread answer, on which Uvicorn's own waits for ever."""

    limits: Limits

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._since = time.monotonic()
        others = [each for each in self.connections if not each.transport.is_closing()]
        if len(others) > self.limits.connections:
            # The one that has kept us waiting longest makes room, so silent clients shut none out.
            waiting = (each for each in others if isinstance(each, _Connection) and each.is_awaited)
            busy = f"The service is at its limit of {self.limits.connections} connections."
            min(waiting, key=lambda each: each._since).turn_away(503, f"{busy} Try again.")

    def on_response_complete(self) -> None:
        self._since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._since = time.monotonic()
        super().pause_writing()

    @property
    def is_awaited(self) -> bool:
        """Whether the next move is the client's."""
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) or self.flow.write_paused

    def end_if_slow(self) -> None:
        seconds = self.limits.request_seconds
        if self.is_awaited and time.monotonic() - self._since > seconds:
            self.turn_away(408, f"The request did not arrive within the limit of {seconds} s.")

    def turn_away(self, status: int, detail: str) -> None:
        # On a kept connection that is idle, an answer would be taken for that of the next request.
        is_idle = (
            self.cycle and self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        )
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not is_idle:
            body = json.dumps({"detail": detail})
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
            head += (
                f"Retry-After: 1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            )
            with suppress(RuntimeError):
                self.transport.write(f"{head}\r\n\r\n{body}".encode())
        self.transport.abort()


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        protocol: Any = type("Connection", (_Connection,), {"limits": limits})
        super().__init__(
            uvicorn.Config(
                app,
                http=protocol,
                loop="asyncio",
                backlog=ACCEPTED_AT_ONCE,
                log_level="error",  # or each malformed request would write a line
                lifespan="off",
                ws="none",
                server_header=False,
                timeout_graceful_shutdown=5,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # Asyncio gave the system that small number too. Clients that wait there cost us nothing.
        for listener in sockets or ():
            listener.listen(BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        for connection in list(self.server_state.connections):
            if isinstance(connection, _Connection):
                connection.end_if_slow()
        return await super().on_tick(counter)
