"""Find tokens and passwords, and mask them in whatever is stored or shown.

A secret is known by the name that it is given under (`--hf-token X`, `api_key: X`, an environment
variable) or by its form (`hf_...`, the password in a URL).
"""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
MASK = "<masked>"
# A shorter value is masked beside its name alone: elsewhere it may be an ordinary word.
MIN_LENGTH = 6
SETTINGS_BYTES = 2**15
_MOST_FILES = 50
SETTINGS_FILE = re.compile(r"(/\.env[^/]*|\.(env|ya?ml|json|toml|ini|cfg|conf|sh))$")

_OWNERS = (
    "api|access|secret|private|auth|license|account|client|session|refresh|bearer|bot|hf|hub"
    "|huggingface|face|wandb|comet|neptune|mlflow|openai|anthropic|github|gh|gitlab|slack|aws|ssh"
)
_PASSWORD_NAME = re.compile(r"(^|_)((pg)?pass(word|wd|phrase)|(?<=_)pass|(?<=_)pwd?)$")
_SECRET_NAME = re.compile(
    rf"(^|_)(secret|credentials?|auth(orization)?|({_OWNERS})_?(token|key)(_id)?)$|^_*token$"
)
# Any other token may be a language model's, and a key a field's. Its value tells.
_DOUBTFUL_NAME = re.compile(r"(^|_)(token|key)$")
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=.*\d.*\d|.*[a-z][A-Z].*[a-z][A-Z])[\w+=-]{12,}")
_OTHER_PASS = re.compile(
    r"(forward|backward|first|second|single|one|two|multi|low|high|band)_pass$"
)
_NO_SECRET = re.compile(
    r"(?i:true|false|yes|no|none|null)|~|\*+|--.*|\$([{(].*|[A-Z_\d]+)|.*\{\w+\}.*|<.*>|[>|][+-]?"
)
# In YAML, a value may have several words, or lie on the next line.
_LINE = re.compile(
    r"(?m)^[ \t-]*+(?P<name>[\w.-]{3,60}+):[ \t]+(?:[>|][+-]?[ \t]*\n[ \t]+)?"
    r"(?P<value>[^\s\"'{\[#][^\n]*?)(?:[ \t]+#.*)?$"
)
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{3,60}+)["']?(?P<sign>[ \t]*[=:][ \t]*|[ \t]+(?:is[ \t]+)?)"""
    r"""(?=(?:Bearer |Basic )?(?:"(?P<a>[^"\n]+)"|'(?P<b>[^'\n]+)'|(?P<c>[^\s"',;&)}\]]+)))"""
)
_FORMS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{0,200}[A-Za-z0-9]{20}[\w-]*|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|://[^\s:/@]*:(?P<password>[^\s/]+)@|https?://(?P<user>[\w-]{12,})@"
    r"|[?&](?:sig|key|Signature|X-(?:Amz|Goog)-Signature)=(?P<signature>[^\s&\"']{8,})"
)


def is_secret(name: str, value: object) -> bool:
    """Whether a value that is given under this name is one."""
    if not isinstance(value, str) or not value or _NO_SECRET.fullmatch(value):
        return False
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    if _PASSWORD_NAME.search(words):
        return not _OTHER_PASS.search(words)
    if _SECRET_NAME.search(words):
        return len(value) >= MIN_LENGTH and not _is_number(value)
    return bool(_DOUBTFUL_NAME.search(words) and _RANDOM.fullmatch(value))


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


def secrets_in_files(paths: Iterable[str]) -> list[str]:
    """Those in the files of settings among these, such as `.env`."""
    found: list[str] = []
    settings = (path for path in paths if SETTINGS_FILE.search(path) and Path(path).is_file())
    for path in islice(settings, _MOST_FILES):
        with suppress(OSError), Path(path).open(encoding="utf-8", errors="replace") as file:
            found += secrets_in(file.read(SETTINGS_BYTES))
    return found


def masked(text: str, known: Iterable[str] = ()) -> str:
    """The text without the secrets that it shows by itself, nor the `known` ones."""
    spans = list(_spans(text))
    values = {*known, *(text[start:end] for start, end in spans)}
    for value in values:
        if len(value) >= MIN_LENGTH:
            spans += [found.span() for found in re.finditer(re.escape(value), text)]
    parts = []
    position = 0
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
    elif isinstance(value, list | tuple) and value and not _are_numbers(value):
        copy = type(value)(masked_fields(item, known) for item in value)
    elif hasattr(value, "model_copy"):
        copy = copy.model_copy(update=masked_fields(dict(copy), known))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        copy = dataclasses.replace(value, **masked_fields(fields, known))
    result: T = copy
    return result


def _are_numbers(values: Sequence[object]) -> bool:
    """Whether it is a curve or its steps, which are long and hold no text."""
    return set(map(type, values)) <= {float, int, type(None)}


def _is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[\d.e+-]{1,12}", value))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _FORMS.finditer(text):
        if found[found.lastgroup or 0] != MASK:
            yield found.span(found.lastgroup or 0)
    if not re.search(r"(?i)token|secret|pass|pw|key|auth|credential", text):
        return
    for found in _LINE.finditer(text):
        if is_secret(found["name"], found["value"]) and not re.search(
            r"Bearer |Basic |[=:] ", found["value"]
        ):
            yield found.span("value")
    for found in _NAMED.finditer(text):
        group = found.lastgroup or 0
        is_given = bool(found["sign"].strip("is \t")) or found["name"].startswith("-")
        # In a sentence, "password authentication failed" names none and "password hunter2" does.
        looks_random = group != "c" or bool(re.search(r"\d", found[group]))
        if (is_given or looks_random) and is_secret(found["name"], found[group]):
            yield found.span(group)
