"""Find tokens and passwords, and mask them in whatever is stored or shown.

A secret is known by the name that it is given under (`--hf-token X`, `api_key: X`, an environment
variable) or by its form (`hf_...`, the password in a URL).
"""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

T = TypeVar("T")
MASK = "<masked>"
# A shorter value is masked beside its name alone: elsewhere it may be an ordinary word.
MIN_LENGTH = 6

_KEY_OWNERS = "api|access|secret|private|auth|license|account|client|wandb|comet|openai|ssh"
_SECRET_NAME = re.compile(
    rf"(^|_)(token|secret|pass(word|wd|phrase)|(?<=_)pass|pgpassword|credentials?|auth(orization)?"
    rf"|({_KEY_OWNERS})_?key(_id)?|(api|access|auth|hf)token)$"
)
# A language model's tokens are settings, and so is a forward pass.
_SETTING_NAME = re.compile(
    r"(^|_)(pad|[eb]o[st]|unk|sep|cls|mask|start|end|stop|special|placeholder|initializer|image"
    r"|class|instance|trigger|first|last|next|per|max|min|new|blank|query|prefix|delimiter)_token$"
    r"|(^|_)(forward|backward|first|second|single|one|two|multi|low|high|band)_pass$"
)
_NO_SECRET = re.compile(r"(?i)true|false|yes|no|none|null|~|\*+|--.*|\$.*|.*\{\w+\}.*|<.*>")
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{4,60}+)["']?(?P<sign>[ \t]*[=:][ \t]*|[ \t]+(?:is[ \t]+)?)"""
    r"""(?=(?:Bearer |Basic )?(?:"(?P<a>[^"\n]+)"|'(?P<b>[^'\n]+)'|(?P<c>[^\s"',;&)}\]]+)))"""
)
_FORMS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|://[^\s:/@]*:(?P<password>[^\s/]+)@"
    r"|[?&](?:sig|key|Signature|X-(?:Amz|Goog)-Signature)=(?P<signature>[^\s&\"']{8,})"
)


def is_secret(name: str, value: object) -> bool:
    """Whether a value that is given under this name is one."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    if not _SECRET_NAME.search(words) or _SETTING_NAME.search(words):
        return False
    if not isinstance(value, str) or not value or _NO_SECRET.fullmatch(value):
        return False
    return "passw" in words or (len(value) >= MIN_LENGTH and not _is_number(value))


def secrets_in_command(argv: Sequence[str]) -> Iterator[str]:
    for flag, value in pairwise(argv):
        if flag.startswith("-") and "=" not in flag and is_secret(flag, value):
            yield value
    for word in argv:
        name, _, value = word.partition("=")
        if " " not in name and is_secret(name, value):
            yield value
        yield from secrets_in(word)


def secrets_in(text: str) -> Iterator[str]:
    return (text[start:end] for start, end in _spans(text))


def secrets_in_environment() -> list[str]:
    named = [value for name, value in os.environ.items() if is_secret(name, value)]
    return [value for value in named if not value.startswith("/")]  # the path of a key's file


def masked(text: str, known: Iterable[str] = ()) -> str:
    """The text without the secrets that it shows by itself, nor the `known` ones."""
    spans = list(_spans(text))
    values = {*known, *(text[start:end] for start, end in spans)}
    for value in values:
        if len(value) >= MIN_LENGTH:
            spans += [found.span() for found in re.finditer(re.escape(value), text)]
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def masked_command(argv: Sequence[str], known: Iterable[str] = ()) -> list[str]:
    secrets = {*known, *secrets_in_command(argv)}
    words = [masked(word, secrets) for word in argv]
    for position, (flag, value) in enumerate(pairwise(argv), start=1):
        if flag.startswith("-") and "=" not in flag and is_secret(flag, value):
            words[position] = MASK
    return words


def masked_fields(value: T, known: Sequence[str] = ()) -> T:
    """A copy of plain data, dataclasses and models, with every text masked."""
    copy: Any = value
    if type(value) is str:
        copy = masked(copy, known)
    elif isinstance(value, dict):
        copy = {name: masked_fields(item, known) for name, item in value.items()}
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
        copy = type(value)(masked_fields(item, known) for item in value)
    elif hasattr(value, "model_copy"):
        copy = copy.model_copy(update=masked_fields(dict(copy), known))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        copy = dataclasses.replace(value, **masked_fields(fields, known))
    result: T = copy
    return result


def _is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[\d.e+-]{1,12}", value))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _FORMS.finditer(text):
        if found[found.lastgroup or 0] != MASK:
            yield found.span(found.lastgroup or 0)
    if not re.search(r"(?i)token|secret|pass|key|auth|credential", text):
        return
    for found in _NAMED.finditer(text):
        group = found.lastgroup or 0
        is_given = bool(found["sign"].strip("is \t")) or found["name"].startswith("-")
        # In a sentence, "password authentication failed" names none and "password hunter2" does.
        looks_random = group != "c" or bool(re.search(r"\d", found[group]))
        if (is_given or looks_random) and is_secret(found["name"], found[group]):
            yield found.span(group)
