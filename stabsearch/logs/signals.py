"""Trainers' own messages about NaN, overflow and memory."""

import re

from stabsearch.logs.events import Event, Signal, SignalKind

# "loss is nan: False" is a line of debugging.
_BAD = r"(?:nan|inf|infinite|non-?finite|not finite)\b(?![?:= ]+(?:tensor\()?(?:false|no)\W*$)"
_MESSAGES: dict[SignalKind, list[str]] = {
    "rewinding": [r"stabsearch: rewinding is on"],
    "rewound": [r"stabsearch: rewound from"],
    "diverged": [
        r"minimum loss scale reached",
        r"loss scale already at minimum",
        r"grad_scale is too small, exiting",
        r"training broke at step \d+: the (?:loss (?:rose|fell|stays|scale)|gradients were|output)",
    ],
    "nonfinite": [
        r"training broke at step \d",
        rf"aborting training due to {_BAD}",
        rf"(?<!if )(?<!if the )(?<!when )(?<!when the )\bloss (?:is|was|became|has become) {_BAD}",
        rf"(?<!no )\b{_BAD} (?:training )?loss (?:detected|encountered)",
        r"invalid loss, terminating training",
        r"model seems broken, got inf or nan",
        r"inf/nan score in step",
        rf"unexpected result -?{_BAD}",
        r"found (?:nan|inf) in local (?:grad norm|forward loss)",
        rf"monitored metric \S+ = -?{_BAD} is not finite",
        r"contain inf/nan\. training has diverged",
        r"returned nan values in its \w+ output",
        r"nan found in latents",
        r"error: the total norm of order \S+ for gradients from `parameters` is non-finite",
    ],
    "oom": [
        r"outofmemoryerror\b",
        r"(?:cuda|hip|mps backend|xpu|cuda error:) out of memory",
        r"can't allocate memory",
        r"resource_?exhausted(?:error)?:.*(?:oom|memory)",
        r"^memoryerror\b",
    ],
    "overflow": [r"overflow detected", r"overflow! rank", r"gradient overflow\."],
    "warning": [
        r"stabsearch: warning",
        r"nan or inf found in input tensor",
        r"^(?:\[rank\d+\]: )?traceback \(most recent",
    ],
}
_PATTERNS = {kind: re.compile("|".join(messages)) for kind, messages in _MESSAGES.items()}
# Most lines have none of these, and looking for words is far quicker than the patterns.
_HINTS = (
    "nan",
    "inf",
    "finite",
    "overflow",
    "memory",
    "minimum",
    "small",
    "invalid",
    "traceback",
    "broke",
    "stabsearch",
    "exhausted",
)
_STEP = re.compile(r"\b(?:step|iteration|batch)[ =](\d{1,15})\b")
_SCALE = re.compile(r"(?:scale to:?|reducing to|exiting:) (\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


def may_be_signal(lowered: str) -> bool:
    rest = lowered.replace("nan iterations", "").replace("info", "")
    has_hint = any(map(rest.__contains__, _HINTS))
    return has_hint and any(pattern.search(lowered) for pattern in _PATTERNS.values())


def read_signal(line: str) -> Event | None:
    lowered = line.lower()
    for kind, pattern in _PATTERNS.items():
        if pattern.search(lowered):
            if "stabsearch: " in lowered and kind in ("rewinding", "rewound", "warning"):
                return Event(signal=Signal(kind, line.strip()[:300]))
            if kind != "overflow" and _is_about_skipping(lowered):
                kind = "overflow"
            step = _STEP.search(lowered)
            scale = _SCALE.search(lowered)
            return Event(
                signal=Signal(kind, line.strip()[:300]),
                count=int(step[1]) if step else None,
                loss_scale=float(scale[1]) if scale else None,
            )
    return None


def _is_about_skipping(lowered: str) -> bool:
    """Whether the script has dropped a bad batch by itself, and so absorbed it as a scaler does."""
    return "skipping" in lowered and "memory" not in lowered
