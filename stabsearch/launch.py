"""`ss.train`: from a sweep's answer to the job that it tested."""

import sys
from dataclasses import replace
from pathlib import Path

from stabsearch.config.target import Target
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import Settings
from stabsearch.core.trial import Kind
from stabsearch.driver import Folder, read_summary, recheck, stored_request
from stabsearch.guard.whole_job import OnStep, train_job
from stabsearch.result import Result
from stabsearch.runners.factory.loading import load_factory
from stabsearch.runners.factory.precision import device_name, resolve_device
from stabsearch.runners.factory.workload import Workload
from stabsearch.store.definition import workload_changes
from stabsearch.store.journal import Journal


def train(
    result: Result | Folder, *, target: Target = None, on_step: OnStep | None = None
) -> Workload:
    """Train the whole job that a factory's sweep recommends, in this process, and return it.

    The job runs under the rewinding guard, and raises `TrainingBroke` if that gives up.

    Args:
        result: What `search` or `check` returned, or its folder.
        target: The factory again, for the folder of a sweep that was given it in memory.
        on_step: Called as `on_step(step, loss, workload)` after each sound step, to log or save.
    """
    if isinstance(result, Result):
        if result.folder is None or result.source == "study":
            raise StabsearchError("A study has no factory to train. Run `ss.search` on one.")
        target = target or result._factory
        result = result.folder
    journal = Journal(Path(result).expanduser(), writable=False)
    settings = _settings_to_launch(journal)
    request = stored_request(journal, target)
    device = resolve_device(request.config.device, 0)
    changes = "; ".join(workload_changes(journal, target, request))
    # Another device draws other random numbers, so its curves would show nothing.
    if not changes and journal.facts.environment["device"] == device_name(device):
        changes = recheck(journal, request) or ""
    if changes:
        raise StabsearchError(f"This is not the job that was tested: {changes}. Sweep it again.")
    if str(request.base_dir) not in sys.path:
        sys.path.append(str(request.base_dir))
    factory = target if callable(target) else load_factory(str(request.factory))
    assert journal.plan
    job = journal.plan.spec(
        settings, Kind.CONFIRM, journal.plan.steps_of_job(settings.cell), "the job"
    )
    job = replace(job, settings=settings.unmasked(request.secret_params))
    return train_job(factory, job, device, on_step)


def _settings_to_launch(journal: Journal) -> Settings:
    summary = read_summary(journal.folder)
    if not summary.to_launch:
        raise StabsearchError(f"{journal.folder} recommends nothing to train. {summary.reason}")
    if journal.plan and (journal.plan.command or journal.plan.ranks > 1):
        raise StabsearchError(
            "ss.train runs a factory, in one process. Launch a script or a job with `ranks` "
            f"yourself, with the settings in {journal.folder / 'recommended.yaml'}."
        )
    return Settings.from_dict(summary.to_launch)
