"""The guard's state as users' checkpoints hold it. Every later release must load each format."""

from collections.abc import Mapping
from typing import Any

from stabsearch.core.errors import StabsearchError, refuse_newer_format
from stabsearch.judging.job_monitor import Expectation, JobMonitor

FORMAT = 1
# The monitor's fields in this format. To change them, raise FORMAT and convert in `restored`.
_RULES = (
    *("first", "recent", "blown_steps", "blown_since", "opening", "steps", "first_step"),
    *("may_rise", "due_loss", "best", "fall_steps", "overflow_since", "overflows"),
    *("high_since", "high_readings", "high_count", "high", "stride"),
)


def saved(steps: int, monitor: JobMonitor) -> dict[str, Any]:
    rules = monitor.state_dict()
    return {"format": FORMAT, "steps": steps, "rules": {name: rules[name] for name in _RULES}}


def restored(state: Mapping[str, Any], expected: Expectation | None) -> tuple[int, JobMonitor]:
    """A sweep's thresholds are the resumed job's own choice, so `expected` overrules the state."""
    monitor = JobMonitor(expected)
    fresh = monitor.state_dict()
    try:
        refuse_newer_format("The guard's state", state["format"], FORMAT)
        rules = {name: state["rules"][name] for name in _RULES}
        if rules["best"] == rules["due_loss"] != fresh["due_loss"]:
            # That level was another sweep's, and the job itself never reached it.
            rules |= {name: fresh[name] for name in ("best", "fall_steps", "high_since")}
        monitor.load_state_dict(fresh | rules | {"due_loss": fresh["due_loss"]})
        return int(state["steps"]), monitor
    except (LookupError, TypeError, ValueError):
        raise StabsearchError(
            "This is not a state that Guard.state_dict() saved. Leave it out, and the guard starts "
            "afresh."
        ) from None
