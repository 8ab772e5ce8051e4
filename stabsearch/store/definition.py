"""What a sweep's trials must have in common. Unlike trials would make a false map together."""

from dataclasses import replace

from stabsearch.config.plan import Plan
from stabsearch.config.target import Request, Target
from stabsearch.core.errors import UnlikeTrials
from stabsearch.store.inputs import changed_inputs
from stabsearch.store.journal import Journal
from stabsearch.store.records import Definition
from stabsearch.store.sources import digests_of_files, digests_of_function

_NAMED_PARTS = 5
# Moves a sweep's seed clear of any that its user is likely to give it later.
_SEED_STRIDE = 1_000_003


def check_resumable(journal: Journal, target: Target, request: Request, plan: Plan) -> Plan:
    """Refuse a changed definition unless it is allowed, and store it. Gives the plan to run."""
    # Another budget in the same folder adds to its trials, so they keep their length.
    stored = journal.definition if journal.trials else None
    if stored and plan.share and "trial_steps" not in plan.chosen:
        plan = replace(plan, trial_steps=stored.trial_steps)
    if stored and journal.plan and plan.trial_steps == journal.plan.trial_steps:
        # The definition is from before the preflight, which may have settled on another length.
        stored = replace(stored, trial_steps=plan.trial_steps)
    definition = Definition(
        fingerprint=request.fingerprint,
        source=_source_of(target, request),
        trial_steps=plan.trial_steps,
        job_steps=plan.job_steps,
        job_steps_given=bool(request.config.job_steps),
        job_samples=plan.job_samples,
        ranks=plan.ranks,
    )
    if stored:
        changes = [*workload_changes(journal, target, request), *_plan_changes(stored, definition)]
        if changes:
            accept_change(journal, "; ".join(changes), is_allowed=request.config.allow_changed)
    else:
        journal.inputs = {}
    journal.definition = definition
    return plan


def workload_changes(journal: Journal, target: Target, request: Request) -> list[str]:
    """How the workload differs from the journal's, as far as that shows without running it."""
    stored = journal.definition
    if stored is None:
        return []
    before = stored.source
    now = _source_of(target, request)
    changes = []
    if before and now:
        parts = [name for name in {**now, **before} if before.get(name) != now.get(name)]
        if parts:
            changes.append(f"the factory has changed ({_listed(parts)})")
    elif stored.fingerprint not in (request.fingerprint, request.unmasked_fingerprint):
        changes.append("the workload's source has changed")
    if not changes and (files := changed_inputs(journal, request.base_dir)):
        changes.append(f"a file that its trials read has changed ({_listed(files)})")
    pattern = request.config.loss_pattern
    if request.config.command and journal.source.config.get("loss_pattern") != pattern:
        changes.append("loss_pattern has changed")
    return changes


def accept_change(journal: Journal, changes: str, *, is_allowed: bool) -> None:
    """Refuse it, or else note it and drop every answer from before it."""
    if not is_allowed:
        raise UnlikeTrials(
            f"{journal.folder} holds a sweep whose trials cannot be pooled with new ones: "
            f"{changes}. Choose another --out. If that cannot affect stability, add "
            "--set allow_changed=true.",
            change=changes,
        )
    note = f"The map pools unlike trials, as allowed. After {len(journal.trials)}: {changes}."
    journal.clear_conclusion()
    journal.answers = []
    journal.allowed_changes = [*journal.allowed_changes, note]
    journal.changed_at = journal.next_trial
    journal.inputs = {}


def with_fresh_seeds(plan: Plan, journal: Journal) -> Plan:
    """After each allowed change, so that no stored run can stand in for a confirmation."""
    return replace(plan, seed=plan.seed + _SEED_STRIDE * len(journal.allowed_changes))


def _source_of(target: Target, request: Request) -> dict[str, str]:
    source: dict[str, str] = {}
    if callable(target):
        source = digests_of_function(target)
    elif isinstance(request.factory, str):
        source = digests_of_files(request.factory, request.base_dir)
        if source:
            source["the choice of function"] = request.factory.rpartition(":")[2]
    return source


def _plan_changes(old: Definition, new: Definition) -> list[str]:
    names = ["trial_steps", "ranks", "job_samples"]
    # A job length that nobody gave follows the longest warmup, and a wider space may move it.
    if old.job_steps_given or new.job_steps_given:
        names.append("job_steps")
    return [
        f"{name} has changed from {getattr(old, name)} to {getattr(new, name)}"
        for name in names
        if getattr(old, name) != getattr(new, name)
    ]


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMED_PARTS])
    return f"{shown} and {len(names) - _NAMED_PARTS} more" if names[_NAMED_PARTS:] else shown
