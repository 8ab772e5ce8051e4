"""A job that recovers by itself."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from guard.rewinding_job import Job, decay, kill_at_100
from logs.log_forms import judge
from manual import blocks
from torch import nn
from torch.optim import lr_scheduler as schedulers

import stabsearch as ss


def test_a_healthy_job_is_bit_identical():
    plain, rewinding = (Job(schedule=decay, rewind=on).train(130) for on in (False, True))
    assert plain.state() == rewinding.state() and rewinding.guard.rewinds == []


@pytest.mark.parametrize("on_disk", [False, True])
def test_all_of_the_state_goes_back_and_the_rewind_is_logged(tmp_path, caplog, on_disk):
    options = {"schedule": decay, "scaled": True, "snapshot_dir": tmp_path if on_disk else None}
    job = Job(**options).train(70, nan=[70])
    assert job.state() == Job(schedule=decay, scaled=True).train(50).state()
    (rewind,) = job.guard.rewinds
    assert (rewind.step, rewind.to_step, rewind.steps_lost, rewind.lr_factor) == (70, 50, 20, 1)
    assert "rewound from step 70 to step 50, losing 20 steps: the loss is NaN" in caplog.text


def test_a_snapshot_is_not_trusted_at_once():
    assert Job().train(53, nan=[53]).guard.rewinds[0].to_step == 25


def test_a_first_batch_that_is_nan_leaves_the_weights_that_were_loaded():
    job = Job()
    job.model[0].bias.data.fill_(3.0)
    first, norm = job.train(1, nan=[1]).model[:2]
    assert first.bias.eq(3).all() and norm.running_var.eq(1).all() and not job.optimizer.state


def test_a_second_break_goes_further_back_and_lowers_the_rate_until_it_gives_up():
    job = Job(max_rewinds=3)
    with pytest.raises(ss.TrainingBroke, match=r"step 105: .* again after 3 rewinds in a row"):
        job.train(200, nan=[90, 95, 100, 105])
    found = [(each.to_step, each.lr_factor) for each in job.guard.rewinds]
    assert found == [(75, 1), (50, 0.5), (25, 0.25)]


@pytest.mark.parametrize("nan", [[70, 71, 72], range(60, 600, 50)])
def test_bad_batches_in_a_row_or_far_apart_leave_the_rate_alone(nan):
    job = Job().train(max(nan) + 1, nan=nan)
    assert len(job.guard.rewinds) == len(nan) and set(job.rates) == {0.01}


SCHEDULES = {
    "none": None,
    "chained": decay,
    "lambda": lambda each: schedulers.LambdaLR(each, lambda step: np.float64(0.99) ** step),
    "cosine": lambda each: schedulers.CosineAnnealingLR(each, 200),
    "one cycle": lambda each: schedulers.OneCycleLR(each, 0.01, total_steps=200),
    "sequence": lambda each: schedulers.SequentialLR(
        each, [schedulers.LinearLR(each, total_iters=30), decay(each)], [30]
    ),
}


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_is_halved_through_any_scheduler(name, given, tmp_path):
    scheduled = Job(schedule=SCHEDULES[name]).train(66).rates
    options = {"snapshot_dir": tmp_path} if given else {"scheduler": None}
    job = Job(schedule=SCHEDULES[name], **options).train(65, nan=[40, 45])
    resumes = job.guard.rewinds[-1].to_step if given else 45
    assert job.rates[45:] == pytest.approx([each / 2 for each in scheduled[resumes:][:20]])
    assert job.optimizer.param_groups[0]["lr"] == pytest.approx(scheduled[resumes + 20])


def test_a_rate_that_is_set_by_hand_is_lowered_once():
    def by_hand(job):
        job.optimizer.param_groups[0]["lr"] = 1 / (100 + job.step)

    job = Job().train(50, nan=[40, 45], before=by_hand)
    assert job.rates[45:] == pytest.approx([0.5 / (100 + step) for step in range(46, 51)])


def test_a_skipped_update_does_not_lower_it_twice():
    job = Job(schedule=decay, scaled=True).train(60, nan=[40, 45], nan_gradient=[50])
    assert job.rates[-1] == pytest.approx(0.005 * 0.99**14)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_a_loud_batch_is_undone(optimizer):
    (rewind,) = Job(optimizer).train(80, loud=[70]).guard.rewinds
    assert (rewind.first_bad_step, rewind.to_step) == (70, 50) and "one batch" in rewind.reason


def test_a_loud_batch_that_was_clipped_did_no_harm():
    job = Job()
    clip = lambda *_: nn.utils.clip_grad_norm_(job.model.parameters(), 1.0) and None  # noqa: E731
    job.optimizer.register_step_pre_hook(clip)
    assert job.train(80, loud=[70]).guard.rewinds == []


def test_a_surge_in_the_schedule_is_capped():
    def surge(optimizer):
        return schedulers.LambdaLR(optimizer, lambda step: 1e4 if step >= 70 else 1)

    job = Job(schedule=surge).train(160)
    (rewind,) = job.guard.rewinds
    assert (rewind.to_step, rewind.lr_cap) == (50, 0.01) and job.loss() < 0.4
    assert job.rates[rewind.step :] == pytest.approx([0.01] * (160 - rewind.step))


def test_a_dead_model_is_stopped_or_brought_back():
    with pytest.raises(ss.TrainingBroke, match="same for every input") as caught:
        Job(rewind=False).train(300, before=kill_at_100)
    assert 97 <= caught.value.first_bad_step <= 100 and caught.value.step < 150
    job = Job().train(200, before=kill_at_100)
    assert job.guard.rewinds[0].to_step == 75 and job.loss() < 0.4


def test_a_warmup_that_kills_twice_climbs_no_further():
    def kill_above_a_rate(optimizer, *_):
        if optimizer.param_groups[0]["lr"] > 0.008:
            job.model[1].bias.data.fill_(-50)

    job = Job(schedule=lambda each: schedulers.LambdaLR(each, lambda step: (step + 1) / 120))
    job.optimizer.register_step_pre_hook(kill_above_a_rate)
    rewinds = job.train(450).guard.rewinds
    assert [each.lr_factor for each in rewinds] == [1, 0.5] and job.loss() < 0.4
    assert job.rates[-1] == pytest.approx(rewinds[-1].lr_cap / 2)


def test_a_compiled_model_is_not_hooked_and_its_gradients_tell(monkeypatch):
    monkeypatch.setitem(torch._dynamo.utils.counters, "stats", {"calls_captured": 1})
    with pytest.raises(ss.TrainingBroke, match="gradients vanished"):
        Job(rewind=False).train(300, before=kill_at_100)


def test_a_model_can_be_copied_while_the_guard_listens():
    job = Job().train(3)
    assert job.model[0]._forward_hooks
    for twin in (copy.deepcopy(job.model), pickle.loads(pickle.dumps(job.model))):
        twin(torch.ones(8, 4)).sum().backward()
    assert not job.train(4).model[0]._forward_hooks


def test_a_model_that_is_pickled_while_the_guard_listens_loads_without_stabsearch():
    job = Job().train(3)
    assert job.model[0]._forward_hooks and b"stabsearch" not in pickle.dumps(job.model)


def test_a_loaded_state_replaces_what_the_guard_saw_of_a_dead_model():
    job, healthy = Job(rewind=False), Job(rewind=False).train(150)
    with pytest.raises(ss.TrainingBroke):
        job.train(300, before=kill_at_100)
    for part, other in zip(job.parts(), healthy.parts(), strict=True):
        part.load_state_dict(other.state_dict())
    job.step = 150
    assert job.train(200).guard.warnings == []


@pytest.mark.parametrize("nan", [[], [1]])
def test_it_says_once_that_it_rewinds_even_if_the_first_step_breaks(capsys, nan):
    """`watch` goes by this line to leave a break to the job's own guard."""
    Job().train(5, nan=nan)
    assert capsys.readouterr().err.count("rewinding is on") == 1


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_restart_carries_on_with_the_lowered_rate(tmp_path, on_disk):
    options = {"schedule": decay, "snapshot_dir": tmp_path if on_disk else None}
    job = Job(**options).train(90, nan=[40, 45])
    again = job.restarted(**options).train(93)
    assert again.guard.rewinds == job.guard.rewinds and again.state() == job.train(93).state()
    assert (again.train(95, nan=[95]).guard.rewinds[-1].to_step < 90) == on_disk


def test_weights_that_are_unfrozen_later_go_back_too():
    def unfreeze(job):
        job.model.requires_grad_(job.step >= 60)[3].requires_grad_(True)

    job = Job()
    first = job.model[0].weight.clone()
    assert job.train(65, nan=[65], before=unfreeze).model[0].weight.equal(first)


def test_weights_that_are_frozen_at_each_snapshot_go_back_too():
    def alternate(job):
        job.model.requires_grad_(job.step % 5 > 0)[3].requires_grad_(True)

    job, twin = Job().train(70, nan=[70], before=alternate), Job().train(50, before=alternate)
    assert job.state() == twin.state()


def test_a_scheduler_that_counts_epochs_stays_with_the_loop():
    job = Job(schedule=decay)
    scheduler, job.scheduler = job.scheduler, None
    job.train(80, nan=[65, 70], before=lambda job: job.step % 10 == 1 and scheduler.step())
    assert scheduler.last_epoch == 8 and job.rates[-1] == pytest.approx(0.005 * 0.99**8)


def test_a_scheduler_that_steps_after_the_guard_is_lowered_once():
    job = Job(schedule=decay)
    scheduler, job.scheduler = job.scheduler, None
    job.train(60, nan=[40, 45], before=lambda job: scheduler.step())
    assert job.rates[-1] == pytest.approx(0.005 * 0.99**scheduler.last_epoch)


def test_it_gives_up_on_a_break_that_it_never_gets_past():
    def spoilt(optimizer):
        return schedulers.LambdaLR(optimizer, lambda step: math.inf if step > 120 else 1)

    with pytest.raises(ss.TrainingBroke, match="after 4 rewinds in a row"):
        Job(schedule=spoilt, max_rewinds=4).train(900)


def test_snapshots_stay_within_their_allowance(tmp_path):
    (tmp_path / "notes.txt").touch()
    Job(snapshot_dir=tmp_path, snapshot_gb=5e-6, snapshot_every=5).train(40)  # each is 1.9 kB
    assert len(list(tmp_path.glob("*.pt"))) == 2 and (tmp_path / "notes.txt").exists()
    with pytest.raises(ss.StabsearchError, match="Raise snapshot_gb, or give snapshot_dir"):
        Job(snapshot_gb=3e-6).train(1)


def test_bad_options_are_explained(tmp_path):
    (tmp_path / "file").touch()
    for mistake, words in [
        (lambda: ss.Guard(rewind=True), "needs the model"),
        (lambda: Job(max_rewinds=0), "max_rewinds must be a positive integer"),
        (lambda: Job(scheduler=math.cos), "scheduler needs state_dict"),
        (lambda: Job(snapshot_dir=tmp_path / "file").train(1), "give another snapshot_dir"),
    ]:
        with pytest.raises(ss.StabsearchError, match=words):
            mistake()


def test_it_is_off_in_a_swept_script(tmp_path, monkeypatch):
    monkeypatch.setenv("STABSEARCH_TRIAL_FILE", str(tmp_path / "trial"))
    with pytest.raises(ss.TrainingBroke, match=r"step 30: the loss is NaN\.$"):
        Job().train(40, nan=[30])


def test_a_log_of_a_job_that_rewinds_is_broken_only_if_it_gives_up(capsys):
    job = Job().train(30, nan=[30])
    log = f"{capsys.readouterr().err}step 29 loss 0.3\nstep 30 loss nan\n"
    assert judge(f"{log}stabsearch: {job.guard.rewinds[0]}\nstep 31 loss 0.4\n") is None
    assert judge(f"{log}step 31 loss 0.4\n") is None and judge(log).step == 30
    assert judge(f"{log}TrainingBroke: Training broke at step 30: NaN\nstep 31 loss 1\n")


def test_the_manuals_loop():
    job = Job(schedule=decay, rewind=False)
    loader = [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(4)]
    loader[2][0].fill_(math.nan)
    names = vars(job) | {"ss": ss, "loader": loader, "criterion": nn.CrossEntropyLoss()}
    exec(blocks("guard.md", "python", "Rewinding")[0], names)
    assert [each.step for each in names["guard"].rewinds] == [3]
