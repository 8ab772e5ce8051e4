"""Jobs that stay finite and do not train, each beside its cure and its sound look-alikes."""

from dataclasses import replace

import pytest
import torch
from inline import check, diagnose, faults, search, silent
from torch.optim.lr_scheduler import LambdaLR

CASES = [
    (silent.rebuilt_model, {}, "untrained_weights", "No weight of the model is in the optimizer"),
    (silent.replaced_head, {}, "untrained_weights", "in no optimizer: 2.weight, 2.bias"),
    (silent.layers_in_a_list, {}, "untrained_weights", "blocks[0].weight"),
    (silent.reentrant_checkpoint, {}, "untrained_weights", "body.0.bias. They run inside a re-"),
    (silent.detached_body, {}, "untrained_weights", "no gradient reaches them: body.0.weight"),
    (silent.rounded_code, {}, "untrained_weights", "no gradient reaches them: body.0.weight"),
    (silent.broadcast_loss, {"lr": 0.05}, "not_learning", "F.mse_loss(model(batch[0]), batch[1])"),
    (silent.own_broadcast_loss, {"lr": 0.05}, "not_learning", "the model ignores its input"),
    (silent.masks_of_255, {}, "bad_target", "[0, 1], and these run from 0 to 255"),
    (silent.logits_as_log_probabilities, {}, "not_learning", "The loss is unbounded below"),
    (silent.negative_schedule, {}, "bad_schedule", "negative after step 80"),
    (
        silent.spent_schedule,
        {},
        "bad_schedule",
        "thousandth of the peak learning rate after step 67",
    ),
    (silent.short_schedule, {}, "bad_schedule", "raises (ValueError: Tried to step"),
    (silent.exits_on_some_seeds, {}, "exception", "It called sys.exit(1)."),
    (silent.relu_on_the_output, {}, "not_learning", "The fault follows the seed"),
    (silent.repeated_singular_values, {}, "unsafe_operation", "LinalgSvdBackward0"),
]
CURABLE = [
    (silent.overflowing_norm, {"precision": "fp16-mixed"}),
    (silent.shrinking_scale, {"lr": 0.05}),
    (silent.lonely_anchor, {}),
]


def named(value):
    return getattr(value, "__name__", "")


def checked(factory, folder, baseline, **config):
    return check(factory, folder, baseline={"lr": 0.01} | baseline, **config)


@pytest.mark.parametrize(("factory", "baseline", "cause", "words"), CASES, ids=named)
def test_a_spoilt_job_is_a_no_go_that_no_setting_cures(tmp_path, factory, baseline, cause, words):
    result = checked(factory, tmp_path, baseline)
    (found,) = result.diagnoses
    assert (result.baseline.verdict, result.baseline.fixes) == ("no_go", [])
    assert (found.cause, found.fixable_by_settings) == (cause, False)
    assert words in found.finding
    assert diagnose(tmp_path, target=factory)[0].cause == cause


@pytest.mark.parametrize(("factory", "cause"), [(c[0], c[2]) for c in CASES], ids=named)
@pytest.mark.slow
def test_a_sweep_of_it_recommends_nothing(tmp_path, factory, cause):
    # The usual ten confirming runs: three miss a fault of every other seed one time in eight.
    result = search(factory, tmp_path, space={"warmup_steps": 0}, confirm={"runs": 10})
    assert (result.status, result.diagnoses[0].cause) == ("no_stable_setting", cause)
    assert not (tmp_path / "recommended.yaml").exists()


@pytest.mark.parametrize(("factory", "cause"), [(c[0], c[2]) for c in CASES], ids=named)
@pytest.mark.slow
def test_the_default_budget_finds_it_too(tmp_path, factory, cause):
    result = search(factory, tmp_path, share="default", job_steps=20_000)
    assert (result.status, result.diagnoses[0].cause) == ("no_stable_setting", cause)


@pytest.mark.parametrize(("factory", "baseline"), [c[:2] for c in CASES] + CURABLE, ids=named)
@pytest.mark.slow
def test_its_cure_is_a_go(tmp_path, factory, baseline):
    result = checked(factory, tmp_path, baseline | {"params": {"cured": True}})
    assert (result.baseline.verdict, result.warnings) == ("go", [])


@pytest.mark.parametrize(
    ("factory", "params", "warning"),
    [
        (silent.unused_pooler, {}, "pooler.weight"),
        (silent.frozen_tower, {"how": "requires_grad"}, None),
        (silent.frozen_tower, {"how": "no_grad"}, "body.0.weight"),
        (silent.frozen_tower, {"how": "left_out"}, "body.0.weight"),
        (silent.experts, {}, "experts.0.weight"),
        (silent.zeroed_layers, {}, None),
        (silent.ignored_targets, {}, None),
        (silent.deep_floor, {}, None),
    ],
    ids=named,
)
@pytest.mark.slow
def test_what_may_be_meant_is_a_go_with_at_most_a_warning(tmp_path, factory, params, warning):
    result = checked(factory, tmp_path, {"params": params})
    assert result.baseline.verdict == "go"
    assert [warning in each for each in result.warnings] == [True] * bool(warning)


def test_an_audit_costs_a_few_steps_and_spares_the_search(tmp_path):
    result = search(silent.negative_schedule, tmp_path, job_steps=100_000)
    assert (result.diagnoses[0].step, result.cost.trials) == (80, 0)
    assert result.cost.preflight_steps < 20


@pytest.mark.parametrize("values", [[False, True], [True, False]])
@pytest.mark.parametrize("factory", [silent.replaced_head, silent.broadcast_loss], ids=named)
@pytest.mark.slow
def test_a_fault_of_one_param_rules_out_that_value_alone(tmp_path, factory, values):
    space = {"warmup_steps": 0, "params": {"cured": values}}
    result = search(factory, tmp_path, space=space, budget={"trials": 14})
    assert result.recommended.params == {"cured": True}
    assert {"params.cured": False} in [each.rules_out for each in result.diagnoses]


def test_a_swallowed_overflow_is_placed_and_another_precision_is_the_fix(tmp_path):
    result = checked(silent.overflowing_norm, tmp_path, {"precision": "fp16-mixed"})
    (found,) = result.diagnoses
    assert (result.baseline.verdict, found.cause, found.where) == ("no_go", "overflow", "1")
    assert "(values * values)" in found.finding
    assert [fix.change for fix in result.baseline.fixes] == [{"precision": "bf16-mixed"}]


def test_when_nothing_learns_in_half_precision_fp32_is_tried(tmp_path):
    def build(trial):
        """Its input underflows fp16, and nothing overflows."""
        model = silent.Stack(lambda body, inputs: body(inputs * 1e-9).float() * 1e4 * 1e5)
        model.body[0].requires_grad_(False).bias.zero_()
        return faults.workload(model)

    result = checked(build, tmp_path, {"precision": "fp16-mixed"})
    assert result.baseline.verdict == "no_go"
    assert result.diagnoses[0].rules_out == {"precision": "fp16-mixed"}
    assert "the same seed does in fp32" in result.diagnoses[0].finding


@pytest.mark.slow
def test_an_exception_in_mid_training_is_a_failure_with_its_first_line_and_place(tmp_path):
    result = checked(silent.shrinking_scale, tmp_path, {"lr": 0.05})
    verdict, found = result.baseline, result.diagnoses[0]
    assert (verdict.verdict, verdict.failures, verdict.crashed, verdict.lost) == ("no_go", 3, 3, 0)
    assert (found.cause, found.fixable_by_settings) == ("exception", True)
    assert found.finding.startswith("ValueError: Expected parameter scale")
    assert 60 < found.step < 80 and "torch.distributions.Normal" in found.where


@pytest.mark.slow
def test_a_loss_that_needs_company_is_cured_by_a_larger_batch(tmp_path):
    result = checked(silent.lonely_anchor, tmp_path, {})
    assert (result.baseline.verdict, result.diagnoses[0].fixable_by_settings) == ("no_go", True)
    assert [fix.change for fix in result.baseline.fixes] == [{"batch_size": 128}]
    assert "No setting will help" not in result.verbose()
    space = {"warmup_steps": 0, "batch_size": [32, 128]}
    assert search(silent.lonely_anchor, tmp_path / "run", space=space).recommended.batch_size == 128


def test_a_seed_that_never_learns_is_told_from_a_rate_even_where_it_has_gradients(tmp_path):
    def build(trial):
        inputs, labels = faults.points()
        return faults.workload(faults.mlp(), inputs * (trial.seed % 2), labels)

    result = checked(build, tmp_path, {})
    assert (result.baseline.verdict, result.diagnoses[0].cause) == ("no_go", "not_learning")
    assert "follows the seed" in result.diagnoses[0].finding


def test_torchs_warnings_are_shown_once_each_with_their_lines(tmp_path):
    result = checked(silent.sloppy_calls, tmp_path, {})
    first, second = result.warnings
    assert "degrees of freedom" in first and "correction=len(batch[0]))" in first
    assert "Implicit dimension" in second and "silent.py:" in second
    assert result.baseline.verdict == "go"


def test_a_resumed_schedule_is_played_only_to_the_jobs_end(tmp_path):
    def build(trial):
        return replace(silent.negative_schedule(trial, cured=True), start_step=500)

    config = {"job_steps": 1000, "confirm": {"runs": 3, "steps": 120}}
    assert checked(build, tmp_path, {}, **config).baseline.verdict == "go"


def test_a_peak_that_no_run_reaches_lowers_the_jobs_limit(tmp_path):
    def build(trial):
        """It diverges above lr 0.8 or so, and warms up over a tenth of the job."""
        work = faults.steep_regression(trial)
        rise = LambdaLR(work.optimizer, lambda step: min(1, 10 * (step + 1) / trial.job_steps))
        return replace(work, scheduler=rise)

    config = {"job_steps": 20_000, "confirm": {"runs": 3, "steps": 120}}
    result = checked(build, tmp_path, {"lr": 2.0}, **config)
    assert result.baseline.verdict == "marginal" and result.baseline.horizon.lr_safe_job < 0.8
    assert "peaks at step 2,000, 16.7x higher" in result.warnings[0]


@pytest.mark.parametrize("name", ["compile", "script"])
def test_a_compiled_model_is_not_taken_to_ignore_its_input(tmp_path, name):
    if name == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")

    def build(trial):
        model = faults.mlp()
        return faults.workload(
            torch.compile(model, backend="eager") if name == "compile" else torch.jit.script(model)
        )

    assert checked(build, tmp_path, {}).baseline.verdict == "go"


def test_a_head_outside_the_model_is_warned_of(tmp_path):
    def build(trial):
        head = torch.nn.Linear(4, 4)
        return faults.workload(
            faults.mlp(),
            loss=lambda model, batch: faults.F.cross_entropy(head(model(batch[0])), batch[1]),
        )

    assert "neither the model nor an optimizer" in checked(build, tmp_path, {}).warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 10, 18])  # on the last two, the search meets too few crashes
def test_a_lower_rate_that_only_delays_a_crash_is_not_recommended(tmp_path, seed):
    """Adam moves the scale by about the rate at each step, from 3.5 to 0."""
    result = search(silent.shrinking_scale, tmp_path, share="default", job_steps=20_000, seed=seed)
    assert result.recommended is None and result.forecast.lr_safe * 20_000 < 3.5
    assert "exception" in [each.cause for each in result.diagnoses]
