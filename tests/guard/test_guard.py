import io
import itertools
import json
import math
import pickle
import socket
import sys

import psutil
import pytest
import torch
from inline import faults, search, spec_of
from logs.log_forms import judge, read
from manual import blocks
from torch import nn

import stabsearch as ss
from stabsearch.judging.job_monitor import JobMonitor
from stabsearch.processes.job import Job
from stabsearch.training.loop import run_trial


def make(optimizer=torch.optim.AdamW, lr=0.01, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    return model, optimizer(model.parameters(), lr=lr)


def train(model, optimizer, guard, steps=10, spoil=lambda step, loss: loss, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(1, steps + 1):
        inputs = torch.randn(8, 4)
        loss = spoil(step, nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long()))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        guard.step(loss)


def broke(*arguments, **options):
    with pytest.raises(ss.TrainingBroke) as caught:
        train(*arguments, **options)
    return caught.value


def bad_gradient(loss):
    return loss + (loss - loss.detach()).sqrt()


def at(bad_step, change):
    return lambda step, loss: change(loss) if step == bad_step else loss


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


def test_a_resumed_guard_remembers_the_progress_that_was_lost():
    before, after, checkpoint = ss.Guard(), ss.Guard(), io.BytesIO()
    for step in range(100):
        before.step(0.1 + 2 * 0.9**step)
    torch.save(before.state_dict(), checkpoint)
    after.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    with pytest.raises(ss.TrainingBroke, match=r"stayed up\. It began at step 101"):
        for _ in range(300):
            after.step(2.1)


# As users' checkpoints hold it. Never edit it: add one for each new format.
FORMAT_1 = """{"format": 1, "steps": 43, "rules": {
"first": 2.1, "recent": [0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 2.1, 2.1, 2.1], "blown_steps": 0,
"blown_since": null, "opening": [2.1, 1.7, 1.38], "steps": [34, 35, 36, 37, 38, 39, 40, 41, 42, 43],
"first_step": 1, "may_rise": false, "due_loss": 0.0, "best": 0.1, "fall_steps": 13,
"overflow_since": null, "overflows": 0, "high_since": 41, "high_readings": 3, "high_count": 3,
"high": [2.1, 2.1, 2.1], "stride": 1}}"""


def test_a_state_of_the_first_release_still_loads():
    guard = ss.Guard()
    guard.load_state_dict(json.loads(FORMAT_1))
    rules = guard.state_dict()["rules"]
    assert (rules["start"], rules["base"], rules["rise"]["steps"]) == (2.1, 0.1, [41, 42, 43])
    with pytest.raises(ss.TrainingBroke, match=r"step 241: .* It began at step 41"):
        for _ in range(300):
            guard.step(2.1)


FORMAT_2 = """{"format": 2, "steps": 332, "rules": {"may_rise": false, "readings": 288,
"first_step": 1, "last_step": 332, "recent": [1.2, 1.2, 1.2, 1.2, 2.0, 2.0], "start": 2.3,
"base": 1.2, "noise": 0.0, "bar": 1.32, "fall_steps": 46, "rise": {"base": 1.2, "noise": 0.0,
"calm_readings": 20, "bar": 1.32, "last_calm_step": 330, "last_calm_loss": 1.2, "score": 2,
"readings": 2, "stride": 1, "steps": [331, 332], "losses": [2.0, 2.0]}, "risen": {"base": 0.4,
"bar": 0.44, "level": 1.2, "since": 101, "until": 305}, "swing": [305, 0.8], "exploded": null,
"zeros": null, "fell_to_zero": false}, "overflows": {"since": null, "count": 0},
"warnings": ["the loss rose from 0.4 at step 101 to 1.2, and has not come back"],
"rewinding": {"rewinds": [{"step": 45, "to_step": 0, "first_bad_step": 45, "steps_lost": 45,
"reason": "the loss is NaN", "lr_factor": 0.5, "lr_cap": null}], "tries": 2, "lr_factor": 0.5,
"lr_caps": [], "lr_ceilings": [], "held_rates": [0.1],
"gradient_peaks": [{"0/grad": 0.7}, 2.3, 330],
"name": "4dbaeed3", "snapshots": [[0, 0], [330, 285]]}}"""


def test_a_state_in_format_2_loads_whole():
    """It holds the fields of several dataclasses, so renaming one would change the format."""
    model, optimizer = make()
    guard = ss.Guard(model, optimizer, rewind=True)
    guard.load_state_dict(json.loads(FORMAT_2))
    assert guard.state_dict() == json.loads(FORMAT_2)
    train(model, optimizer, guard, steps=1)
    assert optimizer.param_groups[0]["lr"] == 0.005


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


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_models_buffers_are_watched():
    model = torch.jit.script(torch.nn.BatchNorm1d(2))
    guard = ss.Guard(model)
    model.running_var[0] = math.nan
    with pytest.raises(ss.TrainingBroke, match="running_var is not finite"):
        guard.step(1.0)


def test_the_state_holds_all_that_the_rules_remember():
    """But for a sweep's thresholds, and what only a log can show."""
    unsaved = vars(JobMonitor()).keys() - ss.Guard().state_dict()["rules"].keys()
    assert unsaved == {"expected", "behind", "counts_steps", "worse_than_chance"}


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"format": 3}, "in format 3, .* Upgrade"),
        ({}, "not a state"),
        (None, "not a state"),
        ({"format": 1, "steps": 3, "rules": {"first": 1.0}}, "not a state"),
    ],
)
def test_a_state_that_cannot_be_read_is_refused_and_changes_nothing(state, words):
    guard = ss.Guard()
    with pytest.raises(ss.StabsearchError, match=words):
        guard.load_state_dict(state)
    assert guard.state_dict() == ss.Guard().state_dict()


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


RANKS = """
import os, pathlib, torch, torch.distributed as dist, stabsearch as ss
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def rewound(model):
    # A gradient is NaN on rank 1 alone, and both go back to what they held before.
    optimizer = torch.optim.AdamW(model.parameters())
    del os.environ["STABSEARCH_TRIAL_FILE"]
    guard = ss.Guard(model, optimizer, rewind=True, snapshot_dir="snapshots")
    os.environ["STABSEARCH_TRIAL_FILE"] = "trial"
    held = {}
    for step in range(1, 43):
        loss = model(torch.randn(4, 2)).square().mean()
        optimizer.zero_grad()
        (loss * (float("nan") if (rank, step) == (1, 40) else 1)).backward()
        optimizer.step()
        guard.step(loss)
        tensors = [t for p in model.parameters() for t in (p, *optimizer.state[p].values())]
        held[step] = [getattr(t, "_local_tensor", t).tolist() for t in tensors]
    (rewind,) = guard.rewinds
    return held[40] == held[rewind.to_step] != held[42]


results = [rewound(model)]
if torch.__version__ >= "2.6":
    from torch.distributed.fsdp import fully_shard
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    results.append(rewound(fully_shard(torch.nn.Linear(2, 3), mesh=mesh)))
pathlib.Path(f"rewound{rank}").write_text(str(all(results)))
guard = ss.Guard(model, optimizer)
try:
    for step in range(1, 1000):
        loss = model(torch.randn(4, 2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # Added late, so that no gradient carries it to the other rank.
        guard.step(loss + float("nan") if (rank, step) == (1, 5) else loss)
except ss.TrainingBroke as error:
    pathlib.Path(f"rank{rank}").write_text(f"{os.getpid()} {error}")
    dist.barrier()
    raise
"""


def test_a_nan_on_one_rank_rewinds_or_stops_both(tmp_path):
    (tmp_path / "job.py").write_text(RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"STABSEARCH_TRIAL_FILE": "trial", "GLOO_SOCKET_IFNAME": loopback}
    with Job([*launcher, *address, "job.py"], cwd=tmp_path, env=env) as job:
        while job.read() is not None:
            pass
        assert job.exit_code == 1
        for rank in (0, 1):
            assert (tmp_path / f"rewound{rank}").read_text() == "True"
            pid, message = (tmp_path / f"rank{rank}").read_text().split(" ", 1)
            assert message == "Training broke at step 5: the loss is NaN on rank 1."
            assert not psutil.pid_exists(int(pid))
    records = [json.loads(line) for line in (tmp_path / "trial").read_text().splitlines()]
    assert [math.isnan(record["loss"]) for record in records] == [False] * 4 + [True]
