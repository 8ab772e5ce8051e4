"""Dead, degraded and slow settings are told from good ones by other learning rates."""

import importlib

import pytest
import torch
from inline import ROOT, check, faults, search

import stabsearch as ss


@pytest.fixture
def transformer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments" / "workloads")
    return importlib.import_module("language_models").transformer


def noisy_mean(trial):
    """Gradient descent is stable up to lr 1, and its loss settles higher the nearer it gets."""
    model = torch.nn.ParameterList([torch.full((200,), 0.3)])

    def loss(model, batch):
        return (model[0] - batch.mean(0)).square().sum()

    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
    data = torch.randn(2048, 200, generator=torch.Generator().manual_seed(0))
    return ss.Workload(model=model, data=data, loss=loss, optimizer=optimizer)


def hidden_by_noise(trial):
    """Each batch's loss has an offset of its own, far larger than anything that training does."""

    def loss(model, batch):
        return faults.cross_entropy(model, batch) + 30 * batch[0][0, 0].abs()

    return faults.workload(faults.Attention(), loss=loss)


@pytest.mark.slow
def test_a_transformer_that_is_dead_on_every_seed_is_a_no_go(tmp_path, transformer, unfixed):
    config = {"trial_steps": 100, "job_steps": 100, "confirm": False}
    result = check(transformer, tmp_path, baseline={"lr": 0.15, "batch_size": 16}, **config)
    assert (result.baseline.verdict, result.baseline.failures) == ("no_go", 10)
    assert result.baseline.margin < 1 and result.trials.lr.min() < 0.01


def test_a_degraded_config_is_marginal_with_the_better_rate_and_its_gain(tmp_path):
    result = check(noisy_mean, tmp_path, baseline={"lr": 0.4})
    verdict = result.baseline
    assert (verdict.verdict, verdict.failures, verdict.degraded) == ("marginal", 0, 3)
    assert verdict.better.lr <= 0.1 and verdict.better.loss < verdict.better.own_loss - 2
    assert [fix.change.lr <= 0.1 for fix in verdict.fixes] == [True]
    assert "learns clearly better" in repr(result) and result.recommended is None
    assert result.region.lr_good_high[0] <= result.region.lr_degraded[0] < 0.4


def test_a_sweep_recommends_inside_the_band_and_marks_the_degraded_runs(tmp_path):
    result = search(noisy_mean, tmp_path, space={"warmup_steps": [0, 5]}, budget={"trials": 14})
    cell = result.region.set_index("warmup_steps").loc[result.recommended.warmup_steps]
    assert cell.lr_good_low <= result.recommended.lr <= cell.lr_good_high
    assert cell.lr_good_high <= cell.lr_degraded < cell.lr_limit
    assert set(result.trials.query("degraded").outcome) == {"stable"}
    page = (tmp_path / "report.html").read_text()
    assert "passed, but a lower rate did better" in page


@pytest.mark.parametrize(("lr", "job_steps"), [(1e-3, 120), (1e-4, 100_000)])
def test_a_rate_that_is_merely_low_is_a_go_with_a_note(tmp_path, lr, job_steps):
    config = {"job_steps": job_steps, "confirm": {"runs": 3, "steps": 120}}
    result = check(faults.healthy, tmp_path, baseline={"lr": lr}, **config)
    assert result.baseline.verdict == "go" and result.baseline.better.lr >= 2 * lr
    assert "Your learning rate is low" in result.notes[0]


@pytest.mark.parametrize(("lr", "verdict"), [(0.01, "go"), (1.0, "no_go")])
@pytest.mark.slow
def test_fixed_batches_tell_what_a_noisy_curve_hides(tmp_path, lr, verdict, unfixed):
    result = check(hidden_by_noise, tmp_path, baseline={"lr": lr}, confirm={"runs": 1})
    assert (result.baseline.verdict, result.progress_judged) == (verdict, True)


@pytest.mark.slow
def test_the_training_loss_does_not_choose_between_params(tmp_path):
    def build(trial, *, smoothing=0.0):
        """The smoothed loss is higher, and its steps are the quicker."""

        def loss(model, batch):
            for _ in range(0 if smoothing else 200):
                torch.ones(64, 64) @ torch.ones(64, 64)
            return faults.F.cross_entropy(model(batch[0]), batch[1], label_smoothing=smoothing)

        return faults.workload(faults.mlp(), loss=loss)

    space = {"warmup_steps": 0, "params": {"smoothing": [0.0, 0.1]}}
    result = search(build, tmp_path, space=space, budget={"trials": 10})
    assert result.recommended.params == {"smoothing": 0.1}
    assert any("cannot rank them" in note for note in result.notes)


@pytest.mark.slow
def test_a_factory_that_fixes_its_own_seed_gets_one_run_counted(tmp_path):
    def build(trial):
        torch.manual_seed(0)
        work = faults.healthy(trial)
        loader = torch.utils.data.DataLoader(work.data, trial.batch_size, shuffle=True)
        return ss.Workload(model=work.model, batches=loader, loss=work.loss)

    result = check(build, tmp_path, baseline={"lr": 0.01})
    assert (result.confirmation.runs, result.confirmation.repeats) == (1, 2)
    assert "count as one run" in result.verbose()
