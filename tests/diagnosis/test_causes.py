import sys

import numpy as np
import pytest
import synthetic
from inline import ROOT, check, diagnose, faults, search

import stabsearch as ss
from stabsearch.diagnosis.case import Case

BAD_INDEX = [faults.BAD_INDEX]
VERDICT_ONLY = {"confirm": False}


@pytest.mark.parametrize(
    ("factory", "cause", "phase", "where", "samples", "words"),
    [
        (faults.nan_pixel, "bad_sample", "input", "batch[0]", BAD_INDEX, "without them"),
        (faults.silent_clip, "bad_sample", "input", "batch['audio']", BAD_INDEX, "transforms"),
        (faults.zero_width_box, "bad_sample", "loss", "log", BAD_INDEX, "batch[1].log()"),
        (
            faults.short_ctc_input,
            "bad_sample",
            "loss",
            "ctc_loss",
            BAD_INDEX,
            "length 1 is too short for its target of length 2",
        ),
        (
            faults.padded_attention,
            "bad_sample",
            "forward",
            "attention",
            BAD_INDEX,
            "row 0 is fully masked",
        ),
        (faults.extreme_pixel, "bad_sample", "input", "batch[0]", BAD_INDEX, "reaches 1e+06"),
        (faults.log_of_zero, "unsafe_operation", "loss", "log", [], ".log().mean()"),
        (faults.sqrt_at_zero, "unsafe_operation", "backward", "SqrtBackward0", [], ".sqrt()"),
        (
            faults.spoilt_statistics,
            "bad_buffer",
            "buffer",
            "0.running_var",
            BAD_INDEX,
            "loss stayed finite",
        ),
        (faults.bad_checkpoint, "bad_initial_state", "init", "2.bias", [], "before the first step"),
        (faults.damaged_moments, "stale_state", "update", "0.weight", [], "With fresh state"),
        (faults.timed_fault, "unknown", "loss", "mul", [], "the order of the data"),
    ],
)
def test_a_fault_that_no_setting_cures_is_named_within_ten_trials(
    tmp_path, factory, cause, phase, where, samples, words
):
    result = search(factory, tmp_path, space={"warmup_steps": [0, 10], "batch_size": [32, 64]})
    found = result.diagnoses[0]
    assert (found.cause, found.phase, found.where, found.samples) == (cause, phase, where, samples)
    assert (result.status, found.fixable_by_settings) == ("no_stable_setting", False)
    assert words in result.verbose()
    assert result.cost.trials <= 10
    assert result.cost.diagnosis_steps <= 10 * 40
    assert not (tmp_path / "recommended.yaml").exists()


def test_a_batch_with_no_supervised_token(tmp_path):
    found = search(faults.truncated_labels, tmp_path, space={"batch_size": 1}).diagnoses[0]
    assert (found.cause, found.phase, found.samples) == ("bad_sample", "loss", BAD_INDEX)
    assert "no supervised token" in found.finding


def test_stray_randomness_is_given_as_a_rate(tmp_path):
    found = search(faults.stray_randomness, tmp_path, trial_steps=120).diagnoses[0]
    assert found.cause == "nondeterministic"
    assert f"{found.reproduced} of {found.replays} replays" in found.finding


def test_a_bad_sample_that_trials_dodge_is_found_by_the_scan(tmp_path):
    rare = {"params": {"count": 40_000}}
    result = search(faults.nan_pixel, tmp_path / "run", space=rare, scan={"time": 120})
    assert (result.status, result.diagnoses[0].samples) == ("no_stable_setting", BAD_INDEX)
    assert result.data_scan.share == 1
    saved = np.load(tmp_path / "run" / result.diagnoses[0].evidence["batch_file"])
    assert saved["samples"][np.isnan(saved["batch[0]"]).any(1)].tolist() == BAD_INDEX
    checked = check(faults.nan_pixel, tmp_path / "check", baseline={"lr": 0.01, **rare})
    assert (checked.baseline.verdict, checked.baseline.fixes) == ("no_go", [])


def test_a_param_that_avoids_the_fault_is_still_recommended(tmp_path):
    space = {"warmup_steps": 0, "params": {"value": ["nan", "0.5"]}}
    result = search(faults.nan_pixel, tmp_path, space=space, budget={"trials": 10})
    assert result.recommended.params == {"value": "0.5"}


@pytest.mark.parametrize("count", [129, 3201])
def test_a_last_batch_of_one_is_found_even_beyond_a_trials_end(tmp_path, count):
    space = {"warmup_steps": 0, "batch_size": [32, 60], "params": {"count": count}}
    result = search(faults.lone_last_sample, tmp_path, space=space, budget={"trials": 8})
    (found,) = [each for each in result.diagnoses if each.cause == "batch_remainder"]
    assert f"{count:,} samples modulo batch size 32" in found.finding
    assert "drop_last" in found.advice
    assert result.recommended.batch_size == 60


@pytest.mark.parametrize(
    ("factory", "lr", "precision", "cause", "phase", "where", "words"),
    [
        (faults.steep_regression, 3, "fp32", "learning_rate", None, None, "Half of the runs fail"),
        (faults.attention, 1.5, "fp32", "attention_growth", None, "attention", "QK-norm"),
        (
            faults.large_activations,
            0.01,
            "fp16-mixed",
            "overflow",
            "forward",
            "wide",
            "in fp32 its output reaches",
        ),
        (
            faults.healthy,
            0.01,
            "fp16-true",
            "optimizer_underflow",
            "update",
            "0.weight",
            "ms a step",
        ),
        (
            faults.healthy,
            2e-5,
            "bf16-true",
            "lost_updates",
            None,
            None,
            "% of the weights never moved",
        ),
        (
            faults.overflowing_gradient,
            0.01,
            "fp16-mixed",
            "loss_scale",
            "backward",
            "ToCopyBackward0",
            "0 updates were applied and 31 skipped",
        ),
    ],
)
def test_a_fault_of_the_settings_is_named(
    tmp_path, factory, lr, precision, cause, phase, where, words
):
    result = check(factory, tmp_path, baseline={"lr": lr, "precision": precision}, **VERDICT_ONLY)
    found = result.diagnoses[0]
    assert (found.cause, found.phase, found.where) == (cause, phase, where)
    assert (result.baseline.verdict, found.fixable_by_settings) == ("no_go", True)
    assert words in result.verbose()


@pytest.mark.parametrize(
    ("factory", "baseline"),
    [
        (faults.healthy, {"lr": 2e-3}),
        (faults.early_spike, {"lr": 0.03}),
        (faults.negative_loss, {"lr": 0.01}),
        (faults.converged_checkpoint, {"lr": 1e-3}),
        (faults.noisy_loss, {"lr": 0.01}),
        (faults.gan, {"lr": 1e-3}),
        (faults.masked_missing_values, {"lr": 0.01}),
        (faults.padded_attention, {"lr": 0.01, "params": {"all_padding": False}}),
    ],
)
@pytest.mark.slow
def test_what_only_looks_like_a_failure_raises_no_alarm(tmp_path, factory, baseline):
    result = check(factory, tmp_path, baseline=baseline)
    assert (result.baseline.verdict, result.warnings) == ("go", [])
    assert all(each.fixable_by_settings for each in result.diagnoses)


def test_a_scalers_first_skips_are_no_failure(tmp_path):
    def build(trial):
        return faults.workload(faults.mlp(), loss=lambda *args: 50 * faults.cross_entropy(*args))

    result = check(build, tmp_path, baseline={"lr": 0.01, "precision": "fp16-mixed"})
    assert result.trials.query("kind == 'confirm'").skipped_updates.max() > 0
    assert result.baseline.verdict == "go"


def test_activations_close_to_fp16s_limit_are_flagged(tmp_path):
    baseline = {"lr": 0.01, "precision": "fp16-mixed", "params": {"gain": 1e4}}
    result = check(faults.large_activations, tmp_path, baseline=baseline)
    assert result.baseline.failures == 0
    assert "close to fp16's limit" in result.warnings[0]


def test_a_loss_that_is_nan_only_in_evaluation_mode_is_flagged(tmp_path):
    def build(trial):
        def loss(model, batch):
            return faults.cross_entropy(model, batch) / model.training

        return faults.workload(faults.mlp(), loss=loss)

    result = check(build, tmp_path, baseline={"lr": 0.01}, **VERDICT_ONLY)
    assert "In evaluation mode the loss is not finite" in result.warnings[0]


def test_any_one_trial_is_diagnosed_again_once_its_factory_is_passed(tmp_path):
    first = search(faults.sqrt_at_zero, tmp_path).diagnoses[0]
    with pytest.raises(ss.StabsearchError, match="Pass it again"):
        diagnose(tmp_path)
    with pytest.raises(ss.StabsearchError, match="no finished trial 99"):
        diagnose(tmp_path, trial=99, target=faults.sqrt_at_zero)
    (again,) = diagnose(tmp_path, trial=first.trial, target=faults.sqrt_at_zero)
    assert (again.cause, again.finding) == (first.cause, first.finding)


@pytest.mark.parametrize(
    ("command", "name", "cause", "words"),
    [
        (check, "clip", "optimizer_underflow", "Fix: use bf16-mixed"),
        (search, "umap", "stale_state", "No setting is stable"),
        (search, "onetrainer", "bad_sample", "samples at indices 41, 207, 388 of the dataset"),
    ],
)
@pytest.mark.slow
def test_the_worked_examples(tmp_path, monkeypatch, command, name, cause, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = command(ROOT / "configs" / f"{name}.yaml", tmp_path)
    assert result.diagnoses[0].cause == cause
    assert words in result.verbose()
    assert name != "onetrainer" or "digit_207.tiff" in result.diagnoses[0].finding


def test_a_collapse_is_not_reproduced_by_a_replay_that_merely_finishes():
    dead, good = (synthetic.finished(synthetic.curve(2.3, end, end)) for end in (2.3, 0.3))
    trials = [synthetic.trial(0.01, synthetic.learns()), synthetic.trial(1.0, dead)]
    for replay, reproduced in [(dead, 1), (good, 0)]:
        case = Case(lambda specs, replay=replay: [replay], synthetic.evidence_of(trials), trials[1])
        case.count_replays(case.judged(case.spec()))
        assert case.reproduced == reproduced
