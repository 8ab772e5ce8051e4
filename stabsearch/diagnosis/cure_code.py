"""For each cure, the lines that would apply its value in a training loop of one's own."""

from stabsearch.core.settings import format_rate
from stabsearch.core.stretches import stretches_in


def lr(rate: float) -> str:
    return f"# Set lr to {format_rate(rate)}, after loading any checkpoint, and keep the schedule."


def max_grad_norm(norm: float) -> str:
    return f"torch.nn.utils.clip_grad_norm_(model.parameters(), {norm})  # before each update"


def skip_steps(text: str) -> str:
    tests = [f"{each[0]} <= step <= {each[-1]}" for each in stretches_in(text)]
    return (
        "# The first step from here is step 1. Draw the batch and step the schedule as usual.\n"
        f"if {' or '.join(tests)}:\n"
        "    continue"
    )


def skip_spikes(factor: float) -> str:
    return (
        "norms, skips = collections.deque(maxlen=100), 0  # once; the rest before any clipping\n"
        "norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf))\n"
        f"usual = norm < ({factor:g} * statistics.median(norms) if len(norms) > 4 else math.inf)\n"
        "skips = 0 if usual else skips + 1\n"
        'assert skips <= 100, "every step is being skipped"\n'
        "if usual:\n"
        "    norms.append(norm)\n"
        "    optimizer.step()  # otherwise put back any BatchNorm statistics"
    )


def _scaled_update(factor: str) -> str:
    return (
        'rates = [group["lr"] for group in optimizer.param_groups]  # in place of the update\n'
        "for group in optimizer.param_groups:\n"
        f'    group["lr"] *= {factor}\n'
        "optimizer.step()\n"
        "for group, rate in zip(optimizer.param_groups, rates):\n"
        '    group["lr"] = rate'
    )


def new_warmup(text: str) -> str:
    (steps,) = stretches_in(text)
    share = f"(step - {steps[0] - 1}) / {len(steps)}"
    return _scaled_update(f"{share} if {steps[0]} <= step <= {steps[-1]} else 1  # from step 1")


def reset_optimizer(warmup: int) -> str:
    lines = "optimizer.state.clear()  # once, after loading the checkpoint"
    return lines if warmup == 1 else f"{lines}\n{new_warmup(f'1-{warmup}')}"


def precision(name: str) -> str:
    if name != "bf16-mixed":
        return f"# Train in {name}."
    return "with torch.autocast(device.type, dtype=torch.bfloat16):  # it needs no GradScaler"


def fp32_module(name: str) -> str:
    return (
        f"module = model.get_submodule({name!r})\n"
        "forward = torch.autocast(device.type, enabled=False)(module.forward)\n"
        "module.forward = lambda x, *rest, **named: forward(x.float(), *rest, **named)"
    )


def max_lr(cap: float) -> str:
    return _scaled_update(f"{cap:g} / max(*rates, {cap:g})")


def clip_update(limit: float) -> str:
    return (
        "before = {p: p.detach().clone() for p in optimizer.state}\n"
        "optimizer.step()\n"
        "for p, old in before.items():\n"
        '    v = optimizer.state[p]["exp_avg_sq"] / (1 - beta2 ** optimizer.state[p]["step"])\n'
        "    rms = (p.grad.square() / v.clamp_min(eps**2)).mean().sqrt()\n"
        f"    p.data.lerp_(old, 1 - min(1.0, {limit:g} / float(rms)))"
    )


def weight_decay(decay: float) -> str:
    return (
        "for group in optimizer.param_groups:  # before each update\n"
        '    for p in filter(lambda p: p.dim() > 1, group["params"]):\n'
        f'        p.data.mul_(1 - group["lr"] * {decay:g})'
    )
