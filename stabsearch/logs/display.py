"""An inspection, as text and as a plot."""

from pathlib import Path

from stabsearch.core.errors import StabsearchError
from stabsearch.core.secrets import masked
from stabsearch.logs.inspection import SERIES, Inspection

PLOT_KINDS = (".png", ".svg", ".pdf")
_LISTED_RUNS = 20
_BLUE, _ORANGE = "#0072B2", "#D55E00"


def printable(text: str) -> str:
    """Return a log's text without its secrets, or anything that would steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in masked(text))


def headline(found: Inspection) -> str:
    if found.alarm is None:
        reach = f", up to step {found.last_step:,}" if found.has_steps else ""
        if len(found.runs) > 1:
            reach = f" in {len(found.runs):,} runs"
        verdict = "Not broken, but with a warning" if found.warnings else "Healthy"
        noun = "loss" if found.losses == 1 else "losses"
        return f"{verdict}: {found.losses:,} logged {noun}{reach}."
    place = _place(found)
    if found.run:
        place += f" of run {printable(found.run)}"
    return f"Broken {place}: {printable(found.reason).rstrip('.')}."


def describe(found: Inspection) -> str:
    lines = [headline(found)]
    if found.culprit and found.culprit.line:
        lines.append(f"  Line {found.culprit.line:,}: {printable(found.culprit.text)[:200]}")
    if len(found.lead_up) > 1:
        names = _present(found)
        lines += ["", "What led up to it:", "".join(f"{name:>12}" for name in ("step", *names))]
        for step, event in found.lead_up:
            values = (getattr(event, name) for name in names)
            cells = ("" if value is None else f"{value:.5g}" for value in values)
            lines.append("".join(f"{cell:>12}" for cell in (step, *cells)))
        lines += [f"  {trend}" for trend in found.trends()]
    if len(found.runs) > 1:
        lines += ["", *_each_run(found)]
    for label, messages in (("Warning", found.warnings), ("Note", found.notes)):
        lines += [f"{label}: {printable(message).rstrip('.')}." for message in messages]
    return "\n".join(lines)


def _each_run(found: Inspection) -> list[str]:
    """List every broken run, and as many of the others as there is room for."""
    shown = [each for at, each in enumerate(found.runs) if each.alarm or at < _LISTED_RUNS]
    lines = [f"Run {printable(each.run or '')} {_verdict(each)}." for each in shown]
    if more := len(found.runs) - len(shown):
        lines.append(f"The other {more:,} runs are not broken.")
    return lines


def _verdict(found: Inspection) -> str:
    if found.alarm:
        return f"broke {_place(found)}: {printable(found.reason).rstrip('.')}"
    verdict = "has a warning" if found.warnings else "is healthy"
    return f"{verdict}, up to step {found.last_step:,}" if found.has_steps else verdict


def _place(found: Inspection) -> str:
    if found.alarm is None or found.alarm.step is None:
        return "before any step was logged"
    return f"at {step_unit(found.has_steps)} {found.alarm.step:,}"


def step_unit(has_steps: bool) -> str:
    return "step" if has_steps else "logged loss number"


def _present(found: Inspection) -> list[str]:
    return [
        name for name in SERIES if any(getattr(event, name) is not None for _, event in found.curve)
    ]


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_KINDS:
        raise StabsearchError(f"--plot must end in {', '.join(PLOT_KINDS)}, and {path} does not.")


def plot(found: Inspection, path: Path) -> None:
    from matplotlib.figure import Figure

    names = _present(found) or ["loss"]
    bad_step = found.alarm.step if found.alarm else None
    figure = Figure(figsize=(8, 1.2 + 1.7 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, names, strict=True):
        points = [(step, getattr(event, name)) for step, event in found.curve]
        points = [(step, y) for step, y in points if y is not None and abs(y) < 1e200]
        values = [y for _, y in points]
        axes.plot([step for step, _ in points], values, ".-", color=_BLUE, lw=1, markersize=2)
        if values and 0 < 50 * min(values) < max(values) and name != "lr":
            axes.set_yscale("log")
        if bad_step is not None:
            axes.axvline(bad_step, color=_ORANGE, linestyle="--", label="first bad step")
        axes.set_ylabel(name)
        axes.spines[["top", "right"]].set_visible(False)
    if bad_step is not None:
        panels[0].legend(frameon=False)
    panels[0].set_title(headline(found)[:110], loc="left", fontsize=10, parse_math=False)
    panels[-1].set_xlabel(step_unit(found.has_steps))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
