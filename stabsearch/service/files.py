"""A sweep's files to download: its own, or those kept from before an extension."""

from pathlib import Path

from stabsearch.service.context import Service
from stabsearch.service.models import Refusal, Sweep
from stabsearch.service.views import failures_since

_PATTERNS = (
    "recommended.yaml",
    "recommended-*",
    "report.html",
    "report.json",
    "trials.csv",
    "bad-batch-*.npz",
)


def files_in(folder: Path) -> list[str]:
    return [path.name for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]


def find_file(service: Service, sweep: Sweep, name: str, *, earlier: bool) -> Path:
    if earlier and not sweep.earlier_answer:
        raise Refusal(
            404,
            "This sweep has no earlier answer: one is kept only until an extension has finished. "
            "Leave out `earlier`.",
        )
    if not (earlier or sweep.has_ended):
        raise Refusal(409, f"The sweep is {sweep.state}. {name} is written when it ends.")
    if earlier or _earlier_answer_stands(service, sweep):
        folder = service.queue.earlier_folder(sweep.id)
        ending = sweep.earlier_answer
    else:
        folder = service.queue.folder(sweep.id)
        ending = sweep.answer or sweep.state
    if name not in files_in(folder):
        raise Refusal(404, f"This sweep has no {name}: it ended as {ending}.")
    return folder / name


def _earlier_answer_stands(service: Service, sweep: Sweep) -> bool:
    """Whether an unfinished extension has left the earlier answer unrefuted."""
    before = service.earlier_summary(sweep)
    return before is not None and not failures_since(before, service.summary(sweep))
