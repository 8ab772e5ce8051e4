"""More jobs: slow slides and partial damage, and intended changes that resemble them."""

import math

import torch
import torch.nn.functional as F
from broken import AT
from torch import Tensor, nn
from training import STEPS, Batch, Job, Supervised, sample, supervised, train


def _ramp(step: int, steps: int = 1000) -> float:
    return min(1.0, max(0, step - AT) / steps)


def _shuffled(targets: Tensor, share: float) -> Tensor:
    rows = torch.rand(len(targets)) < share
    mixed = targets.clone()
    mixed[rows] = targets.roll(1, 0)[rows]
    return mixed


def rate_slides_up(job: Supervised) -> None:
    job.rate = lambda step: 200 ** _ramp(step, 1200)


def units_die_one_by_one(job: Supervised) -> None:
    """Those of the last hidden layer."""
    *_, hidden, _ = (each for each in job.model.modules() if list(each.parameters(False)))
    plain = job.loss

    def loss(step: int) -> Tensor:
        dead = int(_ramp(step) * len(hidden.bias))
        if isinstance(hidden, nn.LayerNorm):
            hidden.weight.data[:dead] = 0
        else:
            hidden.bias.data[:dead] = -1000
        return plain(step)

    job.loss = loss


def labels_decay(job: Supervised) -> None:
    plain = job.batch

    def batch(step: int) -> Batch:
        inputs, targets = plain(step)
        return inputs, _shuffled(targets, _ramp(step))

    job.batch = batch


def half_of_the_labels_slip(job: Supervised) -> None:
    plain = job.batch

    def batch(step: int) -> Batch:
        inputs, targets = plain(step)
        return inputs, _shuffled(targets, 0.5 if step >= AT else 0.0)

    job.batch = batch


def weights_get_noisy(job: Supervised) -> None:
    plain = job.loss

    def loss(step: int) -> Tensor:
        for weight in job.model.parameters():
            weight.data += 0.03 * _ramp(step) * torch.randn_like(weight)
        return plain(step)

    job.loss = loss


def gradients_pile_up(job: Supervised) -> None:
    """They are no longer cleared."""
    plain, clear = job.loss, job.optimizer.zero_grad

    def loss(step: int) -> Tensor:
        job.optimizer.zero_grad = clear if step < AT else lambda: None
        return plain(step)

    job.loss = loss


def smoothing_switched_on() -> Job:
    job = supervised("mlp_adam")

    def loss(step: int) -> Tensor:
        images, labels = job.batch(step)
        return F.cross_entropy(job.model(images), labels, label_smoothing=0.1 if step > AT else 0)

    job.loss = loss
    return job


def augmentation_grows() -> Job:
    job = supervised("mlp_sgd")

    def batch(step: int) -> Batch:
        images, labels = sample(job.data)
        return images + 1.5 * _ramp(step) * torch.randn_like(images), labels

    job.batch = batch
    return job


def new_domain() -> Job:
    """The pixels come in another order, and are noisier."""
    job, order = supervised("mlp_adam"), torch.randperm(196)

    def batch(step: int) -> Batch:
        images, labels = sample(job.data)
        if step >= AT:
            images = images.flatten(1)[:, order] + torch.randn(len(images), 196)
        return images, labels

    job.batch = batch
    return job


def penalty_switched_on() -> Job:
    job = supervised("autoencoder")
    plain = job.loss

    def loss(step: int) -> Tensor:
        penalty = sum(weight.square().sum() for weight in job.model.parameters())
        return plain(step) + (2e-4 if step >= AT else 0) * penalty

    job.loss = loss
    return job


def pruned_by_degrees() -> Job:
    job = supervised("mlp_adam")
    plain, weights = job.loss, [each for each in job.model.parameters() if each.dim() > 1]
    masks = [torch.ones_like(each) for each in weights]

    def loss(step: int) -> Tensor:
        for weight, mask in zip(weights, masks, strict=True):
            if step > AT and step % 50 == 0:
                mask.copy_(weight.abs() > weight.abs().quantile(0.9 * _ramp(step)))
            weight.data *= mask
        return plain(step)

    job.loss = loss
    return job


def warmed_up_again() -> Job:
    """A model that had been cooled down goes on training."""
    job = supervised("mlp_adam")
    job.rate = lambda step: 2 * (1 - step / 2000)
    train(job, id, 1990)
    job.optimizer.param_groups[0]["lr"] = 8e-3
    job.rate = lambda step: min(1, step / 600) * (1 + math.cos(math.pi * step / STEPS)) / 2
    return job


FAULTS = (
    *(rate_slides_up, units_die_one_by_one, labels_decay),
    *(half_of_the_labels_slip, weights_get_noisy, gradients_pile_up),
)
ODD = (
    *(smoothing_switched_on, augmentation_grows, new_domain),
    *(penalty_switched_on, pruned_by_degrees, warmed_up_again),
)
