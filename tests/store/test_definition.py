import functools

import pytest
from executors.support import spec

from stabsearch.config.defaults import make_plan
from stabsearch.config.target import resolve
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.store.definition import check_resumable, with_fresh_seeds
from stabsearch.store.journal import Journal

MODEL = """
from layers import block
WIDTH = {"hidden": 8}
class Net:
    def forward(self, x):
        return x * 2
def build(trial, depth=3):
    return Net(), WIDTH, block
def other(trial): ...
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "layers.py").write_text("def block(): return 1\n")

    def run(target=f"{tmp_path}/model.py:build", **config):
        request, journal = resolve(target, config), Journal(tmp_path, writable=True)
        plan = make_plan(request.config, request.label, check=False)
        plan = with_fresh_seeds(check_resumable(journal, target, request, plan), journal)
        journal.finish(journal.start(spec()), TrialResult(outcome=Outcome.NONFINITE))
        return plan, journal.allowed_changes

    return run


def from_a_notebook(text):
    namespace = {"__name__": "__main__"}
    exec(text.replace("from layers import block", "block = None"), namespace)
    return namespace["build"]


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("model.py", "x * 2", "x * 3", "`Net` in model.py"),
        ("model.py", "8", "16", "`WIDTH` in model.py"),
        ("layers.py", "1", "2", "`block` in layers.py"),
    ],
)
def test_a_changed_file_is_refused_with_the_part_that_changed(run, tmp_path, file, old, new, named):
    run()
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(StabsearchError, match=rf"the factory has changed \({named}\)"):
        run()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("x * 2", "x * 3", "Net.forward"), ("8", "16", "WIDTH"), ("depth=3", "depth=4", "build")],
)
def test_so_is_a_changed_notebook(run, old, new, named):
    run(from_a_notebook(MODEL))
    run(from_a_notebook("\n# the same cell, run again\n" + MODEL))
    with pytest.raises(StabsearchError, match=rf"\(`{named}`\)"):
        run(from_a_notebook(MODEL.replace(old, new)))


def test_so_is_another_argument(run):
    run(functools.partial(from_a_notebook(MODEL), depth=1))
    with pytest.raises(StabsearchError, match="the argument `depth`"):
        run(functools.partial(from_a_notebook(MODEL), depth=2))


def test_so_are_another_function_and_other_lengths(run, tmp_path):
    run(trial_steps=20, job_steps=500)
    said = "choice of function.*trial_steps has changed from 20 to 30; job_steps .* 500 to 300"
    with pytest.raises(StabsearchError, match=said):
        run(f"{tmp_path}/model.py:other", trial_steps=30)


def test_comments_line_endings_and_a_longer_warmup_change_nothing(run, tmp_path):
    run(trial_steps=20)
    (tmp_path / "model.py").write_text(f"# a note{MODEL}", encoding="utf-8-sig", newline="\r\n")
    plan, notes = run(trial_steps=20, space={"warmup_steps": [0, 500]})
    assert (plan.seed, notes) == (0, [])


def test_an_allowed_change_is_remembered(run):
    run(trial_steps=20)
    allowed = run(trial_steps=30, allow_changed=True)
    assert "trial_steps has changed from 20 to 30" in allowed[1][0]
    assert run(trial_steps=30) == allowed


def test_trials_of_another_number_of_ranks_are_not_pooled(run):
    run()
    run(ranks=1)
    with pytest.raises(StabsearchError, match="ranks has changed from 1 to 2"):
        run(ranks=2)
