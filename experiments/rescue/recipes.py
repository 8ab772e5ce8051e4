"""The eight open jobs. Each function builds one with its fault, or without it if `clean`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from corpus import Pairs, clothes, fortunes
from networks import DampedNet, GatedNet, LanguageModel, convnet, mlp
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer, RMSprop

STEPS = 2000


def cosine(step: int) -> float:
    return min(step / 100, (1 + math.cos(math.pi * step / STEPS)) / 2)


def plateau(step: int, warmup: int = 100) -> float:
    """A linear warmup, a constant rate, and a linear decay over the last 500 steps."""
    return min(step / warmup, 1, (STEPS + 1 - step) / 500)


@dataclass
class Recipe:
    model: nn.Module
    optimizer: Optimizer
    data: tuple[Pairs, Pairs]
    batch_size: int = 64
    schedule: Callable[[int], float] = cosine
    fp16: bool = False
    restores_optimizer: bool = True
    before_step: Callable[[int], object] = lambda step: None
    # What the loader makes of the inputs at a step, and the writer of the optimizer's state.
    load: Callable[[int, Tensor], Tensor] = lambda step, inputs: inputs
    store: Callable[[dict], dict] = lambda state: state


def nan_batch(clean: bool) -> Recipe:
    """One NaN pixel reaches the weights, and BatchNorm's statistics even with no update."""

    def load(step: int, images: Tensor) -> Tensor:
        if step == 1230 and not clean:
            images[17, 0, 5, 9] = math.nan
        return images

    model = convnet()
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    return Recipe(model, optimizer, clothes(), load=load)


def loud_shard(clean: bool) -> Recipe:
    """Twenty batches in a row are scaled 30 times too large."""

    def load(step: int, images: Tensor) -> Tensor:
        return images * 30 if 1300 <= step < 1320 and not clean else images

    model = mlp(196, 128, 128, 10)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return Recipe(model, optimizer, clothes(), batch_size=128, load=load)


def schedule_restart(clean: bool) -> Recipe:
    """The schedule starts again at step 1,200, and warms up to 20 times its first peak."""

    def schedule(step: int) -> float:
        if clean or step <= 1200:
            return cosine(step)
        return max(cosine(step), 20 * cosine(round((step - 1200) * STEPS / 800)))

    model = mlp(196, 128, 128, 128, 10)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return Recipe(model, optimizer, clothes(), batch_size=128, schedule=schedule)


def attention_growth(clean: bool) -> Recipe:
    """From step 1,150 the rate climbs to 20 times its plateau, and the attention's logits grow."""

    def schedule(step: int) -> float:
        climb = 0 if clean else min(max((step - 1150) / 200, 0), 1)
        return plateau(step) * (1 + 19 * climb)

    model = LanguageModel()
    optimizer = AdamW(model.parameters(), 0.01, betas=(0.9, 0.95), weight_decay=0.0)
    return Recipe(model, optimizer, fortunes(), batch_size=16, schedule=schedule)


def fp16_overflow(clean: bool) -> Recipe:
    """With no weight decay, a gated unit's output grows until it passes 65,504."""

    def one_cycle(step: int) -> float:
        return min(step / 1400, (STEPS + 1 - step) / 600)

    model = GatedNet()
    optimizer = AdamW(model.parameters(), 0.025, betas=(0.9, 0.95), weight_decay=0.0)
    return Recipe(model, optimizer, clothes(), batch_size=128, schedule=one_cycle, fp16=not clean)


def pause(module: nn.Module, steps: range) -> Callable[[int], object]:
    """Freeze a module for some steps, during which its optimizer state lies unused."""
    return lambda step: module.requires_grad_(step not in steps)


def damaged_state(clean: bool) -> Recipe:
    """A frozen layer's first moment is saved 65,536 times too large, and used at step 1,180."""

    def store(state: dict) -> dict:
        if not clean:
            state["state"][0]["exp_avg"] *= 65536
        return state

    model = mlp(196, 128, 128, 10)
    optimizer = AdamW(model.parameters(), 3e-3)
    before_step = pause(model[1], range(900, 1180))
    return Recipe(model, optimizer, clothes(), batch_size=128, before_step=before_step, store=store)


def lost_state(clean: bool) -> Recipe:
    """Only the weights are restored. RMSprop has no bias correction, so when the frozen body
    trains again at step 1,260, its first updates are some 30 times too large."""
    model = mlp(196, 96, 96, 96, 96, 10)
    optimizer = RMSprop(model.parameters(), 1e-3, alpha=0.999, momentum=0.9)
    before_step = pause(model[:-1], range(900, 1260))
    return Recipe(
        model,
        optimizer,
        clothes(),
        batch_size=256,
        schedule=lambda step: plateau(step, 500),
        before_step=before_step,
        restores_optimizer=clean,
    )


def stale_moment(clean: bool) -> Recipe:
    """The body's gradients grow a thousandfold at step 1,250. At a beta2 of 0.9999 the second
    moment lags far behind them, and the updates are too large. The clean job has 0.95."""
    model = DampedNet()

    def before_step(step: int) -> None:
        model.damping = 1e-3 if step < 1250 else 1.0

    optimizer = AdamW(model.parameters(), 0.012, betas=(0.9, 0.95 if clean else 0.9999))
    return Recipe(
        model, optimizer, clothes(), batch_size=128, schedule=plateau, before_step=before_step
    )


RECIPES = {
    build.__name__: build
    for build in (
        nan_batch,
        loud_shard,
        schedule_restart,
        attention_growth,
        fp16_overflow,
        damaged_state,
        lost_state,
        stale_moment,
    )
}
