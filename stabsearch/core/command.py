"""An unchanged training script, as a command line with placeholders."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stabsearch.core.axes import AXES

PLACEHOLDER = re.compile(r"\{(\w+)\}")
BUILT_IN = ("lr", *AXES, "seed", "job_steps", "trial_dir")
# What a script's trials give as their device: we cannot know which it used.
COMMAND_DEVICE = "the command's own"


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: tuple[str, ...]
    loss_pattern: str | None = None

    @property
    def placeholders(self) -> set[str]:
        return {name for word in self.argv for name in PLACEHOLDER.findall(word)}

    def filled(self, values: Mapping[str, Any]) -> list[str]:
        """Each word stays one argument, whatever a value holds."""

        def fill(match: re.Match[str]) -> str:
            value = values.get(match[1], match[0])
            return json.dumps(value) if isinstance(value, bool | None) else str(value)

        return [PLACEHOLDER.sub(fill, word) for word in self.argv]
