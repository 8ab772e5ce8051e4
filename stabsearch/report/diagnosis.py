"""A failure's cause in words: in brief for the report's opening, and in full."""

import json
from collections.abc import Sequence

from stabsearch.core.summary import Diagnosis, Summary, TrialRow
from stabsearch.report.answer import Answer, Tone
from stabsearch.report.wording import capitalised

# These say it all. Their findings only add rates.
_RATE_CAUSES = {
    "learning_rate": "The learning rate is too high",
    "warmup": "The rate is too high for so short a warmup",
}
_PHASES = {
    "init": "before the first step",
    "input": "in the batch",
    "forward": "in the forward pass",
    "loss": "in the loss",
    "backward": "in the backward pass",
    "update": "in the update",
    "buffer": "in a buffer",
}


def applies_to(diagnosis: Diagnosis, trial: TrialRow, summary: Summary) -> bool:
    """Whether its advice holds for that trial's settings, and not only for those it replayed."""
    if diagnosis.rules_out is not None:
        return diagnosis.rules_out.items() <= trial.job_cell.axes().items()
    replayed = (each for each in summary.trials if each.number == diagnosis.trial)
    return all(each.settings == trial.settings for each in replayed)


def causes_in_brief(summary: Summary) -> list[Answer]:
    """Those that stand in the reader's way: of their own config, or of every setting."""
    found = summary.diagnoses
    if summary.command == "rescue":
        return [_in_brief(each, with_advice=True) for each in found]
    verdict = summary.baseline
    own = [t for t in summary.trials if verdict and t.job_settings == verdict.settings]
    has_answer = summary.to_launch_or_fix is not None
    rows = []
    for each in found:
        is_own = any(applies_to(each, trial, summary) for trial in own)
        is_own = is_own and verdict is not None and verdict.verdict != "go"
        if each.cause not in _RATE_CAUSES and (is_own or not has_answer):
            rows.append(_in_brief(each, with_advice=not (has_answer and each.fixable_by_settings)))
        elif each.cause in _RATE_CAUSES and is_own:
            rows.append(Answer("Cause", "", "plain", [f"{_RATE_CAUSES[each.cause]}."]))
    return rows


def _in_brief(diagnosis: Diagnosis, *, with_advice: bool) -> Answer:
    lines = [diagnosis.finding, diagnosis.advice if with_advice else ""]
    return Answer("Cause", capitalised(_name(diagnosis)), "bad", [*filter(None, lines)])


def explain(diagnosis: Diagnosis, *, with_command: bool = False) -> Answer:
    lines = [_place(diagnosis), diagnosis.finding]
    if diagnosis.ruled_out:
        lines.append(f"Ruled out: {'; '.join(diagnosis.ruled_out)}.")
    lines.append(diagnosis.advice)
    if with_command and diagnosis.command:
        lines.append(f"Replay it: {diagnosis.command}")
    tone: Tone = "unsure" if diagnosis.fixable_by_settings else "bad"
    return Answer(f"Cause: {_name(diagnosis)}", "", tone, [*filter(None, lines)])


def _name(diagnosis: Diagnosis) -> str:
    return diagnosis.cause.replace("_", " ")


def _place(diagnosis: Diagnosis) -> str:
    parts = []
    if diagnosis.trial is not None:
        parts.append(f"in trial {diagnosis.trial}")
    if diagnosis.step and diagnosis.phase:
        parts.append(f"at step {diagnosis.step:,}")
    if diagnosis.phase:
        parts.append(_PHASES[diagnosis.phase])
    where = f" ({diagnosis.where})" if diagnosis.where else ""
    return f"Seen {', '.join(parts)}{where}." if parts else ""


def diagnoses_as_json(diagnoses: Sequence[Diagnosis]) -> str:
    """Under `diagnoses`, as in report.json, with the first one's fields at the top as well."""
    found = [json.loads(each.model_dump_json()) for each in diagnoses]
    return json.dumps({**(found[0] if found else {}), "diagnoses": found}, indent=2)
