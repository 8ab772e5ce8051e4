"""A sweep whose workload has changed. It can get no more trials, and keeps what it has."""

from pathlib import Path

from stabsearch.service.models import Overrides, Refusal
from stabsearch.service.snapshots import journal_in
from stabsearch.service.workloads import Workload


def cannot_go_on(change: str) -> str:
    return (
        f"This sweep cannot take more trials: {change}. Old and new trials would give a false map "
        "together. Submit a new sweep."
    )


def refuse_if_changed(workload: Workload, overrides: Overrides, folder: Path) -> None:
    """Refuse a change that shows in the files. The sweep finds others, by running trials again."""
    from stabsearch.store.definition import workload_changes  # it needs Optuna

    journal = journal_in(folder)
    request = workload.request(overrides, "run")
    if not (journal and journal.trials) or request.config.allow_changed:
        return
    if changes := workload_changes(journal, workload.target, request):
        raise Refusal(409, cannot_go_on("; ".join(changes)))


def has_new_trials(folder: Path, earlier_folder: Path) -> bool:
    """Whether an extension has run any since the sweep's answer was put aside."""
    now = journal_in(folder)
    before = journal_in(earlier_folder)
    return bool(now and before and len(now.trials) > len(before.trials))
