"""The migration from format 1, which releases 0.1 and 0.2 wrote. Plain JSON in, plain JSON out."""

from typing import Any

from stabsearch.core.command import COMMAND_DEVICE

_OF_THE_SPEC = ("miniature", "warmup_scale")


def migrated_record(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept a trial's later fields under "findings", and release 0.1 lacked some."""
    spec = dict(record["spec"])
    result = dict(record["result"])
    for name, value in result.pop("findings", {}).items():
        part = spec if name in _OF_THE_SPEC else result
        part[name] = value
    if "where" not in result:
        result |= _facts_in_the_message(result)
    if "nonfinite" not in result:
        result |= _logging_of(result)
    return {"spec": spec, "result": result}


def added_attributes(attributes: dict[str, Any], next_trial: int) -> dict[str, Any]:
    """The study's attributes that format 2 adds, or holds more in."""
    added: dict[str, Any] = {"settled": {"seconds": attributes.get("seconds", 0.0)}}
    if facts := attributes.get("facts"):
        # Only release 0.1 did not store its versions.
        versions = {"stabsearch": "0.1.0", "python": "not recorded"}
        added["facts"] = facts | {"environment": versions | facts.get("environment", {})}
    conclusion = attributes.get("conclusion", {})
    if conclusion.get("recommended") and "answers" not in attributes:
        answer = {
            "plan": attributes["plan"],
            "conclusion": conclusion,
            "next_trial": next_trial,
            "job_cell": attributes.get("job_cell"),
        }
        added["answers"] = [answer]
    return added


def _facts_in_the_message(result: dict[str, Any]) -> dict[str, Any]:
    name = result["detail"].partition(" in ")[2].removeprefix("the gradient of ")
    return {
        "where": name if result["phase"] else None,
        "loss_scale_collapsed": bool(result["skipped_updates"]) and "scale" in result["detail"],
    }


def _logging_of(result: dict[str, Any]) -> dict[str, Any]:
    """Our loop logs each step's norm, and a script logs evenly."""
    curves = result["curves"]
    if result["device"] != COMMAND_DEVICE:
        norms = curves.get("grad_norm", [])
        bad = [position for position, norm in enumerate(norms) if norm is None]
        return {"nonfinite": {"grad_norm": bad} if bad else {}}
    count = len(curves.get("loss", []))
    steps = [round(result["steps"] * n / count) for n in range(1, count + 1)]
    return {"nonfinite": {}, "logged_steps": steps}
