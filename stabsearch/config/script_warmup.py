"""The length of a warmup that a script keeps to itself. Runs that end inside it prove nothing."""

import re
from pathlib import Path

from stabsearch.config.placeholders import sources_of
from stabsearch.core.command import Command

_NAME = r"(?i)warm[_-]?up(?:[_-]?(?:steps|iters|iterations|updates|ratio|frac|fraction))?"
_NUMBER = r"(\d[\d_]*\.?\d*)(?![\w.])"
_FLAG = re.compile(rf"{_NAME}[= ]{_NUMBER}")
_KEY = re.compile(rf"""{_NAME}["']? *[:=] *{_NUMBER}""")
# An assignment, a keyword, or the default of a flag.
_SETTING = re.compile(rf"""{_NAME}(?:(?:: *\w+)? *= *|["'][^()]{{0,200}}?default *= *){_NUMBER}""")


def stated_warmup(command: Command, base_dir: Path) -> float:
    """In steps, or below 1 as a share of the job: from its arguments, templates or source."""
    if "warmup_steps" in command.placeholders:
        return 0.0
    sources = "\n".join(sources_of(command, base_dir))
    settings = "\n".join(part for template in command.templates for part in template.parts)
    found = (
        _FLAG.search(" ".join(command.argv)) or _KEY.search(settings) or _SETTING.search(sources)
    )
    return float(found[1].replace("_", "")) if found else 0.0
