"""Bytes to clean lines, whatever the encoding and however the bytes are cut into chunks."""

import codecs
import re
from functools import lru_cache

from stabsearch.core.decoding import decode
from stabsearch.core.errors import StabsearchError

MAX_LINE = 4 * 2**20
# How many shapes of line are cached.
SHAPES = 512
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\0\b\ufeff]")
# Up to 256 bytes that end between two characters, whether those take one byte or several.
_START = re.compile(rb"(?:(?:.{4}){,63}.{3}[\0-\x7f])?", re.DOTALL)
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS = re.compile("00+")
_WHOLE_BAR = re.compile(r"\d \[[\d:]+<[^\[\]]*\]$")


class EndlessLine(StabsearchError):
    """A line is too long. The rest of it is dropped, so a caller may go on feeding."""


class LineSplitter:
    def __init__(self) -> None:
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._tail = ""
        self._dropping = False
        self._number = 1

    def feed(self, chunk: bytes) -> list[tuple[int, str]]:
        """Return each finished line with its number. A bar's redraws share a number."""
        if self._decoder is None:
            self._head += chunk
            if len(self._head) < 4:
                return []
            chunk = self._head
            self._head = b""
            encoding = decode(_START.findall(chunk[:256])[0]).encoding
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        # A log that was rotated under its writer begins with zeros, maybe gigabytes of them.
        text = self._decoder.decode(chunk).replace("\0", "")
        rows = text.split("\n")
        lines = list(enumerate(rows, self._number))
        if "\r" in text:
            lines = [(number, part) for number, row in lines for part in row.split("\r")]
        self._number += len(rows) - 1
        lines[0] = (lines[0][0], "" if self._dropping else self._tail + lines[0][1])
        self._dropping &= len(lines) == 1
        self._tail = lines.pop()[1]
        if len(self._tail) > MAX_LINE:
            self._tail = ""
            self._dropping = True
            raise EndlessLine(
                f"Line {self._number} runs past {MAX_LINE // 2**20} MB without ending, so this is "
                "not a training log. Give a text log, JSON Lines, CSV or trainer_state.json."
            )
        if _WHOLE_BAR.search(self._tail[-400:]):
            # A bar has no line end until its next redraw, which a stuck job never sends.
            lines.append((self._number, self._tail))
            self._tail = ""
        return [(number, _clean(line)) for number, line in lines if line]

    def close(self) -> tuple[int, str]:
        """Return the last line, which never ended and may have been cut off."""
        rest = self._tail
        self._tail = ""
        return self._number, _clean(rest)


def shape_of(line: str) -> str:
    """Return the line with 0 for each digit.

    A log repeats a few shapes, so what a pattern finds in one is cached and serves all its lines.
    """
    return line.encode().translate(_ZEROS).decode()


@lru_cache(maxsize=SHAPES)
def outline_of(shape: str) -> str:
    """Return the shape with one 0 for each run of digits.

    Lines with many unrounded numbers seldom share a shape, but they do share this.
    """
    return _DIGITS.sub("0", shape)


def _clean(line: str) -> str:
    return line if line.isprintable() else _CONTROLS.sub("", line)
