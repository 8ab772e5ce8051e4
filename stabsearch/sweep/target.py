"""With `scale`, the job's own model may be one that cannot be run here."""

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Outcome
from stabsearch.sweep.context import Sweep


def why_target_cannot_run(sweep: Sweep, job: Cell) -> str | None:
    if not (scale := sweep.plan.scale):
        return None
    own = [trial.result for trial in sweep.evidence.trials if trial.cell == job]
    model = f"The model with {scale.param}={scale.target}"
    if sweep.facts.target_too_large or any(r.outcome is Outcome.OOM or r.killed for r in own):
        return f"{model} does not fit in memory here, so the forecast is not confirmed."
    if not scale.run_target:
        return f"{model} was not built, as asked, so the forecast is not confirmed."
    return None
