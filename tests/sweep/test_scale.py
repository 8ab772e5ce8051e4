"""Forecasts across sizes, on least squares whose limit is a known function of the width."""

import sys

import pytest
import torch
from inline import check, faults, search

import stabsearch as ss

CURVATURES = 2 / torch.arange(1.0, 33) ** 2
SCALE = {"param": "width", "sizes": [2, 4, 8], "target": 32}
JOB = {"share": 0.15, "job_steps": 3000, "space": {"warmup_steps": 30}}
ONE_JOB = 3000 * 32 * 32**3


class Log:
    """What the models did, apart from the product's own count."""

    cost, built = 0.0, frozenset()


@ss.cached
def points():
    return torch.randn(22_000, 32).split(20_000)


def family(limit=lambda width: 8 / width):
    """Its weights go as the square of the width, and gradient descent diverges above `limit`."""

    def build(trial, *, width):
        model, gain = torch.nn.ParameterList([torch.full((width**2, 32), 2 / width)]), limit(width)

        def loss(model, batch):
            Log.built |= {width}
            Log.cost += len(batch) * 32 * width**2 * (1 if torch.is_grad_enabled() else 1 / 3)
            return (CURVATURES * (model[0].sum(0) / width - batch).square()).sum(1).mean() / 2

        optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr / gain)
        data, held_out = points()
        parts = {"data": data, "validation": held_out, "loss": loss, "optimizer": optimizer}
        return ss.Workload(model=model, **parts)

    return build


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    Log.cost = 0.0
    return search(family(), tmp_path_factory.mktemp("sweep"), scale=SCALE, **JOB), Log.cost


@pytest.mark.slow
def test_the_targets_limit_and_its_slope_are_forecast(swept):
    forecast = swept[0].forecast
    assert (forecast.params, forecast.steps) == ({"width": 32}, 3000)
    assert forecast.lr_limit_low <= 0.25 <= forecast.lr_limit_high
    assert forecast.lr_limit == swept[0].horizon.lr_limit_job
    assert forecast.scale.limit_slope == pytest.approx(-1, abs=0.25)
    assert forecast.scale.best_slope == pytest.approx(-1, abs=0.45)
    assert forecast.scale.on_a_line and forecast.scale.backtest.size == 8


def test_the_target_runs_at_the_recommendation_and_above_it_within_the_share(swept):
    result, cost = swept
    target = result.trials[result.trials["params.width"] == 32]
    assert result.recommended.params == {"width": 32} and result.recommended.lr <= 0.125
    assert result.recommended.lr in set(target.query("not miniature").lr)
    assert target.lr.max() > result.recommended.lr and 5 * len(target) < len(result.trials)
    assert cost / ONE_JOB == pytest.approx(result.cost.share_of_job, rel=0.05)
    assert cost <= 0.15 * ONE_JOB


def test_the_report_draws_each_size_and_marks_the_target(swept):
    page = (swept[0].folder / "report.html").read_text()
    assert all(
        words in page for words in (">2</text>", ">8</text>", "the job has 32", "Backtest: ")
    )


@pytest.mark.slow
def test_a_flat_slope_is_found_and_the_target_is_never_built_if_so_asked(tmp_path):
    Log.cost, Log.built, scale = 0.0, frozenset(), SCALE | {"run_target": False}
    result = search(family(lambda width: 1.0), tmp_path, scale=scale, **JOB | {"share": 0.04})
    forecast = result.forecast
    assert (result.status, result.recommended, Log.built) == ("inconclusive", None, {2, 4, 8})
    assert abs(forecast.scale.limit_slope) < 0.2 and abs(forecast.scale.best_slope) < 0.35
    assert forecast.lr_limit_low <= 1 <= forecast.lr_limit_high and Log.cost <= 0.04 * ONE_JOB
    assert "Best guess: lr" in repr(result) and forecast.lr_unconfirmed <= 0.5


@pytest.mark.slow
def test_a_target_that_breaks_the_trend_corrects_the_forecast(tmp_path):
    factory = family(lambda width: 8 / width / (100 if width > 8 else 1))
    result = search(factory, tmp_path, scale=SCALE, **JOB | {"share": 0.3})
    assert result.forecast.lr_limit < 0.02 and result.recommended.lr < 0.0025


def test_a_target_that_does_not_fit_leaves_an_unconfirmed_forecast(tmp_path):
    def build(trial, *, width):
        if width > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return family()(trial, width=width)

    result = search(build, tmp_path, scale=SCALE, **JOB | {"share": 0.03})
    assert result.status == "inconclusive" and "does not fit in memory" in result.reason
    assert result.forecast.lr_limit_low <= 0.25 <= result.forecast.lr_limit_high


@pytest.mark.parametrize(
    ("lr", "run_target", "verdict"),
    [(0.6, True, "no_go"), (0.003, True, "go"), (0.6, False, "no_go"), (0.003, False, "marginal")],
)
@pytest.mark.slow
def test_check_judges_the_config_at_the_target(tmp_path, lr, run_target, verdict):
    scale, job = SCALE | {"run_target": run_target}, JOB | {"share": 0.15 if run_target else 0.02}
    result = check(family(), tmp_path, scale=scale, baseline={"lr": lr}, **job)
    assert (result.baseline.verdict, result.baseline.settings.params) == (verdict, {"width": 32})
    assert result.cost.share_of_job <= job["share"]
    rates = [fix.change.lr for fix in result.baseline.fixes if "lr" in fix.change]
    assert [rate < 0.125 for rate in rates] == [True] * (run_target and verdict == "no_go")


@pytest.mark.slow
def test_activations_that_would_overflow_at_the_target_are_named_and_avoided(tmp_path):
    def build(trial, *, width):
        return faults.large_activations(trial, gain=30.0 * width**2)

    scale = SCALE | {"target": 64, "run_target": False}
    space = {"warmup_steps": 10, "precision": ["fp32", "fp16-mixed"]}
    result = search(build, tmp_path, scale=scale, space=space, share=1, job_steps=2000)
    (growth,) = result.forecast.scale.growth
    assert (growth.quantity, growth.layer) == ("activation", "wide") and growth.at_target > 65_504
    assert result.forecast.cell.precision == "fp32"
    assert "Activations in wide grow with width" in " ".join(result.warnings)


@pytest.mark.slow
def test_a_model_that_is_slow_to_use_its_input_is_no_false_alarm(tmp_path):
    def build(trial, *, width):
        model, steps = torch.nn.Linear(8, width), []

        def loss(model, batch):
            return faults.cross_entropy(model, [batch[0] * (len(steps) > 60), batch[1]])

        optimizer = torch.optim.Adam(model.parameters(), lr=trial.lr)
        optimizer.register_step_post_hook(lambda *_: steps.append(None))
        return faults.workload(model, loss=loss, optimizer=optimizer)

    scale = {"param": "width", "sizes": [4, 8, 16], "target": 256, "run_target": False}
    result = search(build, tmp_path, scale=scale, share=0.15, job_steps=1000, trial_steps=20)
    assert result.forecast.lr_best and "not_learning" not in [d.cause for d in result.diagnoses]


SCRIPT = """
import random, sys
lr, width = float(sys.argv[1]), int(sys.argv[2])
random.seed(sys.argv[3])
x = 3.0
for step in range(1, int(sys.argv[4]) + 1):
    error = x - random.gauss(0, 0.1)
    x -= lr * width / 4 * error
    print("step", step, "loss", error * error)
"""


@pytest.mark.slow
def test_a_script_takes_its_size_as_a_placeholder_and_needs_no_share(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = ["{lr}", "{width}", "{seed}", "{job_steps}"]
    command = [sys.executable, "-S", str(tmp_path / "train.py"), *words]
    result = search(None, tmp_path / "out", command=command, scale=SCALE, job_steps=4000)
    assert result.forecast.lr_limit_low <= 0.25 <= result.forecast.lr_limit_high
    assert result.recommended.lr <= 0.125 and " 32 " in result.launch


def test_a_factory_that_ignores_its_size_is_refused(tmp_path):
    with pytest.raises(ss.StabsearchError, match=r"ignores params\.width"):
        search(lambda trial, width: faults.healthy(trial), tmp_path, scale=SCALE, **JOB)
