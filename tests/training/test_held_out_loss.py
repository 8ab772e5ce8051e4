from dataclasses import replace

import pytest
import torch
from inline import faults, spec_of
from torch.utils.data import DataLoader, TensorDataset

import stabsearch as ss
from stabsearch.runners.factory.loop import run_trial

inputs, labels = (part[:100] for part in faults.points(700))
HELD_OUT = TensorDataset(inputs, labels)


def run(batches=10, seed=0, **fields):
    model = []

    def build(trial):
        model.append(faults.mlp(torch.nn.Dropout(0.3)))
        return faults.workload(model[-1], **fields)

    spec = replace(spec_of(seed=seed), validation=(batches, 32))
    return run_trial(build, spec, torch.device("cpu")), model[0]


@pytest.mark.parametrize("validation", [HELD_OUT, list(HELD_OUT), DataLoader(HELD_OUT, 7)])
def test_it_is_the_mean_over_the_samples_in_evaluation_mode(validation):
    result, model = run(validation=validation)
    expected = faults.cross_entropy(model.eval(), [inputs, labels]).item()
    assert result.held_out_loss == pytest.approx(expected, rel=1e-5)


def test_evaluate_replaces_the_loss():
    def error_rate(model, batch):
        return (model(batch[0]).argmax(1) != batch[1]).float().mean()

    result, model = run(validation=HELD_OUT, evaluate=error_rate)
    assert result.held_out_loss == pytest.approx(error_rate(model.eval(), [inputs, labels]).item())


def test_it_leaves_training_as_it_was():
    assert run(validation=HELD_OUT)[0].curves["loss"] == run()[0].curves["loss"]


@pytest.mark.parametrize("wrap", [list, lambda data: DataLoader(data, 32)])
def test_a_part_of_sorted_data_is_a_fair_one_and_the_same_for_every_seed(wrap):
    def mean_label(model, batch):
        return batch[1].float().mean()

    ordered = wrap(TensorDataset(torch.zeros(1000, 8), torch.arange(1000)))
    first, second = (run(2, seed, validation=ordered, evaluate=mean_label)[0] for seed in (0, 1))
    assert first.held_out_losses == second.held_out_losses and len(first.held_out_losses) == 2
    assert 350 < first.held_out_loss < 650


@pytest.mark.parametrize("is_the_job", [False, True])
def test_a_short_runs_batch_statistics_are_brought_up_to_date_and_the_jobs_are_not(is_the_job):
    def build(trial):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), faults.mlp())
        data = TensorDataset(inputs + 20, labels)
        return ss.Workload(model=model, data=data, validation=data, loss=faults.cross_entropy)

    spec = replace(spec_of(steps=10), validation=(4, 32), job_steps=10 if is_the_job else 1000)
    result = run_trial(build, spec, torch.device("cpu"))
    assert (result.held_out_loss < 1.5 * result.losses[0]) is not is_the_job
