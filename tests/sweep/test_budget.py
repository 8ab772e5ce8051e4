"""Sweeps within a budget, on least squares, whose limit is known exactly."""

from dataclasses import replace

import pytest
import torch
from inline import check, faults, search, silent

import stabsearch as ss
from stabsearch.core.settings import format_rate

# Gradient descent diverges above 2 / the greatest of these.
CURVATURES = 2 / torch.arange(1.0, 33) ** 2
LIMIT = 1.0


class Counter:
    """Of the samples that go through the model, apart from the product's own count."""

    samples = 0.0


counter = Counter()


@ss.cached
def points():
    return torch.randn(50_000, 32).split(48_000)


def quadratic(trial, *, sharpness=lambda step: 1.0):
    model, done = torch.nn.ParameterList([torch.full((32,), 2.0)]), []

    def loss(model, batch):
        counter.samples += len(batch) * (1 if torch.is_grad_enabled() else 1 / 3)
        steepness = sharpness(len(done)) if model.training else 1.0
        return steepness * (CURVATURES * (model[0] - batch).square()).sum(1).mean() / 2

    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
    optimizer.register_step_post_hook(lambda *_: done.append(None))
    data, held_out = points()
    return ss.Workload(model=model, data=data, validation=held_out, loss=loss, optimizer=optimizer)


def sharp_start(trial):
    """At lr 0.15 it breaks with a warmup of 500, and has no margin with one of 1,000."""
    return quadratic(trial, sharpness=lambda step: (1 + 40 * max(0, 1 - step / 1000)) / 2)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    counter.samples = 0
    result = search(quadratic, tmp_path_factory.mktemp("sweep"), share=0.1, job_steps=20_000)
    return result, counter.samples / (32 * 20_000)


def test_all_that_the_model_ran_is_within_the_share_and_is_reported(swept):
    result, counted = swept
    assert 0.05 < counted <= 0.1
    assert result.cost.share_of_job == pytest.approx(counted, rel=0.03)
    assert f"{result.cost.share_of_job:.1%} of the job's cost" in repr(result)


def test_the_forecast_holds_the_true_limit_and_the_recommendation_follows_it(swept):
    forecast, lr = swept[0].forecast, swept[0].recommended.lr
    assert (forecast.steps, forecast.judged_by) == (20_000, "held_out")
    assert forecast.lr_limit_low <= LIMIT <= forecast.lr_limit_high
    assert forecast.lr_limit == swept[0].horizon.lr_limit_job
    assert forecast.lr_best_low <= lr <= forecast.lr_best < forecast.lr_best_high
    assert lr <= forecast.lr_safe == swept[0].region.lr_safe[0] <= LIMIT / 2


def test_only_runs_of_the_real_schedule_past_its_warmup_are_counted(swept):
    result = swept[0]
    runs, counted = result.trials[result.trials.kind == "confirm"], result.confirmation
    raced = (
        result.trials.query("kind == 'longer'").groupby("seed").planned_steps.agg(["size", "min"])
    )
    assert raced["size"].max() >= 3 and raced["min"][raced["size"].idxmax()] > 250
    assert set(runs.warmup_steps) == {result.recommended.warmup_steps} == {200}
    assert runs.steps.min() == counted.steps > 200 and counted.runs == len(runs)
    assert counted.risk_upper_95 == pytest.approx(1 - 0.05 ** (1 / len(runs)), abs=1e-3)
    assert result.forecast.modelled_risk < 0.05
    tested = result.trials.query("lr == @result.recommended.lr and warmup_steps == 200").steps.max()
    assert f"Steps {tested + 1:,} to 20,000." in result.not_tested


def test_the_report_plots_the_race_and_says_what_to_stay_under(swept):
    result = swept[0]
    page = (result.folder / "report.html").read_text()
    assert f"the pick: lr {format_rate(result.recommended.lr)}" in page
    assert f"Stay under     lr {format_rate(result.forecast.lr_safe)}\n" in repr(result)


def test_the_same_command_again_adds_no_trial_and_says_the_same(swept):
    before, result = swept[0].to_dict(), swept[0]
    again = search(quadratic, result.folder, share=0.1, job_steps=20_000).to_dict()
    assert again["cost"]["trials"] == before["cost"]["trials"]
    assert (again["recommended"], again["forecast"]) == (before["recommended"], before["forecast"])


def test_check_passes_the_recommendation_with_the_same_limit(swept, tmp_path):
    ours, baseline = swept[0].forecast, dict(swept[0].recommended)
    result = check(quadratic, tmp_path, share=0.1, job_steps=20_000, baseline=baseline)
    assert result.baseline.verdict == "go" and result.cost.share_of_job <= 0.1
    assert ours.lr_limit_low <= result.forecast.lr_limit <= ours.lr_limit_high


def test_a_rate_over_the_limit_is_a_no_go_with_a_lower_one_as_its_fix(tmp_path):
    result = check(quadratic, tmp_path, share=0.1, baseline={"lr": 2, "warmup_steps": 10})
    rates = [fix.change.lr for fix in result.baseline.fixes if "lr" in fix.change]
    assert result.baseline.verdict == "no_go" and result.cost.share_of_job <= 0.1
    assert len(rates) == 1 and rates[0] <= LIMIT / 2


@pytest.mark.slow
def test_check_finds_that_a_warmup_of_500_must_be_longer(tmp_path):
    baseline = {"lr": 0.15, "warmup_steps": "0.5%"}
    result = check(sharp_start, tmp_path, share=0.1, job_steps=100_000, baseline=baseline)
    verdict = result.baseline
    assert (verdict.verdict, verdict.settings.warmup_steps) == ("no_go", 500)
    assert any("warmup_steps" in fix.change for fix in [*verdict.fixes, *verdict.partial_fixes])
    assert result.diagnoses[0].cause == "warmup" and result.cost.share_of_job <= 0.1


@pytest.mark.slow
def test_24_cells_of_a_long_job_stay_within_the_share(tmp_path):
    space = {
        "warmup_steps": ["0.1%", "0.2%", "0.5%", "1%"],
        "batch_size": [16, 32, 64],
        "max_grad_norm": [None, 100],
    }
    counter.samples = 0
    result = search(quadratic, tmp_path, share=0.05, job_steps=100_000, space=space)
    assert len(result.region) == 24 and result.recommended.warmup_steps == 1000
    assert counter.samples <= 0.05 * 100_000 * result.recommended.batch_size


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [{"confirm": {"runs": 5}}, {"space": {"batch_size": [16, 128]}}],
    ids=["runs", "cells"],
)
def test_runs_are_shortened_to_pay_for_what_is_asked(tmp_path, config):
    result = search(quadratic, tmp_path, share=0.1, job_steps=20_000, **config)
    assert result.confirmation.runs >= config.get("confirm", {}).get("runs", 1)
    assert result.cost.share_of_job <= 0.1


@pytest.mark.slow
def test_a_larger_share_adds_to_the_trials_that_the_folder_holds(tmp_path):
    first, more = (search(quadratic, tmp_path, share=share) for share in (0.1, 0.2))
    assert (more.trial_steps, more.forecast.cell) == (first.trial_steps, first.forecast.cell)
    assert 0.15 < more.cost.share_of_job <= 0.21


def one_large_held_out_batch(trial):
    return replace(quadratic(trial), validation=lambda: [points()[0]])


@pytest.mark.parametrize(
    ("factory", "config"),
    [
        (quadratic, {"share": 0.1, "scan": {"forward": True}}),
        (one_large_held_out_batch, {"share": 0.1, "space": {"batch_size": 64}}),
        (quadratic, {"share": 0.0005}),
        (quadratic, {"share": 0.02, "confirm": {"runs": 30}}),
    ],
    ids=["a whole scan", "a large held-out batch", "under the preflight", "many seeds"],
)
def test_a_share_is_never_exceeded_and_never_refused(tmp_path, factory, config):
    counter.samples = 0
    result = search(factory, tmp_path, **config)
    assert counter.samples <= config["share"] * 10_000 * result.region.batch_size[0]
    assert result.status == "recommended" or result.needed_share > config["share"]


@pytest.mark.slow
def test_a_share_too_small_gives_a_best_guess_and_one_that_would_do(tmp_path):
    config = {"space": {"warmup_steps": 100}, "job_steps": 20_000}
    small = search(quadratic, tmp_path / "small", share=0.01, **config)
    assert (small.status, small.recommended, small.needed_share) == ("inconclusive", None, 0.1)
    assert small.cost.share_of_job <= 0.01 and 0 < small.forecast.lr_unconfirmed < LIMIT
    assert "budget.share: 0.1 would do" in repr(small) and "Best guess: lr" in repr(small)
    assert search(quadratic, tmp_path / "enough", share=0.1, **config).status == "recommended"


@pytest.mark.slow
@pytest.mark.parametrize(("job_steps", "most"), [(100, 1.5), (300, 1.5), (3000, 1), (30_000, 0.1)])
def test_a_job_of_any_length_is_answered_with_no_budget_given(tmp_path, job_steps, most, capsys):
    counter.samples = 0
    result = search(quadratic, tmp_path, share="default", job_steps=job_steps)
    assert result.status == "recommended" and result.forecast.lr_safe < LIMIT
    assert counter.samples <= most * job_steps * 32
    says_so = "A tenth of this job is too little for a sound answer. Price: "
    assert (says_so in capsys.readouterr().err) == (most > 0.1)


@pytest.mark.slow
def test_a_large_share_is_not_spent_once_more_would_change_nothing(tmp_path):
    result = search(quadratic, tmp_path, share=200, job_steps=200, space={"warmup_steps": 0})
    assert result.status == "recommended" and result.cost.share_of_job < 50


@pytest.mark.slow
def test_a_warmup_that_the_budget_cannot_reach_is_shortened_and_said_to_be(tmp_path):
    config = {"job_steps": 20_000, "space": {"warmup_steps": "20%"}}
    result = search(quadratic, tmp_path, share="default", **config)
    assert result.recommended.warmup_steps == 4000 and result.cost.share_of_job <= 0.1
    assert "a warmup of 4,000 steps, so it was shortened to 100" in " ".join(result.notes)
    assert ss.Guard(sweep=tmp_path)


@pytest.mark.slow
def test_a_failure_with_a_shortened_warmup_is_tried_again_with_the_real_one(tmp_path):
    baseline = {"lr": 0.1, "warmup_steps": 2000}
    result = check(sharp_start, tmp_path, share="default", job_steps=20_000, baseline=baseline)
    own = result.trials.query("lr == 0.1").groupby(result.trials.warmup_steps == 2000).outcome
    assert "stable" not in set(own.get_group(False)) and set(own.get_group(True)) == {"stable"}
    assert result.baseline.verdict != "no_go" and not result.baseline.failures


def one_cycle(trial):
    work = quadratic(trial)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        work.optimizer, trial.lr, total_steps=trial.job_steps, cycle_momentum=False
    )

    def note(optimizer, *_):
        key = trial.lr, trial.seed
        counter.peaks[key] = max(counter.peaks.get(key, 0), optimizer.param_groups[0]["lr"])

    work.optimizer.register_step_pre_hook(note)
    return replace(work, scheduler=schedule)


@pytest.mark.slow
def test_a_one_cycle_schedule_is_raced_past_its_own_warmup_within_a_tenth(tmp_path):
    counter.peaks = {}

    result = search(one_cycle, tmp_path, share="default", job_steps=20_000)
    assert result.status == "recommended" and result.cost.share_of_job <= 0.1
    runs = result.trials.query("outcome == 'stable'")
    assert all(counter.peaks[run.lr, run.seed] > 0.95 * run.lr for run in runs.itertuples())
    assert result.forecast.lr_safe < LIMIT


@pytest.mark.slow
def test_a_resumed_job_trains_at_its_own_rates_and_is_answered(tmp_path):
    def resumed(trial):
        work = quadratic(trial)
        schedule = torch.optim.lr_scheduler.LambdaLR(work.optimizer, lambda n: 1 - n / 50_000)
        return replace(work, scheduler=schedule, start_step=30_000)

    result = search(resumed, tmp_path, share="default", job_steps=20_000)
    assert result.status == "recommended" and result.cost.share_of_job <= 0.1
    assert result.forecast.lr_limit_low < LIMIT / 0.4 < result.forecast.lr_limit_high


def slow_to_start(steps):
    """It learns its classes' shares at once, and sees its input only after that many steps."""

    def build(trial):
        model, done = torch.nn.Linear(8, 4), []

        def loss(model, batch):
            return faults.cross_entropy(model, [batch[0] * (len(done) > steps), batch[1]])

        optimizer = torch.optim.Adam(model.parameters(), lr=trial.lr)
        optimizer.register_step_post_hook(lambda *_: done.append(None))
        return faults.workload(model, loss=loss, optimizer=optimizer)

    return build


@pytest.mark.slow
@pytest.mark.parametrize(("plateau", "most"), [(150, 0.1), (500, 0.5)])
def test_runs_are_lengthened_until_one_learns_and_the_pick_is_seen_to(tmp_path, plateau, most):
    result = search(slow_to_start(plateau), tmp_path, share="default", job_steps=20_000)
    assert result.status == "recommended" and result.cost.share_of_job <= most
    assert result.confirmation.steps > plateau


def test_nothing_is_recommended_that_was_not_seen_to_learn(tmp_path):
    result = search(slow_to_start(5000), tmp_path, share=0.1, job_steps=20_000)
    assert result.recommended is None and 0.07 < result.cost.share_of_job <= 0.1


@pytest.mark.slow
def test_the_rate_to_stay_under_and_each_fix_pass_a_check_of_their_own(swept, tmp_path):
    def checked(name, **baseline):
        config = {"job_steps": 20_000, "baseline": {"warmup_steps": 200} | baseline, "seed": 1}
        return check(quadratic, tmp_path / name, share="default", **config).baseline

    at_most = checked("safe", lr=swept[0].forecast.lr_safe)
    assert at_most.verdict == "go" or at_most.better or "end better at" in at_most.reason
    fixes = checked("high", lr=3).fixes
    assert [checked("fix", **{"lr": 3} | dict(fix.change)).verdict for fix in fixes] == ["go"]


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (faults.nan_pixel, "bad_sample"),
        (silent.rebuilt_model, "untrained_weights"),
        (silent.spent_schedule, "bad_schedule"),
        (silent.relu_on_the_output, "not_learning"),
    ],
)
def test_a_fault_is_named_within_the_share(tmp_path, factory, cause):
    result = check(factory, tmp_path, share=0.1, baseline={"lr": 0.003})
    assert (result.baseline.verdict, result.diagnoses[0].cause) == ("no_go", cause)
    assert result.cost.share_of_job <= 0.1


def test_a_sweep_keeps_enough_back_to_fix_its_baseline_at_no_more_than_the_recommended_rate(
    tmp_path,
):
    config = {"baseline": {"lr": 2, "warmup_steps": 10}, "confirm": {"steps": 100}}
    result = search(quadratic, tmp_path, share=0.1, job_steps=30_000, **config)
    (lr,) = [fix.change.lr for fix in result.baseline.fixes if "lr" in fix.change]
    assert result.recommended.lr / 4 < lr <= result.recommended.lr
    assert result.cost.share_of_job <= 0.1


def faint_signal(trial):
    """It soon learns the mean, and its input is worth only 2% of the loss."""
    data, model = points()[0], torch.nn.Linear(1, 1)
    torch.nn.utils.vector_to_parameters(torch.zeros(2), model.parameters())
    samples = torch.utils.data.TensorDataset(data[:, :1], 0.14 * data[:, :1] + data[:, 1:2] + 1)
    return ss.Workload(
        model=model,
        data=samples,
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )


def test_a_model_that_barely_uses_its_input_leaves_enough_of_the_share_for_an_answer(tmp_path):
    result = search(faint_signal, tmp_path, share=0.1, space={"batch_size": 1024})
    assert (result.status, result.cost.share_of_job <= 0.1) == ("recommended", True)
    assert "If it is only slow to start" in " ".join(result.warnings)
