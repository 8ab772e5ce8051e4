import itertools
import math
import pickle

import pytest
import torch
from guard.small_job import at, bad_gradient, broke, make, train
from inline import faults, search, spec_of
from logs.log_forms import judge, read
from manual import blocks
from torch import nn

import stabsearch as ss
from stabsearch.runners.factory.loop import run_trial


@pytest.mark.parametrize("with_optimizer", [True, False])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, loss: loss * math.nan, "the loss is NaN"),
        (lambda model, loss: loss - math.inf, "the loss is infinite"),
        (lambda model, loss: bad_gradient(loss), "the gradient of 0.weight"),
        (lambda model, loss: (model[3].bias.data.fill_(math.inf), loss)[1], "3.bias"),
        (lambda model, loss: (model[1].running_var.data.fill_(math.nan), loss)[1], "running_var"),
    ],
)
def test_it_stops_at_the_very_step(change, reason, with_optimizer):
    model, optimizer = make()
    guard = ss.Guard(model, optimizer if with_optimizer else None)
    error = broke(model, optimizer, guard, spoil=at(7, lambda loss: change(model, loss)))
    assert error.step == 7 and reason in error.reason
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_model_that_moves_is_still_watched():
    model, optimizer = make()
    guard = ss.Guard(model, optimizer)
    train(model, optimizer, guard, steps=2)
    model.double()[1].running_mean.fill_(math.nan)
    with pytest.raises(ss.TrainingBroke, match="running_mean"):
        guard.step(1.0)


def test_half_weights_break_at_the_first_update():
    model = nn.Embedding(4, 2).half()
    optimizer = torch.optim.AdamW(model.parameters())
    guard = ss.Guard(model, optimizer)
    loss = model(torch.tensor(0)).sum()
    loss.backward()
    optimizer.step()
    with pytest.raises(ss.TrainingBroke, match="step 1: weight is not finite"):
        guard.step(loss)


@pytest.mark.parametrize(
    ("switch", "allowed", "stopped"),
    [("abort_on_nan_loss", math.nan, math.inf), ("abort_on_inf_loss", math.inf, math.nan)],
)
def test_the_switches_are_separate(switch, allowed, stopped):
    guard = ss.Guard(**{switch: False})
    guard.step(allowed)
    with pytest.raises(ss.TrainingBroke, match="step 2"):
        guard.step({"loss": torch.tensor(stopped), "other": 1.0})


def test_gradients_are_watched_without_the_parameters():
    model, optimizer = make()
    guard = ss.Guard(model, optimizer, abort_on_bad_parameters=False)
    assert broke(model, optimizer, guard, spoil=at(3, bad_gradient)).step == 3


def test_masks_and_huge_finite_weights_are_not_faults():
    model, optimizer = make()
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.huge = nn.Parameter(torch.full((9,), 1e38))
    guard = ss.Guard(model, optimizer)
    train(model, optimizer, guard)
    assert guard.state_dict()["steps"] == 10


@pytest.mark.parametrize("told", [True, False])
def test_a_scaler_may_settle_but_not_collapse(told):
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu")
    guard = ss.Guard(model, optimizer, scaler=scaler if told else None)

    def spoil(step, loss):
        return bad_gradient(loss) if step <= 8 or step >= 20 else loss

    error = broke(model, optimizer, guard, 99, spoil, scaler)
    assert (error.outcome, error.first_bad_step) == ("diverged", 20)


def test_no_false_alarm_in_varied_real_runs():
    optimizers = [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop]
    losses = [
        lambda step, loss: loss,
        lambda step, loss: loss - 5,
        lambda step, loss: loss * 1e-4,
        lambda step, loss: loss * torch.empty(()).exponential_(),
        lambda step, loss: loss + 500 * (3 <= step <= 6),
        lambda step, loss: loss * 0 + 1 + 0.3 * math.sin(step / 5),
    ]
    runs = list(itertools.product(optimizers, [1e-4, 1e-2, 0.1], losses, [False, True]))
    for seed, (kind, lr, loss, scaled) in enumerate(runs):
        model, optimizer = make(kind, lr, seed)
        # So high a scale overflows at first, as in fp16.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, enabled=scaled)
        guard = ss.Guard(model, optimizer, scaler=scaler)
        train(model, optimizer, guard, 50, loss, scaler)
    assert len(runs) > 100 and guard.state_dict()["steps"] == 50


def test_a_rise_that_may_be_meant_is_warned_of_once(caplog):
    guard = ss.Guard()
    for loss in [2.3, *[0.4] * 99, *[1.2] * 900]:
        guard.step(loss)
    assert guard.warnings == ["the loss rose from 0.4 at step 101 to 1.2, and has not come back"]
    assert caplog.text.count("has not come back") == 1


def test_in_a_factorys_trial_it_does_not_rewind():
    def build(trial):
        model, optimizer = make()
        guard = ss.Guard(model, optimizer, rewind=True)
        return faults.workload(faults.mlp(), loss=lambda *_: guard.step(math.nan))

    assert "Training broke at step 1" in run_trial(build, spec_of(), torch.device("cpu")).detail


def test_a_mask_that_is_unfrozen_later_is_still_a_mask():
    model = torch.nn.ParameterDict({"mask": torch.tensor([0, -math.inf])}).requires_grad_(False)
    guard = ss.Guard(model)
    model.requires_grad_(True)
    guard.step(1.0)
    assert guard.state_dict()["steps"] == 1


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_models_buffers_are_watched():
    model = torch.jit.script(torch.nn.BatchNorm1d(2))
    guard = ss.Guard(model)
    model.running_var[0] = math.nan
    with pytest.raises(ss.TrainingBroke, match="running_var is not finite"):
        guard.step(1.0)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    def build(trial):
        model = nn.Linear(2, 1)
        return ss.Workload(
            model=model,
            data=torch.randn(64, 2),
            loss=lambda model, inputs: (model(inputs) - 3 - inputs[:, :1]).square().mean(),
            optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
        )

    folder = tmp_path_factory.mktemp("sweep")
    space = {"lr": {"low": 0.01, "high": 9}, "warmup_steps": 0, "batch_size": 8}
    search(build, folder, space=space, trial_steps=20, job_steps=40)
    return folder


def never_learn(guard, steps):
    for _ in range(steps):
        guard.step(20.0)
    return guard


def test_thresholds_come_from_a_real_sweep(sweep):
    with pytest.raises(ss.TrainingBroke, match="where the sweep's runs reached"):
        never_learn(ss.Guard(sweep=sweep), 400)


def test_a_resumed_job_chooses_its_own_thresholds(sweep):
    held, free = ss.Guard(sweep=sweep), ss.Guard()
    held.load_state_dict(never_learn(ss.Guard(), 150).state_dict())
    with pytest.raises(ss.TrainingBroke, match="where the sweep's runs reached"):
        never_learn(held, 400)
    free.load_state_dict(never_learn(ss.Guard(sweep=sweep), 150).state_dict())
    never_learn(free, 400)


def test_the_manuals_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer = make()
    loader = [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(4)]
    names = {"ss": ss, "torch": torch, "model": model, "optimizer": optimizer, "loader": loader}
    names["criterion"] = nn.CrossEntropyLoss()
    loop, checkpoint = blocks("guard.md", "python")[:2]
    exec(loop + checkpoint, names)
    assert names["guard"].state_dict()["steps"] == 4
    loader[2][0].fill_(math.nan)
    with pytest.raises(ss.TrainingBroke, match="step 3: the loss is NaN"):
        exec(loop, names)


def test_bad_input_is_explained(tmp_path):
    for mistake, words in [
        (lambda: ss.Guard(sweep=tmp_path), "report.json"),
        (lambda: ss.Guard(make()[1]), "model must be"),
        (lambda: ss.Guard().step([]), "takes a number"),
    ]:
        with pytest.raises(ss.StabsearchError, match=words):
            mistake()


def test_in_a_swept_script_it_reports_each_step(tmp_path, monkeypatch):
    monkeypatch.setenv("STABSEARCH_TRIAL_FILE", str(tmp_path / "trial"))
    model, optimizer = make()
    broke(model, optimizer, ss.Guard(model, optimizer), spoil=at(4, bad_gradient))
    events = read((tmp_path / "trial").read_bytes())
    assert [(event.step, event.lr) for event in events] == [(n, 0.01) for n in range(1, 5)]
    assert events[0].grad_norm > 0 and math.isnan(events[3].grad_norm)
    alarm = judge((tmp_path / "trial").read_bytes())
    assert (alarm.outcome, alarm.step) == ("nonfinite", 4) and "gradient" in alarm.detail


def test_in_a_swept_script_a_group_may_have_no_rate(tmp_path, monkeypatch):
    """As under Hugging Face's Adafactor, which works out its own."""

    class OwnRate(torch.optim.Optimizer):
        def __init__(self, weights, lr):
            super().__init__(weights, {"lr": None})

        def step(self):
            pass

    monkeypatch.setenv("STABSEARCH_TRIAL_FILE", str(tmp_path / "trial"))
    model, optimizer = make(OwnRate)
    train(model, optimizer, ss.Guard(model, optimizer), steps=2)
    assert [event.step for event in read((tmp_path / "trial").read_bytes())] == [1, 2]
