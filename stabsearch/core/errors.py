"""Errors that the user can act on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from stabsearch.core.secrets import masked


class StabsearchError(Exception):
    """Bad input or a broken workload. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(masked(message))


class SettingsError(StabsearchError):
    """Wrong settings. A form needs each one's own message, by its dotted key."""

    def __init__(self, text: str, problems: dict[str, str] | None = None) -> None:
        super().__init__(text)
        self.problems = problems or {}
        self.missing: list[str] = []


class UnlikeTrials(StabsearchError):
    """New trials would not be of the job that a folder's are of. `change` says why, as a clause."""

    def __init__(self, message: str, *, change: str) -> None:
        super().__init__(message)
        self.change = masked(change)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    names = list(choices)
    nearest = get_close_matches(word.lower(), names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"The choices are: {', '.join(names) or 'none'}."


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StabsearchError(
            f"This needs the {extra} extra ({error}). In stabsearch's folder, run "
            f"`pip install '.[{extra}]'`."
        ) from None


def refuse_newer_format(what: object, stored: int, ours: int) -> None:
    if stored > ours:
        raise StabsearchError(
            f"{what} is in format {stored}, and this stabsearch reads up to {ours}. It was left as "
            "it is. Upgrade stabsearch."
        )


class OutOfBudget(Exception):
    """What was asked for would cost more than is left of `budget.share`."""
