"""What `compare` finds between two sweeps. `--json` prints these fields."""

from typing import Any, Literal

from pydantic import BaseModel, computed_field

Move = Literal["fell", "rose", "same", "unknown"]


class Figure(BaseModel):
    """One sweep's rate, with its 90% interval."""

    # "above": nothing failed, up to `lr`. "none": no rate works. "unknown": it did not run.
    kind: Literal["measured", "above", "none", "unknown"] = "measured"
    lr: float | None = None
    low: float | None = None
    high: float | None = None


class Shift(BaseModel):
    # The map's limit in one cell, and its mean over them; and the forecast's two rates.
    quantity: Literal["limit", "mean_limit", "job_limit", "best_rate"]
    # Its values on the axes that were swept.
    cell: dict[str, Any] = {}
    old: Figure
    new: Figure
    octaves: float | None = None
    # The least shift that counts.
    noise_octaves: float | None = None
    move: Move


class Comparison(BaseModel):
    old: str
    new: str
    # Settings that each sweep held fixed, at different values: by name, the old and the new.
    changed: dict[str, tuple[Any, Any]]
    shifts: list[Shift]
    warnings: list[str]
    # False where the new sweep could not show whether a limit fell.
    conclusive: bool

    @computed_field  # type: ignore[prop-decorator]
    @property
    def limit_fell(self) -> bool:
        return any(each.move == "fell" for each in self.shifts if each.quantity != "best_rate")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_rate_moved(self) -> bool:
        moves = (each.move for each in self.shifts if each.quantity == "best_rate")
        return any(move in ("fell", "rose") for move in moves)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.conclusive and not self.limit_fell

    @property
    def exit_code(self) -> int:
        return 1 if self.limit_fell else 0 if self.conclusive else 3
