"""The guard's state as users' checkpoints hold it. Every later release must load each format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from stabsearch.core.errors import refuse_newer_format
from stabsearch.guard.rise_review import Findings, Look, RiseReview
from stabsearch.judging.detector import Detector, Expectation
from stabsearch.judging.overflows import Overflows
from stabsearch.judging.recoveries import Recoveries
from stabsearch.judging.rise import Rise, Risen

FORMAT = 3
# The detector's fields in this format. To change them, raise FORMAT and convert in `restored`.
_RULES = (
    *("may_rise", "readings", "first_step", "last_step", "recent", "start", "base", "noise"),
    *("bar", "fall_steps", "rise", "risen", "swing", "exploded", "zeros", "fell_to_zero"),
    "recoveries",
)


@dataclass(kw_only=True)
class GuardState:
    steps: int
    detector: Detector
    overflows: Overflows = field(default_factory=Overflows)
    review: RiseReview = field(default_factory=RiseReview)
    warnings: list[str] = field(default_factory=list)
    rewinding: dict[str, Any] | None = None

    @property
    def lowers_the_rate(self) -> bool:
        held = self.rewinding
        return bool(held and (held["lr_factor"] < 1 or held["lr_caps"] or held["lr_ceilings"]))


def saved(state: GuardState) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "steps": state.steps,
        "rules": saved_rules(state.detector),
        "overflows": asdict(state.overflows),
        "review": _saved_review(state.review),
        "warnings": list(state.warnings),
        "rewinding": state.rewinding,
    }


def saved_rules(detector: Detector) -> dict[str, Any]:
    rules = {name: getattr(detector, name) for name in _RULES}
    for name, value in rules.items():
        if isinstance(value, list | tuple):
            rules[name] = list(value)
        elif isinstance(value, Rise | Risen | Recoveries):
            rules[name] = asdict(value)
    return rules


def restored(state: Mapping[str, Any], expected: Expectation | None) -> GuardState:
    """Read a state of any format. What is none raises LookupError, TypeError or ValueError."""
    refuse_newer_format("The guard's state", state["format"], FORMAT)
    if state["format"] == 1:
        return _from_format_1(int(state["steps"]), state["rules"], expected)
    return GuardState(
        steps=int(state["steps"]),
        detector=restored_rules(state["rules"], expected),
        overflows=Overflows(**state["overflows"]),
        review=RiseReview() if state["format"] == 2 else _restored_review(state["review"]),
        warnings=list(state["warnings"]),
        rewinding=state["rewinding"],
    )


def restored_rules(rules: Mapping[str, Any], expected: Expectation | None) -> Detector:
    """Rebuild the detector. `expected` is the resumed job's own choice, and is not stored."""
    # Format 2, in a checkpoint or a snapshot, had warned of every rise that stood.
    rules = {"recoveries": {"is_overdue": rules["risen"] is not None}, **rules}
    detector = Detector(expected=expected, **{name: rules[name] for name in _RULES})
    detector.recoveries = Recoveries(**rules["recoveries"])
    detector.recent = list(detector.recent)
    if rise := rules["rise"]:
        detector.rise = Rise(
            **{**rise, "steps": list(rise["steps"]), "losses": list(rise["losses"])}
        )
    detector.risen = Risen(**rules["risen"]) if rules["risen"] else None
    return detector


def _saved_review(review: RiseReview) -> dict[str, Any]:
    flat = asdict(review)
    findings: dict[str, Any] = flat.pop("findings")
    return flat | findings


def _restored_review(saved: Mapping[str, Any]) -> RiseReview:
    flat = dict(saved)
    findings = Findings(**{each.name: flat.pop(each.name) for each in fields(Findings)})
    review = RiseReview(findings=findings, **flat)
    review.looks = [Look(**each) for each in flat["looks"]]
    review.learnt = Look(**flat["learnt"]) if flat["learnt"] else None
    review.stuck = Look(**flat["stuck"]) if flat["stuck"] else None
    return review


def _from_format_1(steps: int, old: Mapping[str, Any], expected: Expectation | None) -> GuardState:
    detector = Detector(expected=expected, may_rise=bool(old["may_rise"]))
    overflows = Overflows(old["overflow_since"], old["overflows"])
    recent = list(old["recent"])
    best = old["best"]
    since = old["high_since"]
    if not recent:
        return GuardState(steps=steps, detector=detector, overflows=overflows)
    detector.first_step = old["first_step"]
    detector.last_step = old["steps"][-1]
    detector.readings = max(len(recent), detector.last_step - detector.first_step + 1)
    detector.start = max(old["first"], sorted(old["opening"])[-2:][0])
    detector.recent = recent
    if best is None or best == old["due_loss"] != 0:  # a sweep's level, which the job never held
        best = None
        since = None
    else:
        detector.fall_steps = old["fall_steps"]
    high, stride = (old["high"], old["stride"]) if since is not None else ([], 1)
    if not high and old["blown_steps"]:
        since = old["blown_since"]
        high = recent[-old["blown_steps"] :]
        best = detector.start if best is None else best
    detector.resume_from(best, [(since + n * stride, loss) for n, loss in enumerate(high)])
    return GuardState(steps=steps, detector=detector, overflows=overflows)
