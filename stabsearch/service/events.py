"""A sweep's changes as server-sent events, for a limited number of listeners."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from stabsearch.service.models import Refusal
from stabsearch.service.queue import Queue

EVENT_SECONDS = 0.25
HEARTBEAT_SECONDS = 10


class Streams:
    def __init__(self, queue: Queue, most: int, is_closing: Callable[[], bool]) -> None:
        self._queue = queue
        self._most = most
        self._is_closing = is_closing
        self._open = 0

    def of(self, id: str) -> StreamingResponse:
        # That of an ended sweep is one event long, so whoever was refused still learns of the end.
        if not self._queue.get(id).has_ended and self._open >= self._most:
            raise Refusal(
                503,
                f"The service is at its limit of {self._most} event streams. Try again, or poll "
                f"/api/sweeps/{id}.",
            )
        self._open += 1
        return _Stream(self._changes(id), self._release)

    def _release(self) -> None:
        self._open -= 1

    async def _changes(self, id: str) -> AsyncIterator[str]:
        sent = None
        sent_at = 0.0
        while not self._is_closing():
            sweep = self._queue.get(id)
            if sweep != sent or time.monotonic() - sent_at > HEARTBEAT_SECONDS:
                yield ": waiting\n\n" if sweep == sent else f"data: {sweep.model_dump_json()}\n\n"
                sent = sweep
                sent_at = time.monotonic()
            if sweep.has_ended:
                return
            await asyncio.sleep(EVENT_SECONDS)


class _Stream(StreamingResponse):
    """A response that calls `on_end` however it ends.

    A generator's own `finally` would not run for a client that leaves before its first event.
    """

    def __init__(self, events: AsyncIterator[str], on_end: Callable[[], None]) -> None:
        super().__init__(
            events, headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream"
        )
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()
