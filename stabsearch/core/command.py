"""An unchanged training script, as a command line with placeholders."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stabsearch.core.axes import AXES
from stabsearch.core.template import Template, as_text

PLACEHOLDER = re.compile(r"\{(\w+)\}")
BUILT_IN = ("lr", *AXES, "seed", "job_steps", "trial_dir")
# The fewest losses that a run of a script can be judged by.
MIN_LOSSES = 4
# What a script's trials give as their device, unless they are attached to.
COMMAND_DEVICE = "the command's own"


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: tuple[str, ...]
    loss_pattern: str | None = None
    templates: tuple[Template, ...] = ()

    @property
    def placeholders(self) -> set[str]:
        """Those of its templates too."""
        own = {name for word in self.argv for name in PLACEHOLDER.findall(word)}
        return own.union(*(template.placeholders for template in self.templates))

    @property
    def is_attached(self) -> bool:
        """A command that is not passed the rate has it set from inside."""
        return bool(self.argv) and "lr" not in self.placeholders

    def filled(self, values: Mapping[str, Any]) -> list[str]:
        """Each word stays one argument, whatever a value holds."""
        return [
            PLACEHOLDER.sub(lambda match: as_text(values.get(match[1], match[0])), word)
            for word in self.argv
        ]
