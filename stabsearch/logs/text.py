"""One line of free text or of a progress bar, read as names and numbers."""

import re
from functools import lru_cache
from typing import NamedTuple

from stabsearch.logs.events import Event
from stabsearch.logs.fields import PART, meaning, to_event
from stabsearch.logs.lines import SHAPES, shape_of
from stabsearch.logs.numerals import Numerals, to_number

_NUMBER = (
    r"[-+]?(?:(?:\d{1,3}+(?:,\d{3})++(?:\.\d++)?+(?!\d)|\d{1,3}+(?:\.\d{3})++,\d\d?+(?![\d.])"
    r"|\d++,\d++(?!\.\d)|\d++\.?+\d*+|\.\d++)(?:e[-+]?\d++)?+(?!%)"
    # Another rank's line may follow without a break.
    r"|(?!(?-i:Nan))(?:nan|inf(?:inity)?+)(?:\.0)?+(?! iterations)"
    r"(?:(?![a-z_])|(?=iter|step|epoch|loss|rank|train)))"
)
_FIELD = re.compile(
    r"(?<![a-z_])((?:[a-z]{1,20}+ )??[a-z_][\w/.-]{0,60}+(?::(?!nan|inf)[a-z][\w/.:-]{0,60}+)?+)"
    r"""['"]?+(?:\s*+[:=]\s*+|\s++)(?:['"]|\[\s*+|(?:tensor|array|np\.float\d\d)\(\[?)?+"""
    rf"({_NUMBER})(?:\s?/\s*+(\d{{1,15}}+))?",
    re.IGNORECASE,
)
BAR = re.compile(r"(?<![\d.])(\d{1,15})(?:/(\d{1,15}|\?)|it) \[[\d:]++[<,]")
# Neither "03/12 09:15" nor "3/12/2026" is a position.
_FRACTION = re.compile(r"(?:^|[\s\[(])(\d{1,15}) ?/ *(\d{1,15})(?![\d/]| \d\d:\d\d)")
_EPOCH = re.compile(r"(?:Epoch\(train\)\s*\[|\bTrain: )(\d{1,9})")
# "[2/25][50/1583]" and "[2,  4000]", as in PyTorch's tutorials.
_EPOCH_AND_COUNT = re.compile(r"\[(\d{1,9})(?:/\d+\]\[ *|, +)(\d{1,15})(?:/(\d{1,15}))?\]")
# "Epoch: 1 [640/60000 (1%)]" and "loss: 2.3  [  640/60000]", as in PyTorch's own examples.
_SAMPLES_SEEN = re.compile(
    r"[Ee]poch:? \d{1,9}\s+\[ *(\d{1,15})/ *(\d{1,15}) \( *\d+%\)\]"
    r"|^loss: \S+ +\[ *(\d{1,15})/ *(\d{1,15})\]"
)
# "120 | loss 2.3". Launchers mark a rank as "0: " or "0|", and a clock has more digits.
_FIRST_COLUMN = re.compile(r"\s*(\d{1,9}) +\| ")
_LOSS_AT_STEP = re.compile(
    r"loss(?: \([\w ]{1,30}\))? (?:at|after|for) (?:(?:step|iter|iteration|batch) (\d+)"
    r"|(\d+) (?:steps|iterations|batches))(?: is|:| =)",
    re.IGNORECASE,
)
_GROUPED_STEP = re.compile(
    r"(?:step|iter|iteration|batch|update)s?[:= ]+\d{1,3}(?:,\d{3})+\b(?!\.\d)"
    r"|\[\d{1,3}(?:,\d{3})*/\d{1,3}(?:,\d{3})+\]",
    re.IGNORECASE,
)
_NOT_STEPS = re.compile(r"\s*(?:epochs?|caching|sampling)\s*:", re.IGNORECASE)
_VALIDATING = re.compile(
    r"(?:^|[\s\[(|])(?:val|valid|validation|validating|eval|evaluation|evaluating|test|testing|dev)"
    r"(?: \(ema\))?(?:[:\])]| [|\[]|,? (?:dataloader|set|epoch|step|iter|batch|on|results)\b)"
)
# In "Test: [3/3] Loss: 0.36 (0.62)", the first is one batch's and the second the mean so far.
_MEAN_SO_FAR = re.compile(rf" +\( *({_NUMBER})\)", re.IGNORECASE)
_SETTINGS = re.compile(r"namespace\(|arguments\(|\bconfig param\b|\b(?:config|args|hparams)\s*[:=]")
_RETURNN = re.compile(
    r"\bep \d+ train, step \d+, (.*?), (?:num_seqs|max_size|mem_usage|[\d.]+ sec)"
)
_LLM_C = re.compile(r"^s:(\d+) (trl|tel):")
_TERM_HINT = re.compile(
    r"(?:\b(?:err)?[DG](?:_\w+)?|(?i:(?:\b|_)(?:b?ce|xent|mse|objective)))\b['\":= ]"
)

Field = tuple[str, float]


def may_hold_terms(line: str) -> bool:
    return _TERM_HINT.search(line) is not None


class _Plan(NamedTuple):
    """Where the lines of one shape have their fields."""

    # The start of each field that has a role, then its name, its number and its total.
    fields: list[tuple[int, slice, slice, slice | None]]
    is_validating: bool
    is_trainers: bool


@lru_cache(maxsize=SHAPES)
def _plan(shape: str) -> _Plan | None:
    """Find where the fields of a shape are. Return None for a line of settings."""
    lowered = shape.lower()
    opening = lowered[: lowered.find("loss")]
    if _SETTINGS.search(opening):
        return None
    is_validating = _VALIDATING.search(opening) is not None
    is_by_batch = is_validating and _FRACTION.search(opening) is not None
    fields = []
    for match in _FIELD.finditer(shape):
        start, end = match.span(1)
        role, rank = meaning(match[1])
        if rank == PART and " " in match[1] and role == "loss" and _is_prose(match[1]):
            start += match[1].index(" ") + 1
        if role:
            total = slice(*match.span(3)) if match[3] else None
            mean = _MEAN_SO_FAR.match(shape, match.end()) if is_by_batch else None
            number = mean.span(1) if mean else match.span(2)
            fields.append((match.start(), slice(start, end), slice(*number), total))
    return _Plan(
        fields,
        is_validating=is_validating,
        is_trainers="'loss':" in shape and is_trainer_record(shape) and "}" in shape,
    )


def read_text(line: str, shape: str, numerals: Numerals) -> list[Event]:
    """Return the line's event, or one for each rank where their lines ran together."""
    if _needs_rewording(shape):
        line = _reworded(line)
        shape = shape_of(line)
    if (plan := _plan(shape)) is None:
        return []
    events = []
    start = 0
    fields: dict[str, float] = {}
    totals: dict[str, int] = {}
    for at, name_at, number_at, total_at in plan.fields:
        name = line[name_at]
        number = line[number_at]
        role = meaning(name)[0]
        if name in fields and role in ("loss", "count"):
            events.append(_event(line, slice(start, at), fields, totals, plan))
            start = at
            fields = {}
            totals = {}
        if role in ("count", "epoch"):
            number = number.partition(",")[0]
        if (value := numerals.read(number, is_loss=role == "loss")) is not None:
            fields.setdefault(name, value)
        if total_at:
            totals[role] = int(line[total_at])
    return [*events, _event(line, slice(start, None), fields, totals, plan)]


def _event(
    line: str, part: slice, fields: dict[str, float], totals: dict[str, int], plan: _Plan
) -> Event:
    event = to_event(_with_trainers_habits([*fields.items()], line), validating=plan.is_validating)
    event.total = totals.get("count")
    event.hides_nan = plan.is_trainers
    if event.count is None and event.loss is not None and not event.hides_nan:
        _locate(event, line[part], totals.get("epoch"))
    return event


@lru_cache(maxsize=SHAPES)
def _needs_rewording(shape: str) -> bool:
    return _reworded(shape) != shape


def _reworded(line: str) -> str:
    if llm_c := _LLM_C.match(line):
        name = "loss" if llm_c[2] == "trl" else "val_loss"
        return f"step {llm_c[1]} {name}: {line[llm_c.end() :].replace(' norm:', ' grad_norm:')}"
    lowered = line.lower()
    if " at " in lowered or " after " in lowered or " for " in lowered:
        line = _LOSS_AT_STEP.sub(r"step \1\2 loss", line)
    if "0,000" in shape_of(line):
        line = _GROUPED_STEP.sub(lambda step: step[0].replace(",", ""), line)
    return line


def is_trainer_record(names: str) -> bool:
    """Whether these are the Trainer's fields. Not its RL subclasses', whose loss can truly be 0."""
    return "epoch" in names and "learning_rate" in names and "reward" not in names


def _is_prose(name: str) -> bool:
    """Whether the first word is no part of the name, as in "INFO loss" but not in "G loss"."""
    first = name.partition(" ")[0]
    return first.lower() in ("info", "debug", "warning", "the", "with", "and", "done", "s", "ms")


def _with_trainers_habits(fields: list[Field], line: str) -> list[Field]:
    if " train, step " in line and (returnn := _RETURNN.search(line)):
        # Its torch losses have the user's own names, and stand between the step and the sizes.
        pairs = [part.rpartition(" ") for part in returnn[1].split(", ")]
        return fields + [
            (f"cost:{name}", value)
            for name, _, text in pairs
            if (value := to_number(text)) is not None and meaning(name)[0] in ("", "term")
        ]
    if "loss=nan, v_num" in line:
        # Lightning 1.x shows this before its first update, and under manual optimisation.
        others = [field for field in fields if field[0] != "loss"]
        if " 0/" in line or any(meaning(name)[0] == "loss" for name, _ in others):
            return others
    return fields


def _locate(event: Event, text: str, epochs: int | None) -> None:
    """Find a position that has no name: a bar's, or a bare "350/1800"."""
    if event.epoch is None and "rain" in text and (epoch := _EPOCH.search(text)):
        event.epoch = float(epoch[1])
    if "[" in text and _locate_by_brackets(event, text):
        return
    for count, total in _FRACTION.findall(text[: text.lower().find("loss")]):
        if (int(count), int(total)) == (event.epoch, epochs):
            epochs = None
        elif int(count) <= int(total):
            event.count = int(count)
            event.total = int(total)
            return
    if event.epoch is None and (first := _FIRST_COLUMN.match(text)):
        event.count = int(first[1])


def _locate_by_brackets(event: Event, text: str) -> bool:
    """Take the position from a bar or from brackets, and return whether the text has either."""
    if bars := BAR.findall(text):
        if not _NOT_STEPS.match(text):
            count, total = bars[-1]
            event.count = int(count)
            event.total = int(total) if total.isdigit() else None
    elif seen := _SAMPLES_SEEN.search(text):
        event.count, event.total = map(int, filter(None, seen.groups()))
        event.in_samples = True
    elif both := _EPOCH_AND_COUNT.search(text):
        event.epoch = float(both[1])
        event.count = int(both[2])
        event.total = int(both[3]) if both[3] else None
    else:
        return False
    return True
