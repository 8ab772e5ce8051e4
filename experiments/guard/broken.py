"""Ways to break a job that was learning. Each begins at step `AT`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import Batch, Supervised, train

AT = 1537


def nan_batch(job: Supervised, at: int = AT) -> None:
    plain = job.loss
    job.loss = lambda step: plain(step) * (math.nan if step == at else 1)


def loud_batch(job: Supervised, at: int = AT) -> None:
    """Images that were not scaled. Text has no scale, so there the loss is not averaged."""
    plain = job.batch

    def loss(step: int) -> Tensor:
        inputs, targets = plain(step)
        if step != at:
            return job.loss_on(inputs, targets)
        if inputs.is_floating_point():
            return job.loss_on(inputs * 255, targets)
        return job.loss_on(inputs, targets) * targets.numel()

    job.loss = loss


def rate_jumps(job: Supervised) -> None:
    job.rate = lambda step: 100.0 if step >= AT else 1.0


def rate_creeps_up(job: Supervised) -> None:
    job.rate = lambda step: 2 ** (max(0, step - AT) / 150)


def rate_turns_negative(job: Supervised) -> None:
    job.rate = lambda step: min(1.0, (AT - step) / 1000)


def labels_out_of_order(job: Supervised) -> None:
    plain = job.batch

    def batch(step: int) -> Batch:
        inputs, targets = plain(step)
        return inputs, targets.roll(int(step >= AT), 0)

    job.batch = batch


def inputs_go_blank(job: Supervised) -> None:
    plain = job.batch

    def batch(step: int) -> Batch:
        inputs, targets = plain(step)
        return inputs * (step < AT), targets

    job.batch = batch


def a_layer_dies(job: Supervised) -> None:
    """The last hidden layer: its units fall silent, or its norm's gain is lost."""
    *_, hidden, _ = (each for each in job.model.modules() if list(each.parameters(False)))
    plain = job.loss

    def loss(step: int) -> Tensor:
        if step >= AT and isinstance(hidden, nn.LayerNorm):
            hidden.weight.data.zero_()
        elif step == AT:
            hidden.bias.data -= 1000
        return plain(step)

    job.loss = loss


def all_labels_masked(job: Supervised) -> None:
    plain = job.loss
    job.loss = lambda step: plain(step) * (step < AT)


def weight_decay_slips(job: Supervised) -> None:
    plain, (group,) = job.loss, job.optimizer.param_groups

    def loss(step: int) -> Tensor:
        group["weight_decay"] = 30.0 if step >= AT else group["weight_decay"]
        return plain(step)

    job.loss = loss


def loss_has_no_floor(job: Supervised) -> None:
    """A second term joins in, whose masks are 255 where they should be 1."""
    plain = job.loss

    def loss(step: int) -> Tensor:
        if step < AT:
            return plain(step)
        logits = job.model(job.batch(step)[0])
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 255.0))

    job.loss = loss


def resumed_then_wrecked(job: Supervised) -> None:
    """The guard never sees this job's first steps."""
    train(job, id, 1000)
    job.rate = lambda step: 300.0 if step >= AT else 1.0


FAULTS = (
    *(nan_batch, loud_batch, rate_jumps, rate_creeps_up, rate_turns_negative),
    *(labels_out_of_order, inputs_go_blank, a_layer_dies, all_labels_masked),
    *(weight_decay_slips, loss_has_no_floor, resumed_then_wrecked),
)
