"""What a sweep's trials must have in common. Unlike trials would make a false map together."""

from dataclasses import replace

from stabsearch.config.plan import Plan
from stabsearch.config.target import Request, Target
from stabsearch.core.errors import StabsearchError
from stabsearch.store.journal import Journal
from stabsearch.store.records import Definition
from stabsearch.store.sources import digests_of_files, digests_of_function

_NAMED_PARTS = 5
# Moves a sweep's seed clear of any that its user is likely to give it later.
_SEED_STRIDE = 1_000_003


def check_resumable(
    journal: Journal, target: Target, request: Request, plan: Plan
) -> tuple[Plan, list[str]]:
    """Refuses a changed definition unless it is allowed. Gives the plan to run, and notes."""
    # A larger share in the same folder adds to its trials, so they keep their length.
    stored = journal.definition if journal.trials else None
    if stored and stored.miniatures and plan.budget_share and "trial_steps" not in plan.chosen:
        plan = replace(plan, trial_steps=stored.trial_steps)
    definition, notes = _definition(target, request, plan), journal.allowed_changes
    changes = _changes(journal.definition or definition, definition) if journal.trials else ""
    pattern = request.config.loss_pattern
    if journal.trials and plan.command and journal.source.config.get("loss_pattern") != pattern:
        changes = "; ".join(filter(None, [changes, "loss_pattern has changed"]))
    if changes and not request.config.allow_changed:
        raise StabsearchError(
            f"{journal.folder} holds a sweep whose trials cannot be pooled with new ones: "
            f"{changes}. Choose another --out. If that cannot affect stability, add "
            "--set allow_changed=true."
        )
    if changes:
        count = len(journal.trials)
        notes = [*notes, f"The map pools unlike trials, as allowed. After {count}: {changes}."]
        journal.allowed_changes = notes
        journal.withdraw_answer()
    journal.definition = definition
    # With new seeds no stored run can stand in for confirmation, which so rests on today's code.
    return replace(plan, seed=plan.seed + _SEED_STRIDE * len(notes)), notes


def _definition(target: Target, request: Request, plan: Plan) -> Definition:
    source: dict[str, str] = {}
    if callable(target):
        source = digests_of_function(target)
    elif isinstance(request.factory, str):
        source = digests_of_files(request.factory, request.base_dir)
        if source:
            source["the choice of function"] = request.factory.rpartition(":")[2]
    return Definition(
        fingerprint=request.fingerprint,
        source=source,
        trial_steps=plan.trial_steps,
        job_steps=plan.job_steps,
        job_steps_given=bool(request.config.job_steps),
        miniatures=bool(plan.budget_share),
        ranks=plan.ranks,
    )


def _changes(old: Definition, new: Definition) -> str:
    # A job length that nobody gave follows the longest warmup, and a wider space may move it.
    given = old.job_steps_given or new.job_steps_given
    changes = [
        f"{name} has changed from {getattr(old, name)} to {getattr(new, name)}"
        for name in ["trial_steps", "ranks", *["job_steps"] * given]
        if getattr(old, name) != getattr(new, name)
    ]
    if old.miniatures != new.miniatures:
        changes = [f"budget.share has been {'added' if new.miniatures else 'removed'}"]
    before, now = old.source, new.source
    if before and now:
        parts = [name for name in {**now, **before} if before.get(name) != now.get(name)]
        more = f" and {len(parts) - _NAMED_PARTS} more" * (len(parts) > _NAMED_PARTS)
        if parts:
            changes.insert(0, f"the factory has changed ({', '.join(parts[:_NAMED_PARTS])}{more})")
    elif old.fingerprint != new.fingerprint:
        changes.insert(0, "the workload's source has changed")
    return "; ".join(changes)
