"""`compare`: its rule on made-up sweeps, and the manual's gate on real ones."""

import json
import sys
from functools import partial

import inline
import pytest
from click.testing import CliRunner
from manual import blocks
from synthetic import bracketing, crashes, curve, finished, goes_nan, learns, plan_of, trial

import stabsearch as ss
from stabsearch.cli.main import commands
from stabsearch.core.facts import Facts
from stabsearch.core.trial import Outcome
from stabsearch.store.journal import Journal


@pytest.fixture
def folder_of(tmp_path):
    def store(name, trials, space=None, **config):
        (folder := tmp_path / name).mkdir()
        journal = Journal(folder, writable=True)
        journal.plan, journal.facts = plan_of(space, **config), Facts()
        journal.conclusion = journal.conclusion.model_copy(update={"reason": "The map alone."})
        for each in trials:
            journal.finish(journal.start(each.spec), each.result)
        return folder

    return store


def survivors(top):
    return [trial(top / 2**n, learns(seed=n)) for n in range(4)]


HOPELESS = [trial(10.0**-n, goes_nan(5, n)) for n in range(1, 13)]
TOO_LARGE = [trial(0.01, crashes(Outcome.OOM))]


@pytest.mark.parametrize(
    ("old", "new", "move", "code"),
    [
        (bracketing(0.01), bracketing(0.004), "fell", 1),
        (bracketing(0.01), bracketing(0.0085), "same", 0),
        (bracketing(0.01), bracketing(0.03), "rose", 0),
        (bracketing(0.01), HOPELESS, "fell", 1),
        (HOPELESS, bracketing(0.01), "rose", 0),
        (survivors(0.1), bracketing(0.01), "fell", 1),
        (survivors(0.001), bracketing(0.01), "same", 0),
        (survivors(0.013), bracketing(0.01), "unknown", 3),
        (bracketing(0.01), survivors(0.1), "rose", 0),
        (bracketing(0.01), survivors(0.001), "unknown", 3),
        (bracketing(0.01), TOO_LARGE, "unknown", 3),
    ],
)
def test_each_kind_of_change_has_its_exit_code(folder_of, old, new, move, code):
    folders = [str(folder_of("old", old)), str(folder_of("new", new))]
    done = CliRunner().invoke(commands, ["compare", *folders, "--json"])
    found = json.loads(done.stdout)
    assert ([shift["move"] for shift in found["shifts"]], done.exit_code) == ([move], code)
    assert found == ss.compare(*folders).to_dict()
    assert bool(ss.compare(*folders)) == found["passed"] == (code == 0)


def test_one_cell_that_fell_is_found_though_the_mean_did_not(folder_of, tmp_path):
    def sweep(name, limits):
        trials = [t for steps, lr in limits.items() for t in bracketing(lr, warmup_steps=steps)]
        return folder_of(name, trials, {"warmup_steps": list(limits)})

    old, new = sweep("old", {0: 0.01, 20: 0.02, 40: 0.02}), sweep("<new>", {0: 0.002, 20: 0.05})
    found = ss.compare(old, new, out=tmp_path / "plot.html")
    assert [(s.quantity, s.cell, s.move) for s in found.shifts] == [
        ("mean_limit", {}, "same"),
        ("limit", {"warmup_steps": 0}, "fell"),
        ("limit", {"warmup_steps": 20}, "rose"),
    ]
    assert "only one of the sweeps has" in found.warnings[0]
    page = (tmp_path / "plot.html").read_text()
    assert "A limit fell" in page and "<svg" in page and "<new>" not in page


def test_sweeps_that_draw_the_line_of_collapse_differently_have_not_moved(folder_of):
    def sweep(name, guess, cliff=1.0):
        """The same losses at the same rates, beside another estimate of a constant guess."""
        ends = {0.01 * 2 ** (n / 3): 0.3 + min(1.0, n / 15) for n in range(15)}
        ends |= {lr: 1.05 for lr in ends if lr > cliff}
        runs = [
            trial(lr, finished(curve(2.3, *[end] * 3), input_gain=0.9)) for lr, end in ends.items()
        ]
        return folder_of(
            name, [*runs, trial(1.0, finished(curve(2.3, *[guess] * 3), input_gain=0.0))]
        )

    (shift,) = ss.compare(sweep("old", 1.35), sweep("new", 0.95)).shifts
    assert shift.octaves < -1 and shift.move == "same"
    assert ss.compare(sweep("gentle", 1.35), sweep("cliff", 1.05, cliff=0.02)).limit_fell


def test_a_fixed_setting_may_be_the_change_but_unlike_sweeps_are_refused(folder_of):
    def sweep(name, norm, **config):
        trials = bracketing(0.01, params=(("norm", norm),))
        return folder_of(name, trials, {"params": {"norm": norm}}, **config)

    old = sweep("old", True)
    assert ss.compare(old, sweep("new", False)).changed == {"params.norm": [True, False]}
    for new, message in [
        (sweep("longer", True, trial_steps=200), "same trial_steps"),
        (folder_of("apart", [], {"warmup_steps": [5, 9]}), "no cell in common"),
        (old.parent, "not a sweep's folder"),
    ]:
        with pytest.raises(ss.StabsearchError, match=message):
            ss.compare(old, new)


REGRESSION = """
import torch, stabsearch as ss

def build(trial):
    inputs = 2 * torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(torch.nn.{norm}(8, elementwise_affine=False), torch.nn.Linear(8, 1))
    return ss.Workload(
        model=model,
        batches=[(inputs, inputs[:, :1] - inputs[:, 1:2])],
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )
"""


@pytest.mark.slow
def test_the_manuals_gate_passes_another_seed_and_stops_a_model_that_lost_its_norm(
    tmp_path, monkeypatch
):
    exec(blocks("optuna.md", "python")[3], names := {})

    def project(name, norm, seed):
        (tmp_path / name).mkdir()
        (tmp_path / name / "workload.py").write_text(REGRESSION.format(norm=norm))
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.delitem(sys.modules, "workload", raising=False)
        monkeypatch.setattr(ss, "search", partial(inline.search, seed=seed))

    names["BASELINE"] = tmp_path / "baseline"
    project("before", "LayerNorm", seed=0)
    names["sweep"](names["BASELINE"])
    project("same", "LayerNorm", seed=1)
    names["test_the_limit_has_not_fallen"](tmp_path / "same")
    project("changed", "Identity", seed=1)
    with pytest.raises(AssertionError, match="A limit fell"):
        names["test_the_limit_has_not_fallen"](tmp_path / "changed")
    sys.modules.pop("workload", None)
