import json

import inline
import lightning as L
import pytest
import torch
from integrations import lightning_modules as modules
from integrations.lightning_modules import SAMPLES, Net, as_dict, dataset, halving, scheduled
from manual import blocks
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

import stabsearch as ss
from stabsearch.core.trial import Outcome
from stabsearch.report.launch import launch_text

pytestmark = pytest.mark.filterwarnings("ignore")

LR = 0.05
SETTINGS = {"lr": LR, "warmup_steps": 0, "precision": "fp32", "batch_size": 8}


def quiet_trainer(**options):
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    return L.Trainer(accelerator="cpu", **dict.fromkeys(off, False) | options)


def in_order(batch_size):
    return DataLoader(dataset(), batch_size)


def shuffled(batch_size):
    return DataLoader(dataset(), batch_size, shuffle=True)


def context(**changes):
    fields = {**SETTINGS, "seed": 0, "device": torch.device("cpu"), "job_steps": 30}
    return ss.TrialContext(**fields | changes)


def factory_of(module=Net, data=in_order, size=5, **options):
    return lambda trial: ss.from_lightning(
        module(), trial, data(size), trainer=quiet_trainer(**options)
    )


def configured(configure):
    return lambda **options: Net(configure=configure, **options)


def launch_arguments(workload, settings):
    """The report's text, run as the Python that it is: Trainer's arguments, and any scheduler."""
    given, text = {}, launch_text(json.loads(json.dumps(workload.launch)), settings)
    warmup = next((line for line in text.splitlines() if "LinearLR" in line), "")
    exec(text.replace(warmup, ""), {"Trainer": given.update})
    return given, warmup


def step_losses(seen, accumulation):
    steps = {}
    for _, epoch, index, loss in seen:
        steps.setdefault((epoch, index // accumulation), []).append(loss)
    # Lightning also divides an epoch's short last step by the whole count.
    return [sum(losses) / accumulation for losses in steps.values()]


ACCUMULATING = {"size": 2, "accumulate_grad_batches": 3}
CASES = {
    "an optimizer": {},
    "a list of one": {"module": configured(lambda self: [SGD(self.parameters(), self.hparams.lr)])},
    "two lists, stepped each epoch": {"module": configured(scheduled(halving))},
    "a dict": {
        "module": configured(scheduled(halving, lambda o, s: {"optimizer": o, "lr_scheduler": s}))
    },
    "every fourth step": {
        "module": configured(scheduled(halving, as_dict(interval="step", frequency=4))),
        **ACCUMULATING,
    },
    "every second epoch": {"module": configured(scheduled(halving, as_dict(frequency=2)))},
    "estimated_stepping_batches": {
        "module": configured(scheduled(modules.one_cycle, as_dict(interval="step")))
    },
    "max_epochs": {"module": configured(scheduled(modules.cosine)), **ACCUMULATING},
    "a plateau of a training metric": {
        "module": configured(scheduled(modules.plateau, as_dict(monitor="train_loss")))
    },
    "shuffled": {"data": shuffled},
    "shuffled and accumulated": {"data": shuffled, **ACCUMULATING},
    "drop_last": {"data": lambda size: DataLoader(dataset(), size, drop_last=True), **ACCUMULATING},
    "a stream": {
        "module": configured(scheduled(halving)),
        "data": lambda size: DataLoader(modules.Stream(), size),
    },
    "a DataModule": {"data": modules.Data},
    "its own loader": {"module": modules.SelfFeeding, "data": lambda size: None},
    "two loaders": {"module": modules.Paired, "data": modules.paired_loaders, "size": 8},
    "clipping by norm": {"module": configured(scheduled(halving)), "gradient_clip_val": 0.2},
    "clipping by value": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    "hooks": {"module": modules.Hooked, "gradient_clip_val": 0.5, **ACCUMULATING},
    "manual optimisation": {"module": modules.Gan},
    "the default warmup": {"settings": {"warmup_steps": 7}},
    "bf16 weights": {"settings": {"precision": "bf16-true"}},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_first_losses_match_a_fit_launched_as_the_report_says(case, run):
    case, made = dict(case), []
    settings = SETTINGS | case.pop("settings", {})

    def factory(trial):
        made.append(factory_of(**case)(trial))
        return made[0]

    ours = run(factory, **settings)
    assert ours.outcome is Outcome.STABLE, ours.detail

    arguments, warmup = launch_arguments(made[0], settings)
    accumulation = arguments.get("accumulate_grad_batches", 1)
    torch.manual_seed(0)
    module, data = case.pop("module", Net)(lr=LR), case.pop("data", in_order)(8 // accumulation)
    if warmup:
        optimizer = module.configure_optimizers()
        module.configure = lambda self: as_dict(interval="step")(
            optimizer, eval(warmup, {"torch": torch, "optimizer": optimizer})
        )
    case.pop("size", None)
    trainer = quiet_trainer(**case | arguments)
    torch.manual_seed(0)
    trainer.fit(module, data)

    seen = made[0].model.seen
    assert torch.allclose(torch.tensor(seen), torch.tensor(module.seen[: len(seen)]), rtol=1e-5)
    if module.automatic_optimization:
        theirs = step_losses(module.seen, accumulation)[:20]
        assert ours.losses == pytest.approx(theirs, rel=1e-5)


class Absolute(lr_scheduler.LRScheduler):
    """Pays no heed to the optimizer's rate, as many hand-written schedulers do."""

    def __init__(self, optimizer, peak):
        self.peak = peak
        super().__init__(optimizer)

    def get_lr(self):
        return [self.peak / (1 + self.last_epoch), self.peak / 10]


def two_groups(peak, scheduler):
    def configure(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters()}]
        groups[1]["lr"] = peak / 10
        optimizer = SGD(groups, lr=peak)
        if scheduler is None:
            return optimizer
        return as_dict(interval="step")(optimizer, scheduler(optimizer, peak))

    return configure


@pytest.mark.parametrize(
    "scheduler",
    [None, Absolute, lambda o, peak: lr_scheduler.OneCycleLR(o, [peak, peak / 10], 30)],
    ids=["no scheduler", "absolute", "one cycle"],
)
def test_hard_coded_rates_are_scaled_alike(scheduler, run):
    # The lower hard-coded rate equals the trial's, and must not be taken for it.
    fixed = factory_of(configured(two_groups(0.625, scheduler)))
    following = run(
        lambda trial: ss.from_lightning(
            Net(trial.lr, two_groups(trial.lr, scheduler)), trial, in_order(5)
        ),
        lr=0.0625,
        warmup_steps=4,
    )
    assert len(following.losses) == 20
    assert run(fixed, lr=0.0625, warmup_steps=4).losses == pytest.approx(following.losses, rel=1e-5)
    launch = run(fixed, preflight=True, steps=3).dry_run.launch
    assert "the highest to 5e-2" in launch_text(launch, SETTINGS)


def test_a_multiple_of_the_rate_that_the_module_was_given_is_kept(run):
    def build(trial):
        module = Net(configure=lambda self: SGD(self.parameters(), 10 * self.options["rate"]))
        module.options = {"rate": trial.lr}
        return ss.from_lightning(module, trial, in_order(5))

    tenfold = factory_of(configured(lambda self: SGD(self.parameters(), self.hparams.lr)))
    assert run(build, lr=LR).losses == run(tenfold, lr=10 * LR).losses


def test_the_preflight_sees_which_axes_act(run):
    def dry_run(factory, **change):
        return run(factory, preflight=True, steps=3, **change).dry_run

    plain, own = factory_of(), factory_of(configured(two_groups(0.5, Absolute)))
    for factory in (plain, own):
        assert dry_run(factory, lr=0.02).rates != dry_run(factory).rates
        assert dry_run(factory, batch_size=16).shapes != dry_run(factory).shapes
    assert dry_run(plain, warmup_steps=9).rates != dry_run(plain).rates
    assert dry_run(own, warmup_steps=9).rates == dry_run(own).rates


@pytest.mark.slow
@pytest.mark.usefixtures("unfixed")
def test_the_job_and_the_baseline_are_the_trainers(tmp_path):
    factory = factory_of(lambda: Net(lr=0.02), max_epochs=15, **ACCUMULATING)
    result = inline.check(factory, tmp_path, job_steps=None, baseline=None)
    assert result.job_steps == 15 * 8
    assert {"lr": 0.02, "batch_size": 6}.items() <= result.baseline.settings.items()


@pytest.mark.slow
@pytest.mark.usefixtures("unfixed")
def test_a_rate_derived_from_the_modules_own_is_checked_at_its_real_size(tmp_path):
    def module():
        return Net(0.5, lambda self: SGD(self.parameters(), 64 * self.hparams.lr))

    result = inline.check(factory_of(module), tmp_path, baseline=None)
    assert (result.baseline.settings["lr"], result.baseline.verdict) == (32, "no_go")


def test_a_plateau_schedule_follows_the_held_out_loss(run):
    def module(configure):
        return factory_of(lambda: Validated(configure=configure))

    cut = run(module(scheduled(modules.plateau, as_dict(monitor="val_loss")))).losses
    held = run(module(scheduled(halving, lambda optimizer, _: optimizer))).losses
    assert cut[:13] == held[:13]
    assert cut[-1] != held[-1]


def test_a_rate_that_is_set_by_hand_is_not_swept(tmp_path):
    with pytest.raises(ss.StabsearchError, match="ignores lr"):
        inline.search(factory_of(ByHand), tmp_path)


def test_trial_seeds_differ_although_the_factory_seeds_everything(run):
    def module():
        torch.manual_seed(42)
        return Net()

    def own_generator(size):
        generator = torch.Generator().manual_seed(42)
        sampler = torch.utils.data.WeightedRandomSampler([1.0] * SAMPLES, SAMPLES, True, generator)
        return DataLoader(dataset(), size, sampler=sampler)

    def global_state(size):
        return DataLoader(dataset(), size, sampler=torch.utils.data.SubsetRandomSampler(range(40)))

    for data in (own_generator, global_state):
        first, again, other = (run(factory_of(module, data), seed=s, steps=2) for s in (1, 1, 2))
        assert first.losses == again.losses != other.losses


def test_a_check_names_the_sample_whose_gradient_is_not_finite(tmp_path):
    class Rooted(Net):
        def loss(self, batch):
            return (self.net(batch[0]) * batch[1]).square().sqrt().mean()

    def data(size):
        loader = shuffled(size)
        loader.dataset.tensors[1][17] = 0
        return loader

    result = inline.check(factory_of(Rooted, data, **ACCUMULATING), tmp_path, baseline=SETTINGS)
    assert result.baseline.verdict == "no_go"
    assert (result.diagnoses[0].phase, result.diagnoses[0].samples) == ("backward", [17])


def test_a_part_loaded_in_evaluation_mode_stays_there(run):
    module = Net()
    module.net.eval()
    assert run(factory_of(lambda: module), steps=2).outcome is Outcome.STABLE
    assert module.training and not module.net.training


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_fp16_gradients_are_unscaled_before_they_are_clipped(algorithm, run):
    class Faint(Net):
        def loss(self, batch):
            return super().loss(batch) / 100  # so that the first loss scale does not overflow

    module = lambda: Faint(configure=lambda self: SGD(self.parameters(), 1.0))  # noqa: E731
    factory = factory_of(module, gradient_clip_val=0.003, gradient_clip_algorithm=algorithm)
    full, half = (run(factory, lr=10, precision=name) for name in ("fp32", "fp16-mixed"))
    assert len(half.losses) == 20 and half.losses != full.losses
    assert half.losses == pytest.approx(full.losses, rel=0.01)


@pytest.mark.parametrize("module", [configured(scheduled(halving)), modules.Gan])
def test_a_rate_far_too_high_fails(module, run):
    assert run(factory_of(module), lr=1e30).outcome is Outcome.NONFINITE


def test_the_older_package_name_works_too(run):
    import pytorch_lightning

    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net().net

        def training_step(self, batch):
            return Net.loss(self, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    result = run(lambda trial: ss.from_lightning(Older(), trial, in_order(5)))
    assert result.losses == pytest.approx(run(factory_of()).losses, rel=1e-5)


class ByHand(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = 0.1


class Skipping(Net):
    def training_step(self, batch, batch_idx):
        return None


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ({"module": Skipping}, "no backward pass"),
        ({"module": configured(lambda self: None)}, "no optimizer"),
        ({"module": lambda: torch.nn.Linear(1, 1)}, "LightningModule first, not Linear"),
        ({"module": modules.Gan, "gradient_clip_val": 1}, "manual optimization"),
        ({"data": lambda size: None}, "Net has no `train_dataloader`"),
        ({"data": lambda size: dataset()}, "wrap it in a DataLoader"),
        ({"strategy": "ddp"}, "DDPStrategy"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(case, name, run):
    result = run(factory_of(**case), steps=2)
    assert result.outcome is Outcome.ERROR
    assert name in result.detail


def test_a_trial_writes_no_log_or_checkpoint(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = L.Trainer(callbacks=[L.pytorch.callbacks.EarlyStopping("val_loss")], max_epochs=3)
    result = run(lambda trial: ss.from_lightning(Net(), trial, shuffled(5), trainer=trainer))
    assert result.outcome is Outcome.STABLE, result.detail
    assert not list(tmp_path.iterdir())


def test_the_manuals_factory_runs(run):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return in_order(8)

    names = {"MyModule": Net, "MyDataModule": Data, "make_trainer": quiet_trainer}
    exec(blocks("factory.md", "python", "Hugging Face")[1], names)
    assert run(names["build"]).outcome is Outcome.STABLE


@pytest.mark.parametrize(("interval", "step"), [("step", 10), ("epoch", 60)])
def test_its_schedule_is_played_to_the_jobs_end(tmp_path, interval, step):
    def falls_through_zero(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda count: 1 - count / 10)

    module = configured(scheduled(falls_through_zero, as_dict(interval=interval)))
    factory = factory_of(module, shuffled)
    (found,) = inline.search(factory, tmp_path, space={"batch_size": 8}).diagnoses
    assert (found.cause, found.step) == ("bad_schedule", step)


class Validated(Net):
    def val_dataloader(self):
        return in_order(5)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 3 * self.loss(batch))
        return self.net(batch[0])


@pytest.mark.parametrize("given", [None, in_order(7)], ids=["its own loader", "one that is given"])
def test_the_held_out_loss_is_the_one_that_validate_logs(run, given):
    made = []

    def build(trial):
        made.append(Validated())
        return ss.from_lightning(made[-1], trial, in_order(5), validation=given)

    result, copy = run(build), Validated()
    copy.load_state_dict(made[0].state_dict())
    (own,) = quiet_trainer().validate(copy, verbose=False)
    assert result.held_out_loss == pytest.approx(own["val_loss"], rel=1e-4)
