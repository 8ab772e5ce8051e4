"""A warmup's length, as a command states it. Runs that end inside it prove nothing."""

import re

from stabsearch.core.command import Command

_NAME = r"(?i)warm[_-]?up(?:[_-]?(?:steps|iters|iterations|updates|ratio|frac|fraction))?"
_NUMBER = r"(\d[\d_]*\.?\d*)(?![\w.])"
_FLAG = re.compile(rf"{_NAME}[= ]{_NUMBER}")
_KEY = re.compile(rf"""{_NAME}["']? *[:=] *{_NUMBER}""")


def stated_warmup(command: Command) -> float:
    """In steps, or below 1 as a share of the job: from its arguments or its templates."""
    if "warmup_steps" in command.placeholders:
        return 0.0
    settings = "\n".join(part for template in command.templates for part in template.parts)
    found = _FLAG.search(" ".join(command.argv)) or _KEY.search(settings)
    return float(found[1].replace("_", "")) if found else 0.0
