"""Ready batches of any layout are counted and cut by sample, or refused."""

import itertools
from dataclasses import replace

import inline
import pytest
import torch
from inline import spec_of
from torch import nn
from torch.utils.data import DataLoader

import stabsearch as ss
from stabsearch.core.trial import Kind
from stabsearch.runners.factory.dry_run import run_dry

# Every value of a sample is its number, so a loss can tell which samples it was given.
SAMPLES = [torch.full((5,), float(number)) for number in range(100)]


def images(samples):
    """Of different sizes, as a detector takes them."""
    return [each[:3, None, None].expand(3, 4 + int(each[0]) % 3, 6) for each in samples]


def time_major(samples, length=5):
    return torch.stack(samples)[:, 0].expand(length, -1)


def labels(samples):
    return torch.stack(samples)[:, 0].long()


def numbers(values):
    return [int(each.flatten()[0]) for each in values]


# How to collate, and how to read each field's samples back.
FORMS = {
    "images": (images, lambda batch: [numbers(batch)]),
    "images and labels": (
        lambda s: (images(s), labels(s)),
        lambda batch: [numbers(batch[0]), numbers(batch[1])],
    ),
    "images and targets": (
        lambda s: (tuple(images(s)), tuple({"boxes": each[None, :4]} for each in s)),
        lambda batch: [numbers(batch[0]), numbers(each["boxes"] for each in batch[1])],
    ),
    "many fields": (lambda s: [torch.stack(s)] * 10, lambda batch: list(map(numbers, batch))),
    "records": (
        lambda s: [{"image": each} for each in images(s)],
        lambda batch: [numbers(each["image"] for each in batch)],
    ),
    "time-major and labels": (
        lambda s: (time_major(s), labels(s)),
        lambda batch: [numbers(batch[0].T), numbers(batch[1])],
    ),
    "time-major and a mask": (
        lambda s: {"source": time_major(s, 7), "padding": torch.stack(s), "shared": torch.eye(9)},
        lambda batch: [numbers(batch["source"].T), numbers(batch["padding"])],
    ),
    "as long as a micro-batch": (
        lambda s: (time_major(s, 8), labels(s)),
        lambda batch: [numbers(batch[0].T), numbers(batch[1])],
    ),
}
TOKENS = lambda s: (time_major(s), time_major(s)), lambda batch: [numbers(batch[0].T)]
SQUARE = lambda s: time_major(s, 32), lambda batch: [numbers(batch.T)]


def listed(collate, size):
    return list(DataLoader(SAMPLES, size, collate_fn=collate))


def after_dry_run(batches, read=lambda batch: [], model=None, steps=4, **fields):
    """The result, and the samples of each training pass."""
    passes = []

    def loss(model, batch):
        first, *others = read(batch) or [[]]
        assert all(each == first for each in others)
        if model.training:
            passes.append(first)
        return next(model.parameters()).square().sum()

    def build(trial):
        return ss.Workload(model=(model or nn.Linear)(2, 2), batches=batches, loss=loss, **fields)

    spec = replace(spec_of(steps=steps), kind=Kind.PREFLIGHT, validation=(4, 32))
    return run_dry(build, spec, torch.device("cpu"), id), passes


def assert_cut_by_sample(result, passes):
    assert result.outcome == "stable", result.detail
    assert result.dry_run.batch_size == 32
    assert passes[:13] == [list(range(at, min(at + 8, 100))) for at in range(0, 100, 8)]


@pytest.mark.parametrize("is_loader", [True, False])
@pytest.mark.parametrize("size", [32, 8], ids=["cut", "gathered"])
@pytest.mark.parametrize(("collate", "read"), FORMS.values(), ids=FORMS)
def test_each_pass_gets_its_own_samples(collate, read, size, is_loader):
    loader = DataLoader(SAMPLES, size, collate_fn=collate)
    result, passes = after_dry_run(loader if is_loader else list(loader), read, micro_batch_size=8)
    assert_cut_by_sample(result, passes)
    assert len(passes) == (13 if size == 32 else 16)


@pytest.mark.parametrize(("collate", "read"), [*FORMS.values(), TOKENS], ids=[*FORMS, "tokens"])
def test_whole_and_held_out_batches_are_counted_by_sample(collate, read):
    held_out = DataLoader(SAMPLES, 20, collate_fn=collate)
    result, _ = after_dry_run(listed(collate, 32), read, validation=held_out)
    seen = result.dry_run
    assert (seen.batch_size, seen.held_out_unit, seen.data_size) == (32, 20, 4 * 32)


@pytest.mark.parametrize(("collate", "read"), [TOKENS, SQUARE], ids=["tokens", "square"])
def test_shapes_that_leave_it_open_are_refused_unless_something_else_tells(collate, read):
    refused, passes = after_dry_run(listed(collate, 32), read, micro_batch_size=8)
    assert (refused.outcome, passes) == ("error", [])
    assert "batch_dim" in refused.detail
    assert_cut_by_sample(*after_dry_run(listed(collate, 32), read, micro_batch_size=8, batch_dim=1))
    loader = DataLoader(SAMPLES, 32, collate_fn=collate)
    assert_cut_by_sample(*after_dry_run(loader, read, micro_batch_size=8))


def test_a_time_major_layer_tells_or_casts_doubt():
    collate, read = TOKENS
    assert_cut_by_sample(*after_dry_run(listed(collate, 32), read, nn.GRU, micro_batch_size=8))
    refused, _ = after_dry_run(listed(collate, 20), read, nn.GRU)
    assert "batch_dim" in refused.detail


@pytest.mark.parametrize(
    "extra", [lambda s: torch.cat(s), lambda s: object()], ids=["joined", "opaque"]
)
def test_a_field_that_cannot_be_cut_is_refused(extra):
    result, _ = after_dry_run(listed(lambda s: (labels(s), extra(s)), 32), micro_batch_size=8)
    assert (result.outcome, result.crashed) == ("error", False)
    assert "batch[1]" in result.detail


def test_a_few_images_in_a_list_are_samples_and_a_few_other_tensors_are_fields():
    for collate, size, count in [(images, 2, 16), (lambda s: [torch.stack(s)] * 2, 32, 16)]:
        result, passes = after_dry_run(listed(collate, size), steps=1, micro_batch_size=2)
        assert (result.dry_run.batch_size, len(passes)) == (32, count)


def test_a_loaders_item_may_be_a_whole_batch():
    loader = DataLoader(listed(labels, 32), 1, collate_fn=lambda items: items[0])
    assert_cut_by_sample(*after_dry_run(loader, lambda batch: [numbers(batch)], micro_batch_size=8))


def test_micro_batches_are_gathered_into_the_batch_size_or_refused():
    result, passes = after_dry_run(listed(labels, 4), steps=1, micro_batch_size=8)
    assert (result.dry_run.batch_size, len(passes)) == (32, 8)
    refused, _ = after_dry_run(listed(labels, 7), micro_batch_size=7)
    assert "not a multiple" in refused.detail


@pytest.mark.slow
def test_a_sequence_as_long_as_batch_size_is_not_taken_for_a_fixed_batchs_size(tmp_path):
    def build(trial):
        batches = (torch.randn(16, 32) for _ in itertools.count())
        loss = lambda model, batch: (model(batch) - batch).square().mean()  # noqa: E731
        return ss.Workload(model=nn.Linear(32, 32), batches=batches, loss=loss)

    result = inline.check(build, tmp_path, baseline={"lr": 0.01}, confirm=False, scan=False)
    assert result.baseline.settings["batch_size"] == 16
