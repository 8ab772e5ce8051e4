"""Jobs whose curves look odd, and that must not be stopped."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import STEPS, Batch, Job, clothes, sample, stack, supervised, train


def _images() -> Tensor:
    return sample(clothes()[0].tensors)[0].flatten(1)


def _only(data: Batch, classes: list[int]) -> Batch:
    kept = torch.isin(data[1], torch.tensor(classes))
    return data[0][kept], data[1][kept]


def plain() -> Job:
    return supervised("transformer")


def resumed() -> Job:
    job = supervised("mlp_sgd")
    train(job, id, 1000)
    return job


def one_sample_a_batch() -> Job:
    job = supervised("mlp_adam")
    job.batch = lambda step: sample(job.data, 1)
    return job


def memorises() -> Job:
    job = supervised("mlp_adam")
    job.data = sample(job.data, 128)
    return job


def cosine_restarts() -> Job:
    job = supervised("mlp_sgd")
    job.data = sample(job.data, 2000)
    job.rate = lambda step: 1 + math.cos(math.pi * (step % 700) / 700)
    return job


def spikes_recover() -> Job:
    job = supervised("transformer")
    job.rate = lambda step: 12.0 if step > 500 and step % 700 < 5 else 1.0
    return job


def curriculum() -> Job:
    job = supervised("mlp_adam")
    stages = [_only(job.data, [1, 9]), _only(job.data, [0, 1, 5, 8, 9]), job.data]
    job.batch = lambda step: sample(stages[min(2, step // 1000)])
    return job


def unshuffled_sources() -> Job:
    job = supervised("mlp_sgd")
    sources = [_only(job.data, classes) for classes in ([1, 5, 8], [0, 2, 4, 6], [3, 7, 9])]
    job.batch = lambda step: sample(sources[step // 330 % 3])
    return job


def mixup_switched_on() -> Job:
    job = supervised("mlp_adam")

    def loss(step: int) -> Tensor:
        images, labels = job.batch(step)
        share = random.betavariate(2, 2) if step > STEPS // 2 else 1.0
        logits = job.model(share * images + (1 - share) * images.roll(1, 0))
        own, other = F.cross_entropy(logits, labels), F.cross_entropy(logits, labels.roll(1))
        return share * own + (1 - share) * other

    job.loss = loss
    return job


def annealed_kl() -> Job:
    model = nn.ModuleList([stack(nn.ReLU, 196, 96, 32), stack(nn.ReLU, 16, 96, 196)])

    def loss(step: int) -> Tensor:
        images = _images()
        mean, log_variance = model[0](images).chunk(2, 1)
        rebuilt = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return (rebuilt - images).square().sum(1).mean() + 8 * min(1, step / 2000) * kl

    return Job(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-3), loss=loss)


def diffusion() -> Job:
    """One noise level a batch, so the loss swings widely."""
    model = stack(nn.SiLU, 197, 128, 128, 196)

    def loss(step: int) -> Tensor:
        images, angle = _images(), random.uniform(0.05, math.pi / 2)
        noisy = math.cos(angle) * images + math.sin(angle) * torch.randn_like(images)
        guess = model(F.pad(noisy, (0, 1), value=angle))
        return F.mse_loss(guess, images) * min(5.0, math.tan(angle) ** -2)

    return Job(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-3), loss=loss)


def flow_goes_negative() -> Job:
    model = nn.ModuleList(stack(nn.Tanh, 98, 64, 196) for _ in range(2))

    def loss(step: int) -> Tensor:
        images, log_determinant = _images(), torch.zeros(())
        kept, changed = (images + torch.rand_like(images) / 50).view(-1, 98, 2).unbind(2)
        for coupling in model:
            shift, raw = coupling(kept).chunk(2, 1)
            scale = 4 * (raw / 4).tanh()
            kept, changed = (changed - shift) * scale.exp(), kept
            log_determinant = log_determinant + scale.sum(1).mean()
        return (kept.square() + changed.square()).sum(1).mean() / 2 - log_determinant

    return Job(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-3), loss=loss)


def gan() -> Job:
    """Only the generator's loss is given, so nothing says that this is a GAN."""
    maker, critic = stack(nn.LeakyReLU, 16, 96, 196), stack(nn.LeakyReLU, 196, 96, 1)
    critics = torch.optim.Adam(critic.parameters(), 5e-4, betas=(0.5, 0.999))

    def loss(step: int) -> Tensor:
        fakes = maker(torch.randn(64, 16))
        critics.zero_grad()
        (F.softplus(-critic(_images())) + F.softplus(critic(fakes.detach()))).mean().backward()
        critics.step()
        return F.softplus(-critic(fakes)).mean()

    optimizer = torch.optim.Adam(maker.parameters(), 5e-4, betas=(0.5, 0.999))
    return Job(model=maker, optimizer=optimizer, loss=loss)


def _cart_pole(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The next states, and which of them have fallen (Barto, Sutton and Anderson, 1983)."""
    _, speed, angle, spin = states.unbind(1)
    push = (20.0 * actions - 10 + 0.05 * spin.square() * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos().square() / 22)
    after = states + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
    return after, (after[:, 0].abs() > 2.4) | (after[:, 2].abs() > 0.21)


def _starts(count: int) -> Tensor:
    return torch.rand(count, 4) / 10 - 0.05


def q_learning() -> Job:
    """The loss grows with the values, and jumps whenever the target network is renewed."""
    model, states = stack(nn.ReLU, 4, 64, 64, 2), _starts(8)
    target, memory = copy.deepcopy(model), torch.zeros(8 * STEPS, 10)

    def loss(step: int) -> Tensor:
        with torch.no_grad():
            explores = torch.rand(8) < max(0.05, 1 - step / 1000)
            actions = torch.where(explores, torch.randint(2, (8,)), model(states).argmax(1))
            after, fell = _cart_pole(states, actions)
            memory[8 * step - 8 : 8 * step] = torch.column_stack([states, after, actions, fell])
            states.copy_(torch.where(fell[:, None], _starts(8), after))
            if step % 40 == 0:
                target.load_state_dict(model.state_dict())
            before, after, action, fell = memory[torch.randint(8 * step, (64,))].split(
                [4, 4, 1, 1], 1
            )
            wanted = 1 + 0.99 * (1 - fell) * target(after).amax(1, keepdim=True)
        return F.mse_loss(model(before).gather(1, action.long()), wanted)

    return Job(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-3), loss=loss)


def actor_critic() -> Job:
    model, states = stack(nn.Tanh, 4, 64, 3), [_starts(32)]

    def loss(step: int) -> Tensor:
        output = model(states[0])
        policy = torch.distributions.Categorical(logits=output[:, :2])
        actions = policy.sample()
        after, fell = _cart_pole(states[0], actions)
        advantage = 1 + 0.98 * ~fell * model(after)[:, 2].detach() - output[:, 2]
        states[0] = torch.where(fell[:, None], _starts(32), after)
        return (advantage.square() / 2 - policy.log_prob(actions) * advantage.detach()).mean()

    return Job(model=model, optimizer=torch.optim.Adam(model.parameters(), 3e-3), loss=loss)


ODD = (
    *(plain, resumed, one_sample_a_batch, memorises, cosine_restarts, spikes_recover),
    *(curriculum, unshuffled_sources, mixup_switched_on, annealed_kl, diffusion),
    *(flow_goes_negative, gan, q_learning, actor_critic),
)
