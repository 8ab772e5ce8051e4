"""What a report adds to its answer: warnings and notes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Conclusion
from stabsearch.core.torch_warnings import once_each
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.dangers import FP16_MAX
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.rewards import rewards_of
from stabsearch.mapping.evidence import Evidence
from stabsearch.sweep.unjudged import why_we_cannot_tell


def notes(evidence: Evidence, conclusion: Conclusion) -> list[str]:
    found = []
    verdict = conclusion.baseline
    stable = any(each.outcome is Outcome.STABLE for each in evidence.judgements.values())
    if evidence.loss_says_nothing:
        if any(each.run for each in evidence.judgements.values()):
            has_reward = any(rewards_of(trial.result) for trial in evidence.trials)
            found.append(
                "The loss says nothing of the model's quality, so runs were judged by "
                f"{'their reward' if has_reward else '`evaluate`'}."
            )
        return found + _planning_notes(evidence, conclusion)
    if evidence.by_cell and stable and not (evidence.progress_judged or evidence.diagnosed):
        found.append(
            "Progress was not judged: no setting's loss fell, so this rests on stability alone."
        )
    if verdict and (better := verdict.better) and better.lr > verdict.settings["lr"]:
        found.append(
            f"Your learning rate is low. In {better.steps:,} steps it reached a loss of "
            f"{better.own_loss:.3g}, and lr {format_rate(better.lr)} reached {better.loss:.3g}. "
            "A longer job narrows that gap."
        )
    return found + _planning_notes(evidence, conclusion) + _held_out_notes(evidence, conclusion)


def _planning_notes(evidence: Evidence, conclusion: Conclusion) -> list[str]:
    plan = evidence.space.plan
    found = []
    launched = conclusion.recommended or (conclusion.baseline and conclusion.baseline.settings)
    own = [t.spec for t in evidence.survivors if t.spec.settings.to_dict() == launched]
    if own and all(spec.is_shortened and not spec.miniature for spec in own):
        warmup = plan.real_warmup(own[0].settings.cell)
        found.append(
            f"The budget does not reach the end of a warmup of {warmup:,} steps, so it was "
            f"shortened to {max(map(plan.warmup_of, own)):,}. That is the harder test."
        )
    precisions = {trial.cell.precision for trial in evidence.trials}
    if evidence.space.facts.on_cpu and precisions - {"fp32", "tf32"}:
        found.append("Half precision followed CUDA's rules, but its speed is the CPU's.")
    if any(choice.axis == "batch_size" for choice in conclusion.choices) and not plan.job_samples:
        found.append(
            "Batch sizes were compared at equal steps, so a larger one saw more data. Give "
            "job_samples in place of job_steps to compare them on equal data."
        )
    return found


def _held_out_notes(evidence: Evidence, conclusion: Conclusion) -> list[str]:
    plan = evidence.space.plan
    facts = evidence.space.facts
    forecast = conclusion.forecast
    if forecast and forecast.epochs and forecast.judged_by == "held_out":
        effect = "The best rate's interval is wider for that."
        if facts.pretrained:
            effect = (
                "A fine-tune soon does, so its best rate is put lower, with a wider interval. "
                "Keep the checkpoint with the best held-out loss."
            )
        return [
            f"The job repeats its data {forecast.epochs:,.{int(forecast.epochs < 10)}f} times, far "
            f"more than any run did, so it may overfit. {effect}"
        ]
    if not conclusion.recommended or any(t.result.held_out_losses for t in evidence.trials):
        return []
    fix = "Have the script print a validation loss" if plan.command else "Give `validation`"
    if facts.has_validation and plan.own:
        return [
            "The script's evaluation costs more than a run, or came too late after one. So only "
            "the training loss was read, and it cannot show overfitting."
        ]
    if facts.launch and not plan.command:
        fix = "Give the trainer its evaluation data"
    found = [
        "There is no held-out data, so only the training loss was read, and it cannot show "
        f"overfitting. {fix} to choose by held-out loss."
    ]
    if len({plan.job_cell(cell).params for cell in plan.mapped_cells}) > 1:
        found.append(
            "Your params were chosen for stability and speed, among those that learn. The training "
            "loss cannot rank them: it favours whichever regularises least."
        )
    return found


def warnings(evidence: Evidence, conclusion: Conclusion) -> list[str]:
    trials = evidence.trials
    space = evidence.space
    raised = once_each([*space.facts.warnings, *(w for t in trials for w in t.result.warnings)])
    who = "The script" if space.plan.command else "Torch"
    findings = " ".join(diagnosis.finding for diagnosis in conclusion.diagnoses)
    return [
        *(f"{who} warned: {line}" for line in raised if line not in findings),
        *_lost_trial_warnings(evidence),
        *_short_script_warnings(evidence),
        *_headroom_warnings(trials, conclusion),
        *_growth_warnings(conclusion),
        *_held_out_warnings(evidence),
        *_plateau_warnings(evidence),
        *_reward_warnings(evidence, conclusion),
    ]


def _reward_warnings(evidence: Evidence, conclusion: Conclusion) -> list[str]:
    """A config that fails is told so, and should not be left to think that a lower rate learns."""
    verdict = conclusion.baseline
    if not (verdict and verdict.failures) or evidence.shows_learning:
        return []
    unjudged = why_we_cannot_tell(evidence, evidence.survivors)
    return [unjudged] if unjudged else []


def _held_out_warnings(evidence: Evidence) -> list[str]:
    good = [t for t in evidence.survivors if not evidence.judgements[t].outdone_by]
    bad = [trial for trial in good if None in trial.result.held_out_losses]
    if not (trial := max(bad, key=lambda t: len(t.result.held_out_losses), default=None)):
        return []
    losses = trial.result.held_out_losses
    effect = "Those batches were left out" if any(losses) else "The training loss was used instead"
    return [
        f"The held-out loss is NaN or Inf in {losses.count(None)} of {len(losses)} batches in "
        f"trial {trial.number}, which trained well. {effect}. Look for bad held-out samples."
    ]


def _plateau_warnings(evidence: Evidence) -> list[str]:
    level = [each.final_loss or 0.0 for each in evidence.judgements.values() if each.on_plateau]
    if not level:
        return []
    ends = [each.run.reading for each in evidence.judgements.values() if each.run]
    first = median(end.first for end in ends)
    plateau = median(level)
    gain = plateau - min(end.curve_final for end in ends)
    if gain > JUDGING.good_progress * (first - plateau):
        return []  # longer runs got well beyond it, and show which are dead
    doubt = "the limit may be far lower than it seems"
    if gain < JUDGING.no_progress * (first - plateau):
        doubt = f"the model was not seen to use its input, and {doubt}"
    more = "budget.share" if evidence.space.plan.share else "trial_steps"
    return [
        f"Short runs end near a loss of {plateau:.3g} at almost any learning rate, which may be "
        f"that of a constant guess. So {doubt}. Raise {more} for runs that get further."
    ]


def _short_script_warnings(evidence: Evidence) -> list[str]:
    ends = [trial.result.steps for trial in evidence.survivors if trial.result.ended_early]
    return [
        f"The script ends by itself after {steps:,} steps, short of the job's "
        f"{evidence.space.plan.job_steps:,}. Only those steps are counted."
        for steps in sorted(ends)[:1]
    ]


def _lost_trial_warnings(evidence: Evidence) -> list[str]:
    lost = defaultdict(list)
    for trial in evidence.trials:
        if not evidence.judgements[trial].is_evidence:
            lost[trial.result.outcome].append(trial)
    return [
        f"{len(group)} of the trials ended in {outcome}, and say nothing about stability. "
        f"Trial {group[0].number}: {group[0].result.headline[:200]}"
        for outcome, group in lost.items()
    ]


def _headroom_warnings(trials: Sequence[Trial], conclusion: Conclusion) -> list[str]:
    """Finite so far, but close to fp16's limit in a setting that the user may launch."""
    launched = [settings.to_dict() for settings in conclusion.offered]
    if conclusion.baseline:
        launched.append(conclusion.baseline.settings)
    peak = max(
        (
            value
            for trial in trials
            if trial.cell.precision.startswith("fp16")
            and trial.result.outcome.survived
            and trial.spec.settings.to_dict() in launched
            for _, value in trial.result.trends.get("activation", [])
        ),
        default=0.0,
    )
    if peak < FP16_MAX / 4:
        return []
    return [
        f"Activations reach {peak:,.0f}, close to fp16's limit of {FP16_MAX:,.0f}: a long job may "
        "overflow. bf16 has no such limit."
    ]


def _growth_warnings(conclusion: Conclusion) -> list[str]:
    if not (scale := conclusion.forecast and conclusion.forecast.scale):
        return []
    words = {
        "activation": (
            "Activations",
            "fp16 overflows at 65,504: use bf16, or keep that layer in fp32.",
        ),
        "attention_logit": (
            "Attention logits",
            "Training breaks near 10,000: normalise the queries and keys, or lower the rate.",
        ),
    }
    return [
        f"{words[each.quantity][0]} in {each.layer or 'the model'} grow with {scale.param}, from "
        f"{each.seen[0]:,.0f} to {each.seen[-1]:,.0f}, and would reach about {each.at_target:,.0f} "
        f"at {scale.target:,.10g}. {words[each.quantity][1]}"
        for each in scale.growth
    ]
