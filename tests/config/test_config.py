import pytest

from stabsearch.config.target import resolve
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import Kind
from stabsearch.store.journal import Journal

CLEAN = """workload: modèle.py:build
space:
  lr: {low: 0.00001, high: 1}
  warmup_steps: [0, 1000]
  precision: [fp16-mixed, fp32]
  batch_size: [8]
budget: {time: 600}
"""
TYPED = """workload: "modèle.py:build"
space:
  lr: {low: 1e-5, high: "1"}
  warmup_steps: [1e3, 0, 1_000]
  precision: [16-mixed, FP32, 32]
  batch_size: "8"
budget: {time: 10m}
baseline:
"""
TOML = """workload = "modèle.py:build"
budget.time = "10m"
[space]
lr = {low = 1e-5, high = 1}
warmup_steps = [0, 1000]
precision = ["fp16", "fp32"]
batch_size = 8
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("text", "name"), [(TYPED, "a.yaml"), (TOML, "a.toml")])
def test_configs_as_people_save_them_give_the_same_plan(plan_of, text, name, encoding):
    assert plan_of(text.replace("\n", "\r\n"), name, encoding) == plan_of(CLEAN)


def test_no_break_spaces_from_a_pasted_config_are_spaces(plan_of):
    assert plan_of(CLEAN.replace(" ", "\xa0")) == plan_of(CLEAN)


def test_a_plan_survives_being_stored(plan_of, tmp_path):
    sets = ["baseline={lr: 0.1, warmup_steps: 5, precision: fp32}", "space.params.act=[relu, gelu]"]
    plan = plan_of(CLEAN, sets=sets)
    Journal(tmp_path, writable=True).plan = plan
    assert Journal(tmp_path, writable=False).plan == plan
    assert len(plan.cells) == 8


def test_lengths_follow_the_contract(plan_of):
    sets = ["job_steps=20000", "trial_steps=100", "space.warmup_steps=[0, 120, 1000]"]
    plan = plan_of(CLEAN, sets=sets)
    trials = [plan.trial(cell.at(0.1), Kind.SEARCH) for cell in plan.cells[::2]]
    assert [(each.steps, each.warmup_steps) for each in trials] == [(100, 0), (240, 120), (100, 50)]
    assert [plan.confirm_length(cell) for cell in plan.cells[::2]] == [1000, 1000, 2000]
    assert plan.confirm_steps == 1000
    short = ["space.warmup_steps=0", "job_steps=300", "trial_steps=100"]
    assert plan_of(CLEAN, sets=short).confirm_steps == 300


@pytest.mark.parametrize(("risk", "runs"), [(0.26, 10), (0.1, 29), (0.05, 59)])
def test_a_risk_bound_buys_the_runs_that_it_takes(plan_of, risk, runs):
    assert plan_of(CLEAN, sets=[f"confirm.risk={risk}"]).confirm_runs == runs


def test_a_bare_half_precision_is_read_as_mixed_and_said_to_be():
    request = resolve(lambda trial: None, {"space": {"precision": "bf16"}})
    assert request.config.space.precision == ["bf16-mixed"]
    assert "'bf16' was read as bf16-mixed" in request.notes[0]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("trail_steps=5", "unknown key 'trail_steps'. Did you mean 'trial_steps'?"),
        ("space.warmup=5", "space: unknown key 'warmup'. Did you mean 'warmup_steps'?"),
        ("lr=0.1", "It belongs under `space` or `baseline`"),
        ("space.precision=fp8", "space.precision: 'fp8' is not a precision. The choices are"),
        ("space.batch_size=[0]", "space.batch_size: 0 should be greater than or equal to 1"),
        ("space.batch_size=[]", "the list is empty"),
        ("space.lr.low=2", "low (2) is above high (1)"),
        ("space.lr=0,001", "'0,001' is ambiguous"),
        ("space.lr=.nan", "nan is not a number"),
        ("trial_steps=2.5", "2.5 is not a whole number"),
        ("budget.time=soon", "'soon' is not a time"),
        ("job_steps=500", "warmup_steps (1000) is longer than the job"),
        ("workload=gone.py:build", "there is no file"),
        ("workload=modèle.py", "must name a function"),
        ("baseline.warmup_steps=5", "baseline.lr and baseline.precision are missing"),
        ("command=[python, a.py]", "give `workload` or `command`, not both"),
        ("budget", "write key=value"),
    ],
)
def test_a_bad_value_is_named(plan_of, assignment, message):
    with pytest.raises(StabsearchError) as error:
        plan_of(CLEAN, sets=[assignment])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "budget: {steps: 5}\n", "line 8: 'budget' is given twice"),
        (CLEAN + "seed: [1\n", "line 9"),
        (CLEAN + "confirm:\n\truns: 3\n", "line 9: .* Indent with spaces"),
        ("- a list\n", "must hold keys"),
        ("seed: 1\n", "`workload` is missing"),
    ],
)
def test_a_broken_file_is_named(plan_of, text, message):
    with pytest.raises(StabsearchError, match=message):
        plan_of(text)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["ranks=3"], "8 cannot be split among 3. Give a multiple of it, such as 9"),
        (["ranks=2", "device=cuda:1"], "2 ranks need a GPU each"),
        (["ranks=0"], "ranks: 0"),
    ],
)
def test_ranks_that_cannot_run_are_refused(plan_of, sets, message):
    with pytest.raises(StabsearchError, match=message):
        plan_of(CLEAN, sets=sets)
