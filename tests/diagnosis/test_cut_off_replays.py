"""A replay that hangs, is killed or runs out of memory shows nothing, either way."""

from dataclasses import replace

import pytest
from synthetic import crashes_at, curve, evidence_of, finished, goes_nan, learns, trial

from stabsearch.core.summary import Fix
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.core.worker_reports import BadBatch, Origin, Remainder, Replay, ScanReport
from stabsearch.diagnosis.audit import Audits
from stabsearch.diagnosis.case import TINY_RATE, Case
from stabsearch.diagnosis.causes import learning_faults, rate_faults
from stabsearch.diagnosis.investigate import investigate
from stabsearch.diagnosis.scan import scan_data
from stabsearch.diagnosis.triage import Triage
from stabsearch.mapping.evidence import History

CUT_OFF = {
    "timeout": TrialResult(outcome=Outcome.TIMEOUT, steps=3),
    "oom": TrialResult(outcome=Outcome.OOM),
    "killed": TrialResult(outcome=Outcome.ERROR, steps=3, killed=True, crashed=True),
}
SUDDEN = replace(learns(20), outcome=Outcome.NONFINITE, phase="loss")


@pytest.fixture(params=CUT_OFF)
def cut_off(request):
    return CUT_OFF[request.param]


def case_of(result, answer, space=None, **cell):
    failed = trial(0.01, result, **cell)
    return Case(lambda specs: list(map(answer, specs)), evidence_of([failed], space), failed)


def diagnosed(*given, **cell):
    return investigate(case_of(*given, **cell), ScanReport())


def test_an_exception_is_not_said_to_have_gone_away(cut_off):
    found = diagnosed(crashes_at(20), lambda spec: cut_off)
    assert (found.cause, found.reproduced, found.replays) == ("exception", 0, 0)
    assert "did not repeat" not in found.advice
    assert (found.ruled_out, found.rules_out) == ([], None)
    assert "cut off" in found.finding


def test_a_tiny_rate_is_not_said_to_have_avoided_an_exception(cut_off):
    found = diagnosed(
        crashes_at(20), lambda spec: cut_off if spec.settings.lr == TINY_RATE else crashes_at(20)
    )
    assert (found.reproduced, found.ruled_out) == (1, [])
    assert "tiny one avoided it" not in found.advice


@pytest.mark.parametrize("traced_only", [True, False])
def test_a_nan_is_not_called_nondeterministic(cut_off, traced_only):
    def answer(spec):
        if spec.experiment.trace_step or not traced_only:
            return cut_off
        return learns() if spec.settings.lr == TINY_RATE else SUDDEN

    found = diagnosed(SUDDEN, answer)
    assert found.cause != "nondeterministic"
    assert found.reproduced == found.replays


@pytest.mark.parametrize("at_any_rate", [True, False])
def test_the_precision_is_not_ruled_out(cut_off, at_any_rate):
    def answer(spec):
        if spec.settings.cell.precision == "fp32":
            return cut_off
        return SUDDEN if at_any_rate or spec.settings.lr > TINY_RATE else learns()

    found = diagnosed(SUDDEN, answer, {"precision": "fp16-mixed"}, precision="fp16-mixed")
    assert not any("precision" in each for each in found.ruled_out)
    assert found.rules_out == ({"precision": "fp16-mixed"} if at_any_rate else None)


def test_cells_that_could_not_be_tried_are_not_excluded(cut_off):
    def answer(spec):
        return SUDDEN if spec.settings.cell.batch_size == 32 else cut_off

    found = diagnosed(SUDDEN, answer, {"batch_size": [32, 64]})
    assert found.rules_out == {"batch_size": 32}


@pytest.mark.parametrize(
    ("seen", "experiment", "claim"),
    [
        (Replay(carries_state=True), "reset_optimizer", "optimizer state"),
        (Replay(samples_seen={1}), "order_seed", "order of the data"),
        (Replay(remainder=Remainder(1, 32, 33, Origin())), "drop_last", "still failed"),
        (
            Replay(origin=Origin(phase="input"), batch=BadBatch(size=32, samples=[3])),
            "without_samples",
            "more than these",
        ),
        (Replay(origin=Origin(phase="input")), "skip_steps", "later batches fail"),
    ],
)
def test_a_cure_is_not_said_to_have_failed(cut_off, seen, experiment, claim):
    failure = replace(SUDDEN, replay=seen)
    assert claim in repr(diagnosed(SUDDEN, lambda spec: failure))

    def answer(spec):
        changes = vars(spec.experiment) | dict(spec.settings.cell.cures)
        return cut_off if changes.get(experiment) else failure

    found = diagnosed(SUDDEN, answer)
    assert claim not in repr(found)


@pytest.mark.parametrize("first_passes", [True, False])
def test_the_warmup_is_not_ruled_out(cut_off, first_passes):
    passes = iter([learns()] if first_passes else [])
    case = case_of(goes_nan(5), lambda spec: next(passes, cut_off))
    assert (rate_faults.short_warmup(case, None), case.ruled_out) == (None, [])


def test_a_warmup_that_was_never_run_is_not_ruled_out():
    case = case_of(goes_nan(5), None)
    lower = Fix.model_construct(change={"lr": 0.001})
    assert (rate_faults.short_warmup(case, [lower]), case.ruled_out) == (None, [])
    longer = trial(0.01, goes_nan(30), warmup_steps=20)
    case = Case(None, evidence_of([case.trial, longer], {"warmup_steps": [0, 20]}), case.trial)
    rate_faults.short_warmup(case, [lower])
    assert case.ruled_out == ["a warmup of 20 steps as the cure (it fails too)"]


def test_only_seeds_that_ran_are_counted(cut_off):
    dead = learns()
    dead.curves["grad_norm"] = [0.0] * 100
    found = learning_faults.no_gradient(case_of(dead, lambda spec: cut_off))
    assert found.evidence["seeds"] == 1
    assert "follows the seed" not in found.finding


def test_a_half_precision_is_not_said_to_learn_nothing(cut_off):
    def answer(spec):
        return learns(input_gain=1.0) if spec.settings.cell.precision == "fp32" else cut_off

    flat = finished(curve(2.3, 2.3))
    case = case_of(flat, answer, {"precision": "bf16-mixed"}, precision="bf16-mixed")
    assert learning_faults.nothing_learns(case) is None


def test_a_loss_that_runs_away_is_not_cleared(cut_off, tmp_path):
    runaway = trial(0.01, finished(curve(1.0, -100.0)))
    history = History(evidence_of([]).space, [runaway])
    triage = Triage(history, lambda specs: [cut_off] * len(specs), tmp_path, print)
    triage.look_into_suspects()
    assert triage.undiagnosed == [runaway]


def test_an_audit_or_a_scan_is_not_taken_to_have_passed(cut_off):
    space = evidence_of([]).space
    faults, warnings = Audits(space.plan, lambda specs: [cut_off]).of(space.targets[0].at(0.01))
    assert (faults, len(warnings)) == ([], 1)
    assert "not audited" in warnings[0]
    assert "not scanned" in scan_data(space, lambda specs: [cut_off]).warnings[0]


def test_later_batches_of_a_script_are_not_said_to_fail(cut_off):
    failure = replace(SUDDEN, replay=Replay(origin=Origin(phase="input")))
    case = case_of(SUDDEN, lambda spec: cut_off if spec.settings.cell.cures else failure)
    case.plan = replace(case.plan, command=["python", "train.py"])
    found = investigate(case, ScanReport())
    assert found.cause == "bad_batch"
    assert "the replay that tried it was cut off" in found.advice
