"""The file by which a guard inside a swept script tells the sweep of each step."""

import json
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from stabsearch.guard.step_reader import Reading
from stabsearch.judging.alarm import Alarm

VARIABLE = "STABSEARCH_TRIAL_FILE"


class TrialFile:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._lr: float | None = None

    def see_update(self, optimizer: Optimizer) -> None:
        rates = (group.get("lr") for group in optimizer.param_groups)  # Adafactor's may be None
        self._lr = max((float(rate) for rate in rates if rate is not None), default=self._lr)

    def write(self, step: int, loss: float | None, own: Reading, alarm: Alarm | None) -> None:
        """Append a step. `loss` is the mean over the ranks."""
        record: dict[str, Any] = {
            "step": step,
            "loss": loss,
            "grad_norm": own.grad_norm,
            "lr": self._lr,
            "loss_scale": own.loss_scale,
        }
        record = {name: value for name, value in record.items() if value is not None}
        if alarm:
            record |= {"broke": alarm.detail, "outcome": alarm.outcome.value}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
