"""Talk to the service, for `stabsearch submit`."""

import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from stabsearch.core.errors import StabsearchError
from stabsearch.service import tokens
from stabsearch.service.models import Refusal, Sweep

TIMEOUT_SECONDS = 60
# How long a waiting client bears with a server that is down, as it is during a restart.
PATIENCE_SECONDS = 600
# A proxy's failures, and a service that is at one of its limits.
_PASSING = (502, 503, 504)


class Unreachable(StabsearchError):
    """The server is down, or the connection broke."""


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise StabsearchError(f"--url {url}: write an address such as http://127.0.0.1:8765.")
        if not token:
            raise StabsearchError(f"Set {tokens.VARIABLE} to the token of the service.")
        self._token = token
        # A proxy's loopback is not ours, and it should not see the token.
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if local else None)
        )

    def submit(self, submission: dict[str, Any], key: str | None) -> Sweep:
        if key is not None and not re.fullmatch(r"[ -~]+", key):
            raise StabsearchError("--key must be ASCII text, and not empty.")
        headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
        body = json.dumps(submission, default=str).encode()
        return self._sweep(b"".join(self._lines("sweeps", body, headers)))

    def follow(self, id: str) -> Iterator[Sweep]:
        """The sweep at each change. The last is the sweep as it ended."""
        heard = time.monotonic()
        while True:
            try:
                for line in self._lines(f"sweeps/{id}/events"):
                    heard = time.monotonic()
                    if line.startswith(b"data:") and line.endswith(b"\n"):
                        sweep = self._sweep(line.removeprefix(b"data:"))
                        yield sweep
                        if sweep.has_ended:
                            return
            except Unreachable:
                with suppress(Unreachable):  # it may be up, and only out of event streams
                    sweep = self._sweep(self.fetch(id))
                    yield sweep
                    if sweep.has_ended:
                        return
                    heard = time.monotonic()
                if time.monotonic() - heard > PATIENCE_SECONDS:
                    raise
            time.sleep(1)

    def fetch(self, id: str, *names: str) -> bytes:
        return b"".join(self._lines("/".join(["sweeps", id, *names])))

    def _sweep(self, text: bytes) -> Sweep:
        try:
            return Sweep.model_validate_json(text)
        except ValueError:
            raise StabsearchError(f"{self.url} is not a stabsearch service. Check --url.") from None

    def _lines(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Iterator[bytes]:
        request = urllib.request.Request(f"{self.url}/api/{path}", body, headers or {})
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            response: HTTPResponse
            with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                yield from response
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except (OSError, HTTPException) as error:
            raise Unreachable(
                f"Cannot reach the service at {self.url}: {getattr(error, 'reason', error)}. "
                "Start it with `stabsearch serve`, or give its --url."
            ) from None

    def _refusal(self, error: urllib.error.HTTPError) -> StabsearchError:
        if error.code == 401:
            return Refusal(401, f"{self.url} refused the token. Check {tokens.VARIABLE}.")
        answered = f"{self.url} answered {error.code} {error.reason}. Check --url."
        with suppress(ValueError, KeyError, TypeError, OSError):
            answered = str(json.load(error)["detail"])
        return Unreachable(answered) if error.code in _PASSING else Refusal(error.code, answered)
