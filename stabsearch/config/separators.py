"""Refuse decimal commas and thousands separators, which parsers read as other numbers."""

import re
from collections.abc import Sequence
from itertools import pairwise

from stabsearch.config.keys import Entry, KeyPath, TextError, dotted, is_param
from stabsearch.config.values import POINTED_THOUSANDS, ambiguous

_COUNTS = {
    *("warmup_steps", "batch_size", "trial_steps", "job_steps", "job_samples"),
    *("steps", "trials", "runs", "workers", "seed"),
}
_TEXT = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|(?<!\S)#.*"""
_ANCHOR = r"(?:&\S+\s+)?"
_LIST = re.compile(rf"{_ANCHOR}\[((?:{_TEXT}|[^\[\]])*+)\]")
_COMMA_NUMBER = r"[-+]?\d[\d.]*+(?:,\d++)++(?:\.\d++)?(?:[eE][-+]?\d++)?"
_VALUE = re.compile(rf"{_ANCHOR}({_COMMA_NUMBER}|{POINTED_THOUSANDS}(?![\w.]))")


def refuse_separators(entries: Sequence[Entry], text: str) -> None:
    # An alias repeats its anchor's offset, and its text needs reading only once.
    for at, path in {entry.value_at: entry.path for entry in reversed(entries)}.items():
        if found := _LIST.match(text, at):
            items = re.sub(_TEXT, lambda quoted: " " * len(quoted[0]), found[1])
            if doubt := _doubt_in_list(items, path):
                fix = "If these are separate values, put a space after each comma"
                message = f"{dotted(path)}: {ambiguous(doubt[0])}. {fix}"
                raise TextError(message, found.start(1) + doubt.start())
        elif path[:1] != ("command",) and (found := _VALUE.match(text, at)):
            message = f"{dotted(path)}: {ambiguous(found[1])}"
            if "," in found[1]:
                raise TextError(f"{message}. Put a list in [ ], and text in quotes", at)
            if _is_count(path):
                raise TextError(message, at)


def explain_syntax_error(text: str, at: int) -> str | None:
    """The cause, where a parser stopped inside a number with a comma."""
    start = max(0, at - 40)
    for found in re.finditer(_COMMA_NUMBER, text[start : at + 40]):
        if found.start() <= at - start <= found.end():
            return ambiguous(found[0])
    return None


def _is_count(path: KeyPath) -> bool:
    return not is_param(path) and dotted(path).rpartition(".")[2] in _COUNTS


def _doubt_in_list(items: str, path: KeyPath) -> re.Match[str] | None:
    if _is_count(path) and (found := re.search(rf"(?<![\w.]){POINTED_THOUSANDS}(?![\w.])", items)):
        return found
    # Where some commas have a space after them, those without one may be inside a number.
    spaced = bool(re.search(r",\s++\S", items))
    for run in re.finditer(r"(?<![\w.+-])[-+.\d][\w.+-]*+(?:,[-+.\d][\w.+-]*+)++", items):
        for left, right in pairwise(run[0].split(",")):
            if re.fullmatch(r"[-+]?\d+", left) and _is_one_number(left, right, items, path, spaced):
                return run
    return None


def _is_one_number(left: str, right: str, items: str, path: KeyPath, spaced: bool) -> bool:
    """Whether `left,right` in a list may well be one number."""
    if re.match(r"0\d", right):
        return True
    if _is_count(path):
        if not (re.fullmatch(r"[1-9]\d{0,2}", left) and re.fullmatch(r"\d{3}", right)):
            return False
        # [2,500] is as likely one warmup as two; [8,128] is two batch sizes.
        alone = len(left) == 1 and len(items) < 20 and items.strip() == f"{left},{right}"
        return spaced or (alone and "warmup_steps" in path)
    if not re.fullmatch(r"\d+([eE][-+]?\d+)?", right):
        return False
    if spaced:
        return True
    if is_param(path):
        return left != "0" and "e" in right.lower()  # [1,5e-4], but not [0,1e-4] or [0,1]
    return "lr" in path and "." not in items
