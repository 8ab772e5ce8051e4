"""What a field's name means, and the event that a record's fields add up to."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter

from stabsearch.logs.events import Event, Signal

_LOSS = {"loss", "losses", "cost", "nll"}
_VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
# A loss in bits for each byte, character or dimension.
_BITS = {"bpb", "bpc", "bpd"}
_TRAINING = {"train", "training", "tr", "total", "lm", "step", "batch", "iter", "current", "main"}
_AVERAGE = {"avg", "avr", "average", "mean", "smooth", "smoothed", "running", "ema", "epoch"}
_SETTING = {
    *("best", "min", "max", "lowest", "previous", "prev", "target", "std", "var", "time", "ms"),
    *("weight", "weights", "coef", "coeff", "coefficient", "factor", "multiplier", "lambda"),
    *("alpha", "beta", "gamma", "eps", "threshold", "tol", "patience", "window", "ratio"),
    *("scale", "scaler", "scaling", "fn", "type", "every", "interval", "count", "num", "tokens"),
}
_NOT_A_COUNT = {"max", "total", "warmup", "per", "sec", "s", "ms", "num", "decay", "accumulation"}
_COUNTS = {"it", "steps", "iters", "train steps", "completed steps", "updates"}
_UPDATES = {
    *("global step", "global steps", "num updates", "current steps", "update step"),
    *("optimizer step", "optim step", "opt step", "grad step", "gradient step"),
}
_WITHIN_A_STEP = {"micro", "mini", "local", "inner", "sub", "env", "accum", "data"}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A GAN's terms, and the usual objectives.
_TERM = re.compile(r"(?:err)?[DG](?:_[A-Za-z_]+)?|(?i:(?:train[_/])?(?:b?ce|xent|mse|objective))")
# Ranks of a training loss: the first found of the lowest rank is the record's loss.
TOTAL, NAMED_TOTAL, AVERAGE, PART = range(4)


@lru_cache(maxsize=4096)
def meaning(name: str) -> tuple[str, int]:
    """The field's role ("" for none) and its rank among the fields with that role."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words:
        return "", 0
    known = set(words)
    last = words[-1]
    ending = " ".join(words[-2:])
    if ending in ("loss scale", "grad scale") or words == ["lossscale"]:
        return ("", 0) if known & {"min", "max", "initial", "init"} else ("loss_scale", 0)
    if known & _LOSS:
        return _loss_meaning(words)
    if known & _VALIDATION and last in _BITS:
        return _loss_meaning([*words, "loss"])
    if _TERM.fullmatch(name) and not known & {"lr", "acc", "norm", "step"}:
        return "term", PART
    if words in (["ppl"], ["perplexity"]):
        return "perplexity", 0
    if known & {"reward", "rew", "episode", "episodic"}:
        return "reward", 0
    if known & {"max", "min", "clip", "base", "initial", "peak"}:
        return "", 0
    if ending in ("grad norm", "gradient norm") or last in ("gnorm", "gradnorm"):
        return "grad_norm", 0
    if "lr" in (last, words[0]) or ending == "learning rate":
        return "lr", 0
    if ending in _UPDATES:
        return "count", 0
    if ending in ("skipped iterations", "nan iterations"):
        return words[-2], 0
    if known & _NOT_A_COUNT:
        return "", 0
    if last in ("step", "update") and not known & _WITHIN_A_STEP:
        return "count", 1 if last == "update" else 2
    if last in ("step", "iter", "iteration", "itr", "update") or ending in _COUNTS:
        return "count", 4 if known & _WITHIN_A_STEP else 3
    if last == "batch" or ending == "batch idx":
        return "count", 5
    return ("epoch", 0) if last in ("epoch", "ep") else ("", 0)


def _loss_meaning(words: list[str]) -> tuple[str, int]:
    others = set(words) - _LOSS
    if others & _SETTING:
        return "", 0
    if others & _VALIDATION:
        return "validation_loss", 0
    if "loss" not in words or not others <= _TRAINING | _AVERAGE:
        return "loss", PART
    if others & _AVERAGE:
        return "loss", AVERAGE
    return "loss", NAMED_TOTAL if others else TOTAL


def to_event(fields: Iterable[tuple[str, float]], *, validating: bool = False) -> Event:
    found: dict[str, float] = {}
    counts: list[tuple[int, float]] = []
    losses: list[tuple[int, str, float]] = []
    terms: list[tuple[int, str, float]] = []
    for name, value in fields:
        role, rank = meaning(name)
        if role == "loss" and not validating:
            losses.append((rank, name, value))
        elif role == "count":
            if 0 <= value < 1e15 and value.is_integer():
                counts.append((rank, value))
        elif role != "term":
            found.setdefault("validation_loss" if role == "loss" else role, value)
        elif not validating:
            terms.append((rank, name, value))
    event = Event()
    if found:
        event.lr = found.get("lr")
        event.grad_norm = found.get("grad_norm")
        event.loss_scale = found.get("loss_scale")
        event.validation_loss = found.get("validation_loss")
        event.epoch = found["epoch"] if math.isfinite(found.get("epoch", math.nan)) else None
    if len(counts) > 1:
        counts.sort(key=itemgetter(0))
        event.other_count = int(counts[1][1]) if counts[0][0] else None
    if counts:
        event.count = int(counts[0][1])
    if losses:
        _choose_loss(event, losses)
    elif terms and event.has_position and event.validation_loss is None:
        event.is_unnamed = True
        _choose_loss(event, terms)
    if event.loss is not None and math.isnan(event.validation_loss or 0):
        event.validation_loss = None
        event.validation_is_nan = True
    event.has_reward = "reward" in found
    if event.loss is not None and (perplexity := found.get("perplexity", 0)) > 0:
        event.has_perplexity = math.isclose(math.log(perplexity), event.loss, rel_tol=0.05)
    if "nan" in found and counts:
        _read_megatron(event, found["nan"], found.get("skipped", 0))
    return event


def _choose_loss(event: Event, losses: list[tuple[int, str, float]]) -> None:
    if len(losses) == 1:
        _, event.loss_name, event.loss = losses[0]
        return
    rank, event.loss_name, event.loss = min(losses, key=itemgetter(0))
    if rank == PART:
        event.loss_name = "+".join(name for _, name, _ in losses)
        event.loss = sum(value for _, _, value in losses)
    elif math.isfinite(event.loss):
        for other_rank, name, value in losses:
            if math.isfinite(value):
                continue
            if other_rank == PART:
                event.signal = Signal("warning", f"{name} was {value} beside a finite total loss")
            else:  # another rank's loss, or an average that holds a step which was not printed
                event.loss = value


def _read_megatron(event: Event, nan_iterations: float, skipped: float) -> None:
    """Read Megatron's counters. It omits a NaN loss, and omits or zeroes one of skipped updates."""
    if event.loss == 0 and skipped > 0:
        event.loss = None
    if nan_iterations > 0:
        event.signal = Signal("nonfinite", f"number of nan iterations: {nan_iterations:g}")
    elif event.loss is None and skipped > 0:
        event.signal = Signal("overflow", f"number of skipped iterations: {skipped:g}")
    elif event.loss is None:
        event.signal = Signal("nonfinite", "the loss is missing, which is how Megatron prints NaN")
    if event.loss is None and event.signal and event.signal.kind == "nonfinite":
        event.loss = math.nan
