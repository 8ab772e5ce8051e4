"""A rewind restores whatever training changes, or the job stops."""

import copy
import math

import pytest
import torch
from guard.rewinding_job import Job, kill_at_100
from torch import nn
from torch.optim.swa_utils import AveragedModel

import stabsearch as ss


def fine_tune():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(4, 128), nn.Linear(128, 128)).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Linear(128, 2))
    return model, torch.optim.AdamW(model[1].parameters(), lr=0.01)


def train(model, optimizer, guard, steps, after=id, nan=None):
    """The last batch is NaN, unless `nan` names another. `after` follows each update."""
    for step in range(1, steps + 1):
        inputs = torch.randn(8, 4) * (math.nan if step == (nan or steps) else 1)
        loss = (model(inputs) - inputs[:, :2]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after(step)
        guard.step(loss)


def goes_back(model, optimizer, guard, steps, read, after=id):
    """Whether `read()` is, after a NaN in the last batch, what it was at the step gone back to."""
    history = {0: repr(read())}

    def note(step):
        after(step)
        history[step] = repr(read())

    train(model, optimizer, guard, steps, note)
    (rewind,) = guard.rewinds
    return repr(read()) == history[rewind.to_step] != history[steps]


def values(module):
    return [each.flatten()[:9].tolist() for each in module.state_dict().values()]


def follow(average, model):
    for own, other in zip(average.parameters(), model.parameters(), strict=True):
        own.data.lerp_(other.data, 0.1)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("begins", "steps"), [(1, 5), (1, 70), (60, 70), (30, 70)])
def test_an_average_beside_a_frozen_backbone(tmp_path, on_disk, begins, steps):
    model, optimizer = fine_tune()
    ema = copy.deepcopy(model).requires_grad_(False)
    folder = tmp_path if on_disk else None
    guard = ss.Guard([model, ema], optimizer, rewind=True, snapshot_dir=folder)

    def after(step):
        if step >= begins:
            follow(ema, model)

    assert goes_back(model, optimizer, guard, steps, lambda: values(ema), after)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.mul_(0.99),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.roll(1, 0)),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 0.99, False)),
    ],
    ids=["in place", "reordered", "replaced"],
)
def test_a_frozen_weight_that_is_changed_by_hand(change):
    model, optimizer = fine_tune()
    guard = ss.Guard(model, optimizer, rewind=True)
    frozen = model[0]
    assert goes_back(
        model, optimizer, guard, 45, lambda: values(frozen), lambda _: change(frozen[1])
    )


def test_a_base_that_never_changes_is_in_no_snapshot(tmp_path):
    model, optimizer = fine_tune()
    guard = ss.Guard(model, optimizer, rewind=True, snapshot_dir=tmp_path)
    train(model, optimizer, guard, 90)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < model[0][1].weight.nbytes


def test_it_stops_where_a_frozen_weight_changed_and_there_was_no_room_for_it():
    model, optimizer = fine_tune()
    guard = ss.Guard(model, optimizer, rewind=True, snapshot_gb=2e-5)
    train(model, optimizer, guard, 3, nan=-1)
    with pytest.raises(ss.TrainingBroke, match=r"holds 0\.1\.weight, which has changed"):
        train(model, optimizer, guard, 9, lambda _: model[0][1].weight.data.mul_(0.99))


@pytest.mark.parametrize("rewind", [False, True])
def test_a_nan_in_an_average_alone(rewind):
    model, optimizer = fine_tune()
    ema = copy.deepcopy(model).requires_grad_(False)
    guard = ss.Guard([model, ema], optimizer, rewind=rewind)

    def spoil(step):
        if step == 7:
            ema[0][1].weight.data[3, 3] = math.nan

    if rewind:
        train(model, optimizer, guard, 7, spoil, nan=-1)
        assert ema[0][1].weight.isfinite().all()
    else:
        with pytest.raises(ss.TrainingBroke, match=r"step 7: model\[1\]\.0\.1\.weight is not"):
            train(model, optimizer, guard, 7, spoil, nan=-1)


class Remembering(nn.Module):
    """It passes its input on, and keeps statistics of it in one of several ways."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.extra = {"total": torch.zeros(()), "count": 0}
        self.centre = torch.zeros(2)
        self.register_buffer("bank", torch.zeros(1))
        self.register_buffer("codes", torch.zeros(2**17, dtype=torch.uint8))

    def forward(self, inputs):
        mean = inputs.detach().mean()
        if self.way == "extra":
            self.extra = {"total": self.extra["total"] + mean, "count": self.extra["count"] + 1}
        elif self.way == "centre":
            self.centre = 0.9 * self.centre + 0.1 * mean
        elif self.way == "bank":
            self.bank = torch.cat([self.bank, mean[None]])
        else:
            self.codes += 1
        return inputs

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("way", ["extra", "centre", "bank", "codes"])
def test_a_modules_other_state(way, tmp_path):
    model, optimizer = fine_tune()
    model.append(Remembering(way))
    guard = ss.Guard(model, optimizer, rewind=True, snapshot_dir=tmp_path)
    assert goes_back(model, optimizer, guard, 45, lambda: getattr(model[2], way))


@pytest.mark.parametrize("way", ["extra", "centre"])
def test_state_that_the_first_batch_spoilt(way):
    model, optimizer = fine_tune()
    model.append(Remembering(way))
    guard = ss.Guard(model, optimizer, rewind=True)
    assert goes_back(model, optimizer, guard, 1, lambda: getattr(model[2], way))


def test_a_large_cache_that_appears_later_does_not_cost_a_snapshot():
    model, optimizer = fine_tune()
    guard = ss.Guard(model, optimizer, rewind=True)
    train(model, optimizer, guard, 45, lambda step: setattr(model, "cache", torch.randn(2**17)))
    assert guard.rewinds[0].to_step == 25


def test_a_group_that_is_added_outside_the_model():
    model, optimizer = fine_tune()
    first, second = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    other = torch.optim.SGD([first], lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    guard = ss.Guard(model, [optimizer, other], scheduler=scheduler, rewind=True)
    model.register_forward_hook(lambda _, inputs, output: output * first * second)

    def after(step):
        other.step()
        other.zero_grad()
        if step == 40:
            optimizer.add_param_group({"params": [second], "initial_lr": 0.01})
            scheduler.base_lrs.append(0.01)
        scheduler.step()

    assert goes_back(model, optimizer, guard, 45, lambda: (first.item(), second.item()), after)
    assert scheduler.base_lrs == [0.01, 0.01]


def test_an_average_that_joins_the_model_after_the_snapshot_stops_the_job():
    model, optimizer = fine_tune()
    whole = nn.ModuleDict({"model": model})
    guard = ss.Guard(whole, optimizer, rewind=True)

    def after(step):
        if step == 40:
            whole["ema"] = copy.deepcopy(model).requires_grad_(False)
        if step >= 40:
            follow(whole["ema"], model)

    with pytest.raises(ss.TrainingBroke, match="holds ema"):
        train(model, optimizer, guard, 45, after)


class Quantized(torch.Tensor):
    """Like torchao's weights: it says that it is a float, and offers only a linear layer."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes = codes
        self.scale = scale

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].codes.float() * args[1].scale, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(args[0].codes, args[0].scale)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("size", [2, 128])
def test_a_quantized_base(dtype, size):
    base = nn.Linear(4, size).requires_grad_(False)
    codes = (base.weight * 100).to(dtype)
    base.weight = nn.Parameter(Quantized(codes, torch.tensor(0.01)), requires_grad=False)
    base.bare = nn.Parameter(codes.clone(), requires_grad=False)
    model = nn.Sequential(base, nn.Linear(size, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    guard = ss.Guard(model, optimizer, rewind=True)
    assert goes_back(model, optimizer, guard, 45, lambda: values(model[1]))
    base.weight.scale.fill_(math.nan)
    with pytest.raises(ss.TrainingBroke, match=r"0\.weight is not finite"):
        ss.Guard(model, optimizer).step(1.0)


def averaged_model(model):
    ema = AveragedModel(model)
    return ema, lambda _: ema.update_parameters(model)


def deep_copy(model):
    ema = copy.deepcopy(model)
    return ema, lambda _: follow(ema, model)


def bare_tensors(model):
    weights = [each.data for each in model.parameters()]
    ema = [each.clone() for each in weights]
    return ema, lambda _: torch._foreach_lerp_(ema, weights, 0.1)


@pytest.mark.parametrize("make", [averaged_model, deep_copy, bare_tensors])
def test_an_average_goes_back_if_it_is_given_and_else_stops_the_job(make):
    model, optimizer = fine_tune()
    ema, update = make(model)
    guard = ss.Guard(model, optimizer, rewind=True)
    with pytest.raises(ss.TrainingBroke, match=r"step 45: .* not given\. .* averages=ema"):
        train(model, optimizer, guard, 45, update)
    assert "averages=ema" in guard.warnings[0]

    model, optimizer = fine_tune()
    given, update = make(model)  # the spoilt one is still about, and is not this job's
    guard = ss.Guard(model, optimizer, rewind=True, averages=given)
    read = (lambda: given[-1].tolist()) if make is bare_tensors else (lambda: values(given))
    assert goes_back(model, optimizer, guard, 45, read, update) and ema


def test_an_average_of_new_tensors_stops_the_job_a_step_later():
    model, optimizer = fine_tune()
    ema = {}

    def update(step):
        for name, weight in model.state_dict().items():
            ema[name] = 0.9 * ema.get(name, weight) + 0.1 * weight

    with pytest.raises(ss.TrainingBroke, match=r"step 10: .* not given is not finite"):
        train(model, optimizer, ss.Guard(model, optimizer, rewind=True), 20, update, nan=9)


def test_an_average_that_took_in_a_dead_model_stops_the_job():
    job = Job()
    ema = copy.deepcopy(job.model)
    with pytest.raises(ss.TrainingBroke, match=r"same for every input, and .* not given"):
        job.train(200, before=lambda job: (follow(ema, job.model), kill_at_100(job)))


def test_the_best_weights_so_far_and_logged_gradients_stop_nothing():
    job = Job()
    best, logged = copy.deepcopy(job.model), []

    def log(*_):
        logged[:] = [each.grad.clone() for each in job.model.parameters()]

    def before(job):
        if job.step in (20, 90):
            best.load_state_dict(job.model.state_dict())
        kill_at_100(job)

    job.optimizer.register_step_post_hook(log)
    assert len(job.train(200, nan=[45], before=before).guard.rewinds) == 2
