"""Whether the limits and the best rate differ between two sweeps by more than their noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

from stabsearch.core.axes import AXES
from stabsearch.core.comparison import Comparison, Figure, Move, Shift
from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import NAMED_FIELDS, flattened
from stabsearch.core.summary import Conclusion, Forecast, RegionEntry, Summary
from stabsearch.mapping.evidence import Z_95
from stabsearch.mapping.policy import COMPARISON
from stabsearch.mapping.region import as_printed
from stabsearch.mapping.thresholds import threshold_gap

Key = tuple[tuple[str, Any], ...]


def compare(
    old: Summary, new: Summary, names: tuple[str, str], workloads: tuple[str, str] | None = None
) -> Comparison:
    """`workloads` names what each one swept, in place of its factory or its command."""
    _refuse_unlike_trials(old, new, names)
    before, after = _values(old), _values(new)
    axes = list(before | after)
    swept = [axis for axis in axes if len(before[axis]) > 1 or len(after[axis]) > 1]
    olds, news = (_limits(each, swept) for each in (old, new))
    if not (shared := [key for key in olds if key in news]):
        raise StabsearchError(
            f"{names[0]} and {names[1]} have no cell in common, so no limit can be compared. Sweep "
            "both with the same `space`."
        )
    gap = threshold_gap(old, new)
    cells = [_shift("limit", olds[key], news[key], gap, key, len(shared)) for key in shared]
    shifts = [*_mean_shift(cells, gap), *cells, *_job_shifts(old, new, gap, swept)]
    lost = [s for s in cells if s.new.kind == "unknown" and s.old.kind in ("measured", "above")]
    unsure = [
        s for s in cells if (s.old.kind, s.new.kind, s.move) == ("above", "measured", "unknown")
    ]
    warnings = [
        f"{name} has not finished, so its intervals are wide."
        for name, summary in zip(names, (old, new), strict=True)
        if summary.reason == Conclusion().reason
    ]
    workloads = workloads or (old.workload, new.workload)
    if workloads[0] != workloads[1]:
        warnings.insert(0, of_different_workloads(workloads))
    if gap > COMPARISON.unmodelled_sd:
        warnings.append(
            "The loss worsens slowly near the limit, so where a run counts as dead is unsure. That "
            f"makes up {2**gap:.1f}x of the noise."
        )
    if apart := len(olds.keys() ^ news.keys()):
        warnings.append(f"Cells that only one of the sweeps has, which were left out: {apart:,}.")
    if unsure:
        warnings.append(
            "Rates that never failed in the old sweep now do, and the old limit is not known. "
            "Sweep the old model again, up to higher rates."
        )
    if lost:
        warnings.append(f"Cells that had a limit, and now did not run: {len(lost):,}.")
    if len(devices := {each.environment.get("device") for each in (old, new)} - {None}) > 1:
        warnings.append(
            f"They ran on different devices: {' and '.join(sorted(map(str, devices)))}."
        )
    fixed = {a: tuple(next(iter(v[a]), None) for v in (before, after)) for a in axes}
    return Comparison(
        old=names[0],
        new=names[1],
        changed={a: (x, y) for a, (x, y) in fixed.items() if x != y and a not in swept},
        shifts=shifts,
        warnings=warnings,
        conclusive=not (lost or unsure) and any(shift.move != "unknown" for shift in cells),
    )


def of_different_workloads(workloads: tuple[str, str]) -> str:
    return (
        f"They are sweeps of different workloads, {' and '.join(workloads)}. Unless one is a "
        "version of the other, they are unrelated, and a shift shows no effect of a change."
    )


def _refuse_unlike_trials(old: Summary, new: Summary, names: tuple[str, str]) -> None:
    """Longer runs fail at lower rates, which would pass for a change of the model."""
    if len({any(trial.miniature for trial in each.trials) for each in (old, new)}) > 1:
        raise StabsearchError(
            f"One of {names[0]} and {names[1]} was swept by release 0.2 under a budget.share, so "
            "their trials follow different schedules. Sweep that one again."
        )
    short, long = sorted([old.trial_steps, new.trial_steps])
    if long > COMPARISON.length_ratio * short:
        raise StabsearchError(
            f"{names[0]} has trials of {old.trial_steps:,} steps and {names[1]} of "
            f"{new.trial_steps:,}, and longer ones fail at lower rates. Sweep both with the same "
            "trial_steps."
        )


def _axes_of(cell: Mapping[str, Any]) -> dict[str, Any]:
    named = flattened({field: cell.get(field, {}) for field in NAMED_FIELDS})
    return {name: cell.get(name) for name in (*AXES, "max_grad_norm")} | named


def _key(cell: Mapping[str, Any], swept: Sequence[str]) -> Key:
    return tuple((axis, _axes_of(cell).get(axis)) for axis in swept)


def _values(summary: Summary) -> defaultdict[str, set[Any]]:
    found = defaultdict[str, set[Any]](set)
    for entry in summary.region:
        for axis, value in _axes_of(vars(entry)).items():
            found[axis].add(value)
    return found


def _limits(summary: Summary, swept: Sequence[str]) -> dict[Key, Figure]:
    alive = sorted((t for t in summary.trials if t.failed_on_map is False), key=lambda t: t.lr)
    highest = {_key(t.job_settings, swept): t.lr for t in alive}
    entries = {_key(vars(entry), swept): entry for entry in summary.region}
    # A cell with no trial of its own has the word of its neighbours.
    least = min(highest.values(), default=None)
    return {key: _figure(entry, highest.get(key, least)) for key, entry in entries.items()}


def _figure(entry: RegionEntry, highest_survivor: float | None) -> Figure:
    if entry.lr_limit:
        return Figure(lr=entry.lr_limit, low=entry.lr_limit_low, high=entry.lr_limit_high)
    if entry.state == "none_failed" and highest_survivor:
        return Figure(kind="above", lr=highest_survivor)
    return Figure(kind="none" if entry.state == "no_rate_works" else "unknown")


def _sd(figure: Figure) -> float:
    if not (figure.low and figure.high):
        return COMPARISON.survivor_sd
    return math.log2(figure.high / figure.low) / (2 * Z_95)


def _shift(
    quantity: Any, old: Figure, new: Figure, gap: float, key: Key = (), tests: int = 1
) -> Shift:
    """The more cells there are, the further one must move to count."""
    move: Move = "unknown"
    octaves = noise = None
    if old.lr and new.lr:
        z = NormalDist().inv_cdf(1 - COMPARISON.false_alarms / tests)
        noise = round(gap + z * math.hypot(_sd(old), _sd(new), COMPARISON.unmodelled_sd), 2)
        octaves = round(math.log2(new.lr / old.lr), 2)
        move = "fell" if octaves < -noise else "rose" if octaves > noise else "same"
        if (new if move == "fell" else old).kind == "above" and move != "same":
            move = "unknown" if move == "fell" else "same"  # only one of them looked that high
        elif move == "same" and (old.kind, new.kind) == ("above", "measured") and octaves < 0:
            move = "unknown"  # the old limit may have been far above its highest survivor
    elif "unknown" not in (old.kind, new.kind):
        move = "fell" if old.lr else "rose" if new.lr else "same"
    return Shift(
        quantity=quantity,
        cell=dict(key),
        old=old,
        new=new,
        octaves=octaves,
        noise_octaves=noise,
        move=move,
    )


def _mean_shift(cells: Sequence[Shift], gap: float) -> Iterator[Shift]:
    """Cells share their trials, so the mean is taken to be no surer than one of them is."""

    def mean(figures: Sequence[Figure]) -> Figure:
        rates = {name: [getattr(each, name) for each in figures] for name in ("lr", "low", "high")}
        means: Any = {name: as_printed(fmean(map(math.log2, v))) for name, v in rates.items()}
        return Figure(**means)

    both = [each for each in cells if each.old.kind == each.new.kind == "measured"]
    if len(both) > 1:
        yield _shift("mean_limit", mean([s.old for s in both]), mean([s.new for s in both]), gap)


def _job_shifts(old: Summary, new: Summary, gap: float, swept: Sequence[str]) -> Iterator[Shift]:
    """Each sweep forecasts one cell, and the two may have chosen differently."""
    if not (old.forecast and new.forecast and old.job_steps == new.job_steps):
        return
    forecasts = old.forecast, new.forecast
    keys = [_key(each.cell, swept) for each in forecasts]
    if keys[0] == keys[1] and all(each.lr_limit for each in forecasts):
        yield _shift("job_limit", *_figures(forecasts, "lr_limit"), gap, keys[0])
    # Warmups and precisions hardly move the best rate.
    kept = [tuple(x for x in key if x[0] not in ("warmup_steps", "precision")) for key in keys]
    is_alike = kept[0] == kept[1] and old.forecast.judged_by == new.forecast.judged_by
    if is_alike and all(each.lr_best for each in forecasts):
        yield _shift("best_rate", *_figures(forecasts, "lr_best"), 0.0, kept[0])


def _figures(forecasts: Sequence[Forecast], name: str) -> tuple[Figure, Figure]:
    fields = [each.model_dump() for each in forecasts]
    old, new = (Figure(lr=f[name], low=f[f"{name}_low"], high=f[f"{name}_high"]) for f in fields)
    return old, new
