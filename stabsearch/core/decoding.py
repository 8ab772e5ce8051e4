"""Users' bytes as text: configs, templates, tables and logs."""

import logging
from typing import NamedTuple

from bs4.dammit import UnicodeDammit

# It fits any bytes, so the library never goes on to guess from their statistics.
ANY_BYTES = "latin-1"

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # it warns of an empty file


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(raw: bytes) -> Decoded:
    """Decode by the byte-order mark, or else by the first of these encodings that fits."""
    found = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252", ANY_BYTES])
    return Decoded(str(found.unicode_markup), str(found.original_encoding))
