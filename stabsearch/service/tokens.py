"""The one token that the server and its clients share."""

import os
import re
import secrets
from pathlib import Path

from stabsearch.core.decoding import decode
from stabsearch.core.errors import StabsearchError

VARIABLE = "STABSEARCH_TOKEN"


def from_environment() -> str | None:
    token = os.environ.get(VARIABLE, "").strip()
    return _sendable(token, VARIABLE) if token else None


def kept_in(path: Path) -> str:
    """Return the token in a file, generating it once, so that a restart signs nobody out."""
    path.touch(mode=0o600)
    token = decode(path.read_bytes()).text.strip()
    if not token:
        token = secrets.token_urlsafe(24)
        path.write_text(token + "\n")
    return _sendable(token, str(path))


def _sendable(token: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", token):
        raise StabsearchError(
            f"The token in {source} cannot be sent in an HTTP header. Use ASCII letters, digits "
            "and marks only."
        )
    return token
