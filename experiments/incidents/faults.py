"""One small workload for each kind of failure, and for each thing that only looks like one.

The tests diagnose them, and the benchmark sets the answers beside anomaly mode's.
"""

import copy
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import stabsearch as ss

SAMPLES = 512
BAD_INDEX = 17


@ss.cached
def _points(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(count, 8)
    return inputs, (inputs @ torch.randn(8, 4)).argmax(1)


def points(count: int = SAMPLES) -> tuple[torch.Tensor, torch.Tensor]:
    return copy.deepcopy(_points(count))


def mlp(*first: nn.Module) -> nn.Sequential:
    return nn.Sequential(*first, nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


def cross_entropy(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def workload(model: nn.Module, *fields: torch.Tensor, **more: object) -> ss.Workload:
    more.setdefault("loss", cross_entropy)
    return ss.Workload(model=model, data=TensorDataset(*(fields or points())), **more)


def healthy(trial: ss.TrialContext) -> ss.Workload:
    return workload(mlp())


def steep_regression(trial: ss.TrialContext) -> ss.Workload:
    """Least squares diverges above 2 / curvature, whatever the warmup."""
    model, (inputs, _) = nn.Linear(8, 1), points()
    return workload(
        model,
        inputs,
        inputs.sum(1, keepdim=True),
        loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )


class Amplified(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.wide, self.norm, self.out = nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 4)
        self.wide.weight.data *= gain

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.out(self.norm(self.wide(inputs)))


def large_activations(trial: ss.TrialContext, *, gain: float = 1e5) -> ss.Workload:
    return workload(Amplified(gain))


def overflowing_gradient(trial: ss.TrialContext) -> ss.Workload:
    """Finite in fp32 and bf16, but past fp16's range at any loss scale."""

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return 1e12 * cross_entropy(model, batch)

    return workload(mlp(), loss=loss)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.out = nn.Linear(1, 16), nn.Linear(16, 4)
        self.positions = nn.Parameter(torch.randn(8, 16))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.norm = nn.LayerNorm(16)

    def forward(self, inputs: torch.Tensor, padding: torch.Tensor | None = None) -> torch.Tensor:
        tokens = self.embed(inputs.unsqueeze(-1)) * self.positions
        mixed = self.attention(tokens, tokens, tokens, key_padding_mask=padding)[0]
        return self.out(self.norm(mixed).mean(1))


def attention(trial: ss.TrialContext) -> ss.Workload:
    return workload(Attention())


def padded_attention(trial: ss.TrialContext, *, all_padding: bool = True) -> ss.Workload:
    padding = torch.zeros(SAMPLES, 8)
    padding[:, -1] = float("-inf")
    if all_padding:
        padding[BAD_INDEX] = float("-inf")

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch[0], batch[2]), batch[1])

    return workload(Attention(), *points(), padding, loss=loss)


def nan_pixel(trial: ss.TrialContext, *, count: int = SAMPLES, value: str = "nan") -> ss.Workload:
    inputs, labels = points(count)
    inputs[BAD_INDEX, 3] = float(value)
    return workload(mlp(), inputs, labels)


def extreme_pixel(trial: ss.TrialContext) -> ss.Workload:
    work = steep_regression(trial)
    work.data.tensors[0][BAD_INDEX, 3] = 1e6
    return work


def silent_clip(trial: ss.TrialContext) -> ss.Workload:
    inputs, labels = points()
    inputs[BAD_INDEX] = 0

    def collate(samples: list) -> dict[str, torch.Tensor]:
        audio, words = map(torch.stack, zip(*samples, strict=True))
        return {"audio": audio / audio.abs().amax(1, keepdim=True), "words": words}

    def loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch["audio"]), batch["words"])

    return workload(mlp(), inputs, labels, collate=collate, loss=loss)


def zero_width_box(trial: ss.TrialContext) -> ss.Workload:
    inputs, _ = points()
    widths = inputs[:, :4].exp()
    widths[BAD_INDEX, 0] = 0

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.smooth_l1_loss(model(batch[0]), batch[1].log())

    return workload(mlp(), inputs, widths, loss=loss)


def short_ctc_input(trial: ss.TrialContext) -> ss.Workload:
    inputs, labels = points()
    frames = torch.full((SAMPLES,), 6)
    frames[BAD_INDEX] = 1

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        log_probs = model(batch[0]).unflatten(1, (6, 9)).log_softmax(-1).transpose(0, 1)
        targets = torch.stack([batch[1] + 1, batch[1] + 5], dim=1)
        return F.ctc_loss(log_probs, targets, batch[2], torch.full_like(batch[2], 2))

    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 54))
    return workload(model, inputs, labels, frames, loss=loss)


def truncated_labels(trial: ss.TrialContext) -> ss.Workload:
    inputs, labels = points(32)
    labels[BAD_INDEX] = -100
    return workload(mlp(), inputs, labels)


def lone_last_sample(trial: ss.TrialContext, *, count: int = 129) -> ss.Workload:
    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        standardised = batch[0] / batch[0].std(0)
        return F.cross_entropy(model(standardised), batch[1])

    return workload(mlp(), *points(count), loss=loss)


def log_of_zero(trial: ss.TrialContext) -> ss.Workload:
    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        probabilities = (300 * model(batch[0])).softmax(1)
        return -probabilities.gather(1, batch[1].unsqueeze(1)).log().mean()

    return workload(mlp(), loss=loss)


def sqrt_at_zero(trial: ss.TrialContext) -> ss.Workload:
    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        outputs = model(batch[0])
        distances = (outputs[:, None] - outputs[None]).square().sum(-1).sqrt()
        return F.cross_entropy(outputs, batch[1]) + 0.01 * distances.mean()

    return workload(mlp(), loss=loss)


def spoilt_statistics(trial: ss.TrialContext) -> ss.Workload:
    inputs, labels = points()
    inputs[BAD_INDEX, 3] = 1e25
    return workload(mlp(nn.BatchNorm1d(8)), inputs, labels)


def bad_checkpoint(trial: ss.TrialContext) -> ss.Workload:
    model = mlp()
    model[2].bias.data[1] = float("nan")
    return workload(model)


def damaged_moments(trial: ss.TrialContext) -> ss.Workload:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.lr)
    for weight in model.parameters():
        moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": -torch.ones_like(weight)}
        optimizer.state[weight] = {"step": torch.tensor(500.0), **moments}
    return workload(model, optimizer=optimizer)


def stray_randomness(trial: ss.TrialContext) -> ss.Workload:
    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        glitch = float("nan") if os.urandom(1)[0] < 12 else 1.0
        return cross_entropy(model, batch) * glitch

    return workload(mlp(), loss=loss)


def timed_fault(trial: ss.TrialContext, *, at_step: int = 12) -> ss.Workload:
    """None of the known kinds: something in the loss goes wrong at a fixed step."""
    model, steps = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.lr)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return cross_entropy(model, batch) * (float("nan") if len(steps) + 1 == at_step else 1.0)

    return workload(model, loss=loss, optimizer=optimizer)


def negative_loss(trial: ss.TrialContext) -> ss.Workload:
    return workload(mlp(), loss=lambda model, batch: cross_entropy(model, batch) - 50)


@ss.cached
def _converged() -> nn.Module:
    model, (inputs, labels) = mlp(), points()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(400):
        optimizer.zero_grad()
        cross_entropy(model, [inputs, labels]).backward()
        optimizer.step()
    return model


def converged_checkpoint(trial: ss.TrialContext) -> ss.Workload:
    return workload(copy.deepcopy(_converged()))


def noisy_loss(trial: ss.TrialContext) -> ss.Workload:
    """Denoising, with one noise level for each batch: the loss swings tenfold between steps."""

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        noise, level = torch.randn_like(batch[0]), torch.rand(())
        noisy = (1 - level).sqrt() * batch[0] + level.sqrt() * noise
        return F.mse_loss(model(noisy), noise[:, :4]) / (level + 0.1)

    return workload(mlp(), loss=loss)


def gan(trial: ss.TrialContext) -> ss.Workload:
    generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))
    critic = nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    optimizers = [torch.optim.Adam(net.parameters(), lr=trial.lr) for net in (generator, critic)]

    def step(ctx, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:  # noqa: ANN001
        with ctx.autocast():
            fake = generator(torch.randn(len(batch[0]), 4))
            scores = torch.cat([critic(fake.detach()), -critic(batch[0])])
            critic_loss = 2 * F.softplus(scores).mean()
        ctx.backward(critic_loss, optimizers[1])
        ctx.update(optimizers[1])
        with ctx.autocast():
            generator_loss = F.softplus(-critic(fake)).mean()
        ctx.backward(generator_loss, optimizers[0])
        ctx.update(optimizers[0])
        return {"loss": generator_loss, "critic": critic_loss}

    return workload(nn.ModuleList([generator, critic]), loss=None, step=step, optimizer=optimizers)


def masked_missing_values(trial: ss.TrialContext) -> ss.Workload:
    inputs, labels = points()
    inputs[::3, 0] = float("nan")

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch[0].nan_to_num()), batch[1])

    return workload(mlp(), inputs, labels, loss=loss)


def early_spike(trial: ss.TrialContext) -> ss.Workload:
    """Adam's first steps throw a wide regression far off, and it comes back."""
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))
    inputs, _ = points()
    return workload(
        model,
        inputs,
        inputs[:, :1],
        loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        optimizer=torch.optim.Adam(model.parameters(), lr=trial.lr, betas=(0.7, 0.999)),
    )
