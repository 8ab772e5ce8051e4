"""What the functions of the Python API return."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stabsearch.config.target import Target
from stabsearch.core.comparison import Comparison
from stabsearch.core.settings import NAMED_FIELDS
from stabsearch.core.summary import Summary
from stabsearch.report.comparison import comparison_answer
from stabsearch.report.files import report_fields, trial_rows
from stabsearch.report.page import render_cell, render_comparison_cell
from stabsearch.report.terminal import render_answers, render_text

if TYPE_CHECKING:
    import pandas as pd


class Record(dict[str, Any]):
    """A plain dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class _Fields:
    """A JSON document's fields as attributes."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = _as_records(fields)

    def __getattr__(self, name: str) -> Any:
        fields = self.__dict__.get("_fields", {})
        if name not in fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return fields[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]


class Result(_Fields):
    """The fields of `report.json` as attributes, with `region` and `trials` as DataFrames.

    `launch` is the recommendation as a script or a framework takes it.
    """

    def __init__(self, summary: Summary, folder: Path | None, target: Target = None) -> None:
        super().__init__(report_fields(summary))
        # One from a notebook is not stored in the folder.
        self._factory = target if callable(target) else None
        self._summary = summary
        self.folder = folder

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_factory": None}  # which may not be picklable

    @cached_property
    def region(self) -> "pd.DataFrame":
        import pandas as pd

        table = pd.DataFrame([entry.model_dump() for entry in self._summary.region])
        rates = [name for name in table if name.startswith("lr_")]
        for field in table.columns.intersection(NAMED_FIELDS):
            table = table.join(pd.DataFrame(list(table[field])).add_prefix(f"{field}."))
        return table.astype(dict.fromkeys(rates, float))

    @cached_property
    def trials(self) -> "pd.DataFrame":
        import pandas as pd

        columns, rows = trial_rows(self._summary)
        return pd.DataFrame(rows, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        """The contents of `report.json`."""
        return report_fields(self._summary)

    def verbose(self) -> str:
        """The report as `--verbose` prints it, with every fix, cause, interval and note."""
        return render_text(self._summary, self.folder, verbose=True).plain

    def __repr__(self) -> str:
        return render_text(self._summary, self.folder).plain

    def _repr_html_(self) -> str:
        return render_cell(self._summary, self.folder)


class ComparisonResult(_Fields):
    """The fields of `stabsearch compare --json` as attributes."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        super().__init__(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return self._comparison.model_dump(mode="json")

    def __bool__(self) -> bool:
        """So that `assert ss.compare(old, new)` is a gate, and not always true."""
        return self._comparison.passed

    def __repr__(self) -> str:
        return render_answers([comparison_answer(self._comparison)]).plain.rstrip()

    def _repr_html_(self) -> str:
        return render_comparison_cell(self._comparison)


def _as_records(value: Any) -> Any:
    if isinstance(value, dict):
        return Record({key: _as_records(item) for key, item in value.items()})
    return [_as_records(item) for item in value] if isinstance(value, list) else value
