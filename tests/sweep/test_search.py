import math
from statistics import fmean

import optuna
import pytest
import torch
from inline import check, faults, search, trial_of
from optuna.storages.journal import JournalFileBackend

import stabsearch as ss
from stabsearch.demo import reader


def quadratic(trial, *, curvature=8.0, later_curvature=None):
    """Gradient descent on it diverges above 2 / curvature, exactly."""
    model = torch.nn.ParameterList([torch.ones(1)])
    steps = []
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))

    def loss(model, batch):
        sharpness = later_curvature if later_curvature and len(steps) > 300 else curvature
        return 0.5 * sharpness * (model[0] - 0.01 * batch.mean()).square().sum()

    return ss.Workload(model=model, data=torch.randn(256, 1), loss=loss, optimizer=optimizer)


def octaves(one, other):
    return abs(math.log2(one / other))


@pytest.mark.parametrize("curvature", [1e5, 8.0, 0.01])
def test_the_limit_of_a_quadratic_is_found_wherever_it_lies(tmp_path, curvature):
    space = {"warmup_steps": 0, "params": {"curvature": curvature}}
    result = search(quadratic, tmp_path, space=space, confirm=False, budget={"trials": 20})
    (cell,) = result.region.itertuples()
    assert octaves(cell.lr_limit, 2 / curvature) < 0.2
    assert cell.lr_safe < 2 / curvature
    assert (result.status, result.recommended) == ("inconclusive", None)


@pytest.mark.parametrize("seed", range(3))
def test_a_limit_that_seeds_blur_gets_a_wide_berth_and_no_endless_search(tmp_path, seed):
    def blurred(trial):
        """Its first loss does not tell its curvature, which varies by an octave between seeds."""
        workload, sharpness = quadratic(trial), 2 ** float(torch.randn(()))
        workload.optimizer.param_groups[0]["lr"] *= sharpness
        return workload

    result = search(blurred, tmp_path, space={"warmup_steps": 0}, confirm=False, seed=seed)
    (cell,) = result.region.itertuples()
    assert result.cost.search_trials < 56  # the most for one cell
    assert cell.lr_safe < cell.lr_limit / 2


@pytest.mark.slow
def test_what_passes_100_steps_and_fails_by_1000_is_not_recommended_for_1000(tmp_path):
    space = {"warmup_steps": 0, "params": {"later_curvature": 160.0}}
    result = search(
        quadratic, tmp_path, space=space, trial_steps=100, job_steps=1000, budget={"trials": 14}
    )
    assert result.region.lr_limit[0] > 5 * 2 / 160
    assert result.recommended.lr <= result.region.lr_safe[0] == result.forecast.lr_safe < 2 / 160
    assert result.confirmation.steps == 1000
    assert result.horizon.lr_limit_job < result.horizon.lr_limit / 4
    assert [attempt.passed for attempt in result.attempts][-1:] == [True]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    config = {
        "space": {"warmup_steps": [0, 20], "precision": ["fp32", "tf32"]},
        "budget": {"steps": 900},
    }
    folder = tmp_path_factory.mktemp("demo")
    return search(reader.build, folder, **config), config


def test_warmup_moves_the_limit_and_the_recommendation_keeps_a_margin(demo):
    result, _ = demo
    limits = result.region.query("precision == 'fp32'").set_index("warmup_steps").lr_limit
    assert limits[20] > 1.5 * limits[0]
    assert limits[result.recommended.warmup_steps] / 30 < result.recommended.lr
    assert result.margin >= 2
    assert result.cost.search_steps <= 900


def test_confirmation_uses_seeds_that_nothing_else_did(demo):
    result, _ = demo
    confirming = result.trials.query("kind == 'confirm'")
    assert len(confirming) >= result.confirmation.runs == 3
    assert result.trials.seed.isin(confirming.seed).sum() == confirming.seed.nunique()


def test_plain_optuna_shows_nan_trials_as_pruned_with_step_and_phase(demo):
    result, _ = demo
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(result.folder / "study.log")))
    trials = optuna.load_study(study_name="stabsearch", storage=storage).trials
    nonfinite = result.trials.query("outcome == 'nonfinite'")
    assert len(nonfinite) > 0
    for row in nonfinite.itertuples():
        trial = trials[row.number]
        assert (trial.state.name, trial.params["lr"]) == ("PRUNED", row.lr)
        assert (trial.user_attrs["step"], trial.user_attrs["phase"]) == (row.steps, row.phase)


def test_tf32_is_untested_on_a_cpu(demo):
    result, _ = demo
    assert set(result.region.query("precision == 'tf32'").state) == {"untested"}
    assert "tf32" not in set(result.trials.precision)


def test_the_same_command_again_runs_no_new_trial(demo):
    result, config = demo
    again = search(reader.build, result.folder, **config)
    assert (again.recommended, again.cost.trials) == (result.recommended, result.cost.trials)
    assert ss.load(result.folder).to_dict() == again.to_dict()


def test_a_range_in_which_everything_is_dead_gives_no_recommendation(tmp_path):
    space = {"lr": {"low": 1.5, "high": 4}, "warmup_steps": 0}
    result = search(faults.attention, tmp_path, space=space, budget={"trials": 10})
    assert result.status == "no_stable_setting"
    assert result.region.lr_safe.isna().all()


def test_a_range_in_which_nothing_fails_has_no_limit_and_is_kept_to(tmp_path):
    space = {"lr": {"low": 1e-3, "high": 1e-2}, "warmup_steps": 0}
    result = search(faults.healthy, tmp_path, space=space)
    assert list(result.region.state) == ["none_failed"]
    assert result.trials.lr.between(1e-3, 1e-2).all()
    assert result.recommended.lr > 3e-3


def test_listed_rates_are_kept_to_and_not_repeated_without_end(tmp_path):
    result = search(quadratic, tmp_path, space={"lr": [0.001, 0.05, 1], "warmup_steps": 0})
    assert set(result.trials.lr) <= {0.001, 0.05, 1}
    assert result.cost.search_trials <= 24
    assert result.recommended.lr == 0.05


@pytest.mark.slow
def test_a_gan_is_recommended_on_stability_alone(tmp_path):
    result = search(faults.gan, tmp_path, space={"warmup_steps": 0}, budget={"trials": 10})
    assert (result.status, result.progress_judged) == ("recommended", False)
    assert "Progress was not judged" in result.verbose()


def test_cells_that_break_the_pattern_are_set_apart(tmp_path):
    def build(trial, *, variant="sound"):
        if trial.batch_size >= 64:
            torch.empty(2**50)
        if variant == "broken":
            raise KeyError("no such variant")
        return faults.healthy(trial)

    space = {
        "warmup_steps": 0,
        "precision": ["fp32", "fp16-true"],
        "batch_size": [16, 64, 256],
        "params": {"variant": ["sound", "broken"]},
    }
    result = search(build, tmp_path, space=space, budget={"trials": 30}, confirm=False)
    cells = result.region.set_index(["params.variant", "precision", "batch_size"]).sort_index()
    assert cells.state["sound", "fp32", 16] == "mapped"
    assert cells.lr_safe["sound", "fp32", 16] > 0.02
    assert cells.state["sound", "fp16-true", 16] == "no_rate_works"
    assert cells.state["sound", "fp32", 256] == "oom"
    assert cells.state["broken", "fp32", 16] == "error"
    assert cells.lr_safe.notna().sum() == 1


@pytest.mark.slow
def test_a_long_warmup_is_shortened_in_trials_and_confirmed_only_on_the_real_schedule(tmp_path):
    result = search(
        quadratic, tmp_path, space={"warmup_steps": 300}, job_steps=600, budget={"trials": 12}
    )
    searched = result.trials.query("kind in ('search', 'scout')")
    assert set(searched.warmup_steps) == {20} and set(searched.job_warmup_steps) == {300}
    survivors = result.trials.query("outcome == 'stable'")
    assert (survivors.steps >= 2 * survivors.warmup_steps).all()
    assert (result.recommended.warmup_steps, result.confirmation.steps) == (300, 600)


def test_a_cell_with_no_run_of_its_own_says_so(tmp_path):
    space = {"warmup_steps": [0, 5, 10], "batch_size": [8, 16, 32, 64]}
    result = search(quadratic, tmp_path, space=space, budget={"trials": 9}, confirm=False)
    inferred = result.region.query("trials == 0 and lr_safe > 0")
    assert len(inferred) and inferred.reason.str.contains("no run of its own").all()
    assert result.verbose().count("?") == len(inferred) + 1


@pytest.mark.slow
def test_a_space_of_thousands_of_cells(tmp_path):
    space = {
        "warmup_steps": list(range(20)),
        "batch_size": [2**power for power in range(1, 8)],
        "params": {"curvature": [1.2**power for power in range(20)]},
    }
    result = search(quadratic, tmp_path, space=space, budget={"trials": 50}, confirm=False)
    errors = [
        octaves(*pair)
        for pair in zip(result.region.lr_limit, 2 / result.region["params.curvature"], strict=True)
    ]
    assert len(errors) == 2800
    assert sum(errors) / len(errors) < 0.5


@pytest.mark.slow
def test_among_equals_the_faster_is_recommended(tmp_path):
    def build(trial, *, wasted_matmuls=0):
        def loss(model, batch):
            for _ in range(wasted_matmuls):
                torch.ones(64, 64) @ torch.ones(64, 64)
            return faults.cross_entropy(model, batch)

        return faults.workload(faults.mlp(), loss=loss)

    space = {"warmup_steps": 0, "params": {"wasted_matmuls": [200, 0]}}
    result = search(build, tmp_path, space=space, budget={"trials": 10})
    assert result.recommended.params == {"wasted_matmuls": 0}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Low rates average its noise out best. Its runs with a warmup happen to be the slower."""

    def build(trial):
        def loss(model, batch):
            for _ in range(20 * bool(trial.warmup_steps)):
                torch.ones(64, 64) @ torch.ones(64, 64)
            return (model[0] - batch.mean(0)).square().mean() - batch.mean(0).square().mean()

        model = torch.nn.ParameterList([torch.full((200,), 0.3)])
        optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
        return ss.Workload(model=model, data=torch.randn(2048, 200), loss=loss, optimizer=optimizer)

    space = {"warmup_steps": [0, 20]}
    return search(build, tmp_path_factory.mktemp("noisy"), space=space, budget={"trials": 16})


def test_between_warmups_that_learn_alike_the_clock_does_not_choose(noisy):
    assert (
        noisy.recommended.warmup_steps == noisy.region.warmup_steps[noisy.region.lr_limit.argmax()]
    )


def test_a_recommendation_far_below_the_limit_says_why_and_is_not_blamed(noisy):
    assert noisy.margin > 4
    assert "we expect this one to end with the best" in repr(noisy)
    assert noisy.forecast.lr_best_high < noisy.forecast.lr_limit_low
    assert "Cause: " in noisy.verbose() and "Cause" not in repr(noisy)


def test_a_limit_far_above_the_usual_is_reached_in_a_few_trials(tmp_path):
    space = {"warmup_steps": 0, "params": {"curvature": 0.004}}
    result = search(quadratic, tmp_path, space=space, budget={"trials": 12}, confirm=False)
    assert octaves(result.region.lr_limit[0], 2 / 0.004) < 1


@pytest.mark.slow
def test_a_rate_that_spoils_a_fragile_checkpoint_is_not_called_safe(tmp_path):
    inputs = 1000 * torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(512, 1, generator=torch.Generator().manual_seed(1))

    def build(trial):
        model = torch.nn.Linear(64, 1, bias=False)
        torch.nn.init.constant_(model.weight, 2.5e-4)
        data = torch.utils.data.TensorDataset(inputs, model(inputs).detach() + noise)

        def loss(model, batch):
            return (model(batch[0]) - batch[1]).square().log1p().mean()

        return ss.Workload(model=model, data=data, loss=loss)

    result = search(build, tmp_path, space={"warmup_steps": 0}, budget={"trials": 12})
    untouched = fmean(trial_of(build, lr=1e-12).losses)
    assert fmean(trial_of(build, lr=result.region.lr_safe[0]).losses) < 1.5 * untouched
    assert fmean(trial_of(build, lr=result.recommended.lr).losses) < 1.1 * untouched


@pytest.mark.slow
def test_check_cures_a_short_warmup_by_warmup_alone(tmp_path):
    result = check(reader.build, tmp_path, baseline={"lr": 0.08, "warmup_steps": 2})
    assert result.baseline.verdict == "no_go"
    assert result.baseline.nonfinite > result.baseline.runs / 2
    cures = [*result.baseline.fixes, *result.baseline.partial_fixes]
    fixes = {axis: value for fix in cures for axis, value in fix.change.items()}
    assert 5 <= fixes["warmup_steps"] <= 50
    assert fixes["lr"] < 0.05
    assert all(fix.failures == 0 and fix.steps == 120 for fix in cures)
    assert result.diagnoses[0].cause == "warmup"


@pytest.mark.parametrize(
    ("lr", "verdict"), [(0.02, "go"), (0.2, "marginal"), (1.0, "no_go"), (1e-7, "no_go")]
)
def test_check_gives_its_verdict_for_about_ten_trials(tmp_path, lr, verdict):
    result = check(quadratic, tmp_path, baseline={"lr": lr})
    assert result.baseline.verdict == verdict
    assert result.cost.search_steps + result.cost.baseline_steps <= 13 * 40


def test_a_time_budget_ends_with_a_report_and_no_recommendation(tmp_path):
    result = search(faults.healthy, tmp_path, budget={"time": 2}, confirm={"runs": 10_000})
    assert (result.status, result.recommended) == ("inconclusive", None)
    assert "time budget" in (tmp_path / "report.html").read_text()
