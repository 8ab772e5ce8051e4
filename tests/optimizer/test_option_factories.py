"""`space.optimizer` in a factory's trials, sweeps and reports."""

import csv

import pytest
import torch
from inline import InlineExecutor, check, faults, search, trial_of
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR

import stabsearch as ss
from stabsearch.config.yaml_format import read_yaml
from stabsearch.driver import read_summary
from stabsearch.report.focus import cell_in_focus
from stabsearch.report.plots.panels import panels_of
from stabsearch.store.expectation import read_expectation

QUICK = {"budget": {"trials": 2}, "confirm": False, "scan": False}


def using(kind, **options):
    def build(trial):
        model = faults.mlp()
        return faults.workload(model, optimizer=kind(model.parameters(), trial.lr, **options))

    return build


def two_groups(trial):
    model = faults.mlp()
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    biases = [weight for weight in model.parameters() if weight.dim() == 1]
    groups = [{"params": matrices}, {"params": biases, "weight_decay": 0}]
    return faults.workload(model, optimizer=AdamW(groups, trial.lr))


def one_cycle(trial):
    work = two_groups(trial)
    work.scheduler = OneCycleLR(work.optimizer, trial.lr, total_steps=trial.job_steps)
    return work


def groups_at_each_update(factory, **options):
    seen = []

    def note(optimizer, *_):
        seen.append([dict(group) for group in optimizer.param_groups])

    def watched(trial):
        work = factory(trial)
        for each in work.optimizer if isinstance(work.optimizer, list) else [work.optimizer]:
            each.register_step_post_hook(note)
        return work

    result = trial_of(watched, steps=5, optimizer=tuple(sorted(options.items())))
    assert result.outcome.survived, result.detail
    return seen


@pytest.mark.parametrize("factory", [two_groups, one_cycle])
def test_every_update_has_the_values_and_a_group_without_decay_keeps_none(factory):
    seen = groups_at_each_update(factory, weight_decay=0.3, beta1=0.5, beta2=0.9, eps=1e-5)
    assert len(seen) == 5
    for groups in seen:
        assert [group["weight_decay"] for group in groups] == [0.3, 0]
        assert {(group["betas"], group["eps"]) for group in groups} == {((0.5, 0.9), 1e-5)}


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_each_of_several_optimizers_takes_the_options_that_it_has():
    def build(trial):
        work = two_groups(trial)
        matrices, biases = (group["params"] for group in work.optimizer.param_groups)
        work.optimizer = [torch.optim.Muon(matrices, trial.lr), AdamW(biases, trial.lr)]
        return work

    *_, (muon,), (adam,) = groups_at_each_update(build, momentum=0.8, beta2=0.9, weight_decay=0.2)
    assert (muon["momentum"], muon["weight_decay"]) == (0.8, 0.2) and "betas" not in muon
    assert (adam["betas"], adam["weight_decay"]) == ((0.9, 0.9), 0.2) and "momentum" not in adam


def test_betas_that_are_tensors_stay_tensors():
    factory = using(Adam, betas=(torch.tensor(0.9), torch.tensor(0.999)))
    beta2 = groups_at_each_update(factory, beta2=0.5)[-1][0]["betas"][1]
    assert torch.is_tensor(beta2) and beta2 == 0.5


@pytest.mark.parametrize(
    ("kind", "name", "value", "by_hand"),
    [
        (AdamW, "weight_decay", 0.5, {"weight_decay": 0.5}),
        (AdamW, "weight_decay", 0.0, {"weight_decay": 0.0}),
        (AdamW, "beta1", 0.5, {"betas": (0.5, 0.999)}),
        (AdamW, "beta2", 0.9, {"betas": (0.9, 0.9)}),
        (AdamW, "eps", 1e-3, {"eps": 1e-3}),
        (SGD, "momentum", 0.9, {"momentum": 0.9}),
    ],
)
def test_a_trial_is_that_of_an_optimizer_built_with_the_value(kind, name, value, by_hand):
    losses = trial_of(using(kind), optimizer=((name, value),)).losses
    assert losses == trial_of(using(kind, **by_hand)).losses
    assert losses != trial_of(using(kind)).losses


class KeepsItsOwnDecay(AdamW):
    def step(self, closure=None):
        self.param_groups[0]["weight_decay"] = self.defaults["weight_decay"]
        return super().step(closure)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (using(SGD), {"beta2": [0.9, 0.99]}, "beta2 would have no effect: no group of SGD"),
        (using(SGD), {"beta1": 0.9}, "Use optimizer.momentum"),
        (using(AdamW), {"momentum": [0.8, 0.9]}, "Use optimizer.beta1"),
        (using(Adam), {"weight_decay": [0, 0.1]}, "any weight_decay above 0"),
        (using(KeepsItsOwnDecay), {"weight_decay": [0.01, 0.1]}, "weight_decay changes nothing"),
    ],
)
def test_an_option_without_effect_is_refused(tmp_path, factory, options, message):
    with pytest.raises(ss.StabsearchError, match=message):
        search(factory, tmp_path, space={"optimizer": options}, **QUICK)


def test_a_check_refuses_an_option_that_only_its_fixes_would_set(tmp_path):
    space = {"optimizer": {"beta2": [0.9, 0.99]}}
    with pytest.raises(ss.StabsearchError, match="no group of SGD"):
        check(using(SGD), tmp_path, baseline={"lr": 0.1}, space=space)


def test_a_note_says_that_a_cycled_beta_was_held(tmp_path):
    result = search(one_cycle, tmp_path, space={"optimizer": {"beta1": 0.9}}, **QUICK)
    assert any("cycle_momentum=False" in note for note in result.notes)


def test_the_axis_is_in_every_report_and_in_the_job(tmp_path, monkeypatch):
    space = {"warmup_steps": 0, "optimizer": {"weight_decay": [0.03, 0.3], "beta2": 0.95}}
    result = search(two_groups, tmp_path, space=space, budget={"trials": 10}, scan=False)
    chosen = result.recommended.optimizer
    assert chosen.beta2 == 0.95
    assert read_yaml((tmp_path / "recommended.yaml").read_text())[0]["optimizer"] == chosen
    assert result.region["optimizer.weight_decay"].tolist() == [0.03, 0.3]
    with (tmp_path / "trials.csv").open() as file:
        assert {row["optimizer.weight_decay"] for row in csv.DictReader(file)} == {"0.03", "0.3"}
    for text in (result.verbose(), (tmp_path / "report.html").read_text()):
        assert "weight_decay 0.03" in text and "weight_decay 0.3" in text

    summary = read_summary(tmp_path)
    cell = cell_in_focus(summary)
    assert dict(cell.optimizer) == chosen
    assert [panel.holds(cell) for panel in panels_of(summary)[0]].count(True) == 1
    assert any(trial.job_settings == summary.recommended for trial in summary.trials)
    assert read_expectation(tmp_path).steps == 120
    cells = [shift.cell for shift in ss.compare(tmp_path, tmp_path).shifts]
    assert {"optimizer.weight_decay": 0.3} in cells

    monkeypatch.setattr("stabsearch.driver.open_executor", InlineExecutor)
    groups = ss.train(result).optimizer.param_groups
    assert [group["weight_decay"] for group in groups] == [chosen.weight_decay, 0]
    assert groups[0]["betas"] == (0.9, 0.95)


@pytest.mark.slow
def test_a_larger_eps_is_the_scope_and_the_fix_of_an_underflow(tmp_path):
    result = check(
        two_groups,
        tmp_path,
        baseline={"lr": 0.01, "precision": "fp16-true", "optimizer": {"eps": 1e-8}},
        space={"optimizer": {"eps": [1e-8, 1e-2]}},
        scan=False,
    )
    diagnosis = result.diagnoses[0]
    assert diagnosis.rules_out == {"precision": "fp16-true", "optimizer.eps": 1e-8}
    assert "it also stayed finite" in diagnosis.advice
    assert {"optimizer": {"eps": 1e-2}} in [fix.change for fix in result.baseline.fixes]
    assert "Fix: use eps 0.01" in result.verbose()
