"""How much of the job a sweep has tested, and what it has not."""

from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.core.summary import DataScan, RegionEntry, Summary


def tested_steps(summary: Summary, plan: Plan) -> int:
    """The longest run that passed with the settings to launch, or else the longest of the model."""
    runs = [trial for trial in summary.trials if trial.is_evidence and not trial.miniature]
    if scale := plan.scale:
        runs = [trial for trial in runs if trial.params[scale.param] == scale.target]
    launched = summary.to_launch_or_fix
    passed = [trial for trial in runs if trial.job_settings == launched and not trial.failed]
    longest = max((trial.steps for trial in passed or runs), default=0)
    return min(longest, summary.job_steps)


def not_tested(summary: Summary, plan: Plan, facts: Facts) -> list[str]:
    gaps = []
    if plan.scale and not summary.tested_steps:
        gaps.append(f"The job's own model, with {plan.scale.param}={plan.scale.target}.")
    elif not summary.knows_length:
        gaps.append(f"Any step after {summary.tested_steps:,}: set job_steps to the job's length.")
    elif summary.tested_steps < summary.job_steps:
        gaps.append(f"Steps {summary.tested_steps + 1:,} to {summary.job_steps:,}.")
    own = [trial for trial in summary.trials if trial.job_settings == summary.to_launch_or_fix]
    if own and all(trial.warmup_steps < trial.job_warmup_steps for trial in own):
        gaps.append("The warmup at its full length.")
    gaps += inferred_cells(summary.region)
    if summary.data_scan:
        gaps += _unscanned(summary.data_scan)
    is_offered = summary.to_launch_or_fix and summary.command != "rescue"
    if summary.forecast and (epochs := summary.forecast.epochs):
        gaps.append(f"Overfitting, in the job's {epochs:,.0f} epochs.")
    elif is_offered and all(trial.held_out_loss is None for trial in summary.trials):
        gaps.append("Overfitting.")
    listed = {entry.precision for entry in summary.region}
    if facts.on_cpu:
        gaps.append("A GPU, and so tf32." if "tf32" in listed else "A GPU.")
    precisions = listed | {trial.precision for trial in summary.trials}
    if len(precisions) == 1 and "precision" not in facts.ignored:
        gaps.append(f"Precisions other than {min(precisions)}.")
    return gaps


def inferred_cells(region: list[RegionEntry]) -> list[str]:
    inferred = sum(not entry.trials and entry.lr_limit is not None for entry in region)
    return [f"{inferred:,} of the {len(region):,} combinations of settings."] if inferred else []


def _unscanned(scan: DataScan) -> list[str]:
    if scan.total is not None and scan.forwarded >= scan.total:
        return []
    if scan.share == 1:
        return ["Samples that no run reached."]
    read = f"{scan.share:.0%}" if scan.share else f"{scan.scanned:,} samples"
    return [f"Bad values beyond {read} of the data."]
