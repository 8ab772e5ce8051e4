"""Recommended settings, written the way that the user's framework or script takes them."""

import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from stabsearch.core.batching import groups_in, split_batch
from stabsearch.core.command import Command
from stabsearch.core.errors import StabsearchError, suggest
from stabsearch.core.settings import NAMED_FIELDS, format_rate
from stabsearch.core.template import Template

Fields = Mapping[str, Any]

_HALF_TYPES = {"bf16-true": "bfloat16", "fp16-true": "float16"}
_ONE_DEVICE = "# On several devices, keep the samples per step at {batch_size} in all."
_RANKS = "# Launch it on {ranks} devices with DDP, for {batch_size} samples per step in all."
_TRAINER_OPTIONS = {
    "weight_decay": "weight_decay",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
}
_NO_CYCLE = ", and keep it there (cycle_momentum=False in OneCycleLR)"
_HOW_TO_SET = {
    "weight_decay": "weight_decay={} in each group that has weight decay",
    "beta1": "betas[0]={}" + _NO_CYCLE,
    "beta2": "betas[1]={}",
    "eps": "eps={}",
    "momentum": "momentum={}" + _NO_CYCLE,
}


def launch_text(launch: Fields, settings: Fields) -> str:
    """`launch` comes from a workload or a command; `settings` is a report's `recommended`."""
    writers = {
        "huggingface": _huggingface,
        "lightning": _lightning,
        "command": _command,
        "attached": _attached,
    }
    style = str(launch.get("style"))
    if style not in writers:
        raise StabsearchError(f"Unknown launch style '{style}'. {suggest(style, writers)}")
    return "\n".join(writers[style](launch, settings))


def _huggingface(launch: Fields, settings: Fields) -> list[str]:
    precision = settings["precision"]
    size, count = _split(launch, settings)
    rate = _rate(settings["lr"])
    arguments = {
        "learning_rate": rate,
        "warmup_steps": settings["warmup_steps"],
        "lr_scheduler_type": '"constant_with_warmup"' if launch.get("constant") else None,
        "max_steps": launch.get("job_steps"),
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": count,
        "max_grad_norm": settings.get("max_grad_norm"),
        "bf16": precision == "bf16-mixed",
        "fp16": precision == "fp16-mixed",
        "tf32": True if precision == "tf32" else None,
    }
    options = dict(settings.get("optimizer", {}))
    for name, argument in _TRAINER_OPTIONS.items() if launch.get("trainers_adamw") else ():
        arguments[argument] = options.pop(name, None)
    lines = _params(settings)
    if precision == launch.get("own_precision"):  # the trials left it as it was
        del arguments["bf16"], arguments["fp16"]
    elif precision in _HALF_TYPES:
        lines.append(f"model = model.to(torch.{_HALF_TYPES[precision]})")
    else:
        lines += _widening(launch, precision, "model")
    lines += _call("TrainingArguments", arguments)
    if launch.get("own_optimizer"):
        lines.append(f"# Your own optimizer does not read these: give it lr={rate}.")
    lines += _options(options, "your optimizer")
    if launch.get("own_scheduler"):
        warmup = settings["warmup_steps"]
        lines.append(f"# Your own scheduler does not read these: give it {warmup} warmup steps.")
    return [*lines, *_caveats(launch, settings)]


def _lightning(launch: Fields, settings: Fields) -> list[str]:
    precision = settings["precision"]
    clip = settings.get("max_grad_norm")
    size, count = _split(launch, settings)
    own_batches = launch.get("own_batches")
    named = "32-true" if precision in ("fp32", "tf32") else precision.removeprefix("fp")
    arguments = {
        "precision": f'"{named}"',
        "max_steps": launch.get("job_steps"),
        "max_epochs": _epochs(launch, size, count),
        "accumulate_grad_batches": None if own_batches else count,
        "gradient_clip_val": None if launch.get("own_clipping") else clip,
    }
    lines = _params(settings)
    if precision == "tf32":
        lines.append('torch.set_float32_matmul_precision("high")')
    if precision not in (*_HALF_TYPES, launch.get("own_precision")):
        lines += _widening(launch, precision, "module")
    lines += _call("Trainer", arguments)
    rate = _rate(settings["lr"])
    if launch.get("rate_name") or not launch.get("hard_coded_rate"):
        lines.append(f"# Give the module {launch.get('rate_name') or 'lr'}={rate}.")
    if launch.get("hard_coded_rate"):
        lines.append(f"# Scale each lr in configure_optimizers alike, the highest to {rate}.")
    lines += _options(settings.get("optimizer", {}), "configure_optimizers")
    where = "the factory, as trial.batch_size," if own_batches else "the DataLoader"
    lines.append(
        f"# Give {where} batch_size={size * launch.get('ranks', 1) if own_batches else size}."
    )
    lines += _lightning_warmup(launch, settings)
    if clip and launch.get("own_clipping"):
        lines.append(f"# Clip the gradient norm at {clip} just before each optimizer step.")
    return [*lines, *_caveats(launch, settings)]


def _split(launch: Fields, settings: Fields) -> tuple[int, int]:
    """One rank's micro-batch, and how many it accumulates."""
    own = max(1, settings["batch_size"] // launch.get("ranks", 1))
    return split_batch(own, launch.get("micro_batch_size"))


def _widening(launch: Fields, precision: str, name: str) -> list[str]:
    if not launch.get("half_weights"):
        return []
    if launch.get("frozen_half") and precision.endswith("-mixed"):
        trained = f"filter(lambda weight: weight.requires_grad, {name}.parameters())"
        return [f"for weight in {trained}:", "    weight.data = weight.data.float()"]
    return [f"{name} = {name}.float()"]


def _epochs(launch: Fields, size: int, count: int) -> int | None:
    """What the module read as `trainer.max_epochs`, which its schedule may depend on."""
    batches = groups_in(launch.get("samples") or 0, size, drop_last=bool(launch.get("drop_last")))
    if not (batches and launch.get("job_steps")):
        return None
    return groups_in(launch["job_steps"], groups_in(batches, count))


def _lightning_warmup(launch: Fields, settings: Fields) -> list[str]:
    warmup = settings["warmup_steps"]
    start = settings.get("warmup_start", 0.0)
    if launch.get("own_scheduler"):
        return [f"# Give the module's scheduler {warmup} warmup steps."] if warmup else []
    if warmup < 2:
        return []
    first = f"{start + (1 - start) / warmup:.6g}"
    return [
        '# Warm up: return this from configure_optimizers, with "interval": "step".',
        f"torch.optim.lr_scheduler.LinearLR(optimizer, {first}, total_iters={warmup - 1})",
    ]


def _command(launch: Fields, settings: Fields) -> list[str]:
    lines = [shlex.join(Command(argv=tuple(launch["argv"])).filled(_values(launch, settings)))]
    if settings.get("optimizer"):
        lines.append("# Trials set the optimizer's options from inside, and this command does not.")
    return lines + _options(settings.get("optimizer", {}), "the script's optimizer")


def _attached(launch: Fields, settings: Fields) -> list[str]:
    """The changes to make in the script, for those who launch it themselves."""
    own = launch["own"]
    command = Command(argv=tuple(launch["argv"]))
    lines = [shlex.join(command.filled(_values(launch, settings)))]
    changed = {name for name in own if settings[name] != own[name]} - command.placeholders
    if "lr" in changed:
        scale = settings["lr"] / own["lr"]
        lines.append(
            f"# Multiply each of its learning rates by {float(f'{scale:.3g}'):g}: "
            f"{format_rate(own['lr'])} becomes {_rate(settings['lr'])}."
        )
    if "warmup_steps" in changed:
        instead = f", in place of its {own['warmup_steps']:,}" if own["warmup_steps"] else ""
        lines.append(f"# Warm up linearly for {settings['warmup_steps']:,} steps{instead}.")
    if "precision" in changed:
        lines.append(f"# Train in {settings['precision']}, in place of {own['precision']}.")
    if clip := settings.get("max_grad_norm"):
        lines.append(f"# Clip the gradient norm at {clip}.")
    return lines + _options(settings.get("optimizer", {}), "the script's optimizer")


def _options(options: Fields, where: str) -> list[str]:
    return [
        f"# In {where}, set {_HOW_TO_SET[name].format(value)}." for name, value in options.items()
    ]


def filled_templates(launch: Fields, settings: Fields | None) -> dict[str, str | None]:
    """The files that the command names, by their names in the sweep's folder."""
    return {
        _file_of(template): template.filled(_values(launch, settings)) if settings else None
        for template in launch.get("templates", ())
    }


def _file_of(template: Template) -> str:
    return f"recommended-{template.name}{PurePath(template.filename).suffix}"


def _values(launch: Fields, settings: Fields) -> dict[str, Any]:
    return {
        "trial_dir": "output",
        **{each.name: launch["folder"] / _file_of(each) for each in launch.get("templates", ())},
        **launch.get("values", {}),
        **settings.get("params", {}),
        **{name: value for name, value in settings.items() if name not in NAMED_FIELDS},
    }


def _call(name: str, arguments: Fields) -> list[str]:
    given = [f"    {key}={value}," for key, value in arguments.items() if value is not None]
    return [f"{name}(", *given, "    # and your other arguments, as before", ")"]


def _params(settings: Fields) -> list[str]:
    # repr, so that a line break in a user's text cannot end the comment.
    params = [f"{name}={value!r}" for name, value in settings.get("params", {}).items()]
    return [f"# Build it with {', '.join(params)}."] if params else []


def _caveats(launch: Fields, settings: Fields) -> list[str]:
    lines = []
    own = launch.get("own_max_steps")
    if launch.get("job_steps") and own != launch["job_steps"]:
        yours = f"your {own} steps" if own else "another length"
        lines.append(f"# max_steps is the sweep's job_steps. For {yours}, sweep again with that.")
    ranks = launch.get("ranks", 1)
    devices = _RANKS if ranks > 1 else _ONE_DEVICE
    return [*lines, devices.format(ranks=ranks, batch_size=settings["batch_size"])]


def _rate(lr: float) -> str:
    """Short where that loses nothing: the text must give the very rate that was confirmed."""
    short = format_rate(lr)
    return short if float(short) == lr else repr(lr)
