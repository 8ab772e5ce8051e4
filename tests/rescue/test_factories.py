from dataclasses import replace
from functools import partial

import inline
import pytest
import resumed
import torch
from resumed import BAD_STEP, RATE

import stabsearch as ss

JOB_STEPS = 600


def rescue(out, fault, within=150, **config):
    factory = partial(resumed.build, fault=fault)
    config = {"job_steps": JOB_STEPS, "baseline": {"lr": RATE}} | config
    return inline.rescue(factory, out, within=within, **config)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return rescue(tmp_path_factory.mktemp("healthy"), "")


@pytest.fixture(scope="module")
def clean_loss(healthy):
    return resumed.held_out_loss(inline.train(healthy).model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "step", "cures"),
    [
        ("nan", "bad_batch", BAD_STEP, {"skip_spikes"}),
        ("labels", "bad_batch", BAD_STEP, {"skip_steps", "skip_spikes"}),
        ("leap", "learning_rate", BAD_STEP + 2, {"max_lr"}),
        ("state", "stale_state", 2, {"reset_optimizer"}),
    ],
)
def test_the_cause_is_found_and_the_cured_job_ends_like_a_clean_one(
    tmp_path, clean_loss, fault, cause, step, cures
):
    result = rescue(tmp_path, fault)
    assert (result.command, result.baseline.verdict) == ("rescue", "no_go")
    assert result.diagnoses[0].cause == cause
    assert result.diagnoses[0].step == pytest.approx(step, abs=2)
    assert set(result.baseline.fixes[0].change.cures) <= cures
    assert result.baseline.fixes[0].steps > 1.3 * step
    assert result.cost.steps <= 10 * max(result.baseline.failed_steps[0], 60)
    assert result.baseline.fixes[0].code in result.verbose().replace("\n    ", "\n")

    steps = []
    trained = inline.train(result, on_step=lambda step, *_: steps.append(step))
    assert steps[-1] == JOB_STEPS
    assert resumed.held_out_loss(trained.model) < 1.05 * clean_loss


@pytest.mark.slow
def test_a_cure_is_launched_exactly_as_it_was_tested(tmp_path):
    result = rescue(tmp_path, "nan")
    tested = next(t for t in result._summary.trials if t.number == result.baseline.fixes[0].trial)
    launched = {}
    inline.train(result, on_step=lambda step, loss, _: launched.update({step: loss}))
    assert BAD_STEP not in launched
    page = (tmp_path / "report.html").read_text()
    assert "cure 1: skip any step" in page
    assert "Where training is stable" not in page
    for step, loss in tested.result.points("loss"):
        assert launched[step] == pytest.approx(loss, rel=1e-6)


def test_a_break_that_does_not_come_again_is_said_to_lie_elsewhere(healthy):
    assert (healthy.baseline.verdict, healthy._summary.exit_code) == ("marginal", 3)
    assert "did not come again" in healthy.baseline.reason
    assert "device" in healthy.baseline.reason
    assert not (healthy.baseline.fixes or healthy.diagnoses)
    assert healthy.cost.steps < 2 * 150


@pytest.mark.slow
def test_data_that_gets_harder_for_good_is_not_skipped(tmp_path):
    result = rescue(tmp_path, "harder")
    assert result.baseline.verdict == "marginal"
    assert "the data changes" in result.baseline.reason
    assert result.diagnoses[0].step == pytest.approx(BAD_STEP, abs=3)
    assert not result.baseline.fixes


@pytest.mark.slow
def test_a_break_is_found_beyond_a_change_of_data(tmp_path):
    result = rescue(tmp_path, "harder, nan", within=320)
    assert (result.diagnoses[0].cause, result.diagnoses[0].step) == ("bad_batch", 3 * BAD_STEP)
    assert result.baseline.fixes


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("nan for good", "bad_batch", "from step 100"),
        ("raises", "exception", "from step 100"),
        ("dead", "not_learning", "earlier checkpoint"),
    ],
)
def test_what_fails_without_training_has_no_cure(tmp_path, fault, cause, words):
    result = rescue(tmp_path, fault)
    assert (result.baseline.verdict, result.baseline.fixes) == ("no_go", [])
    assert (result.diagnoses[0].cause, result.diagnoses[0].ruled_out) == (cause, [])
    assert words in repr(result)


@pytest.mark.slow
def test_a_rise_is_seen_in_a_step_with_two_losses(tmp_path):
    def build(trial):
        workload = resumed.build(trial, fault="labels")
        model = workload.model
        optimizers = [torch.optim.Adam(part.parameters(), RATE) for part in (model[:3], model[3:])]

        def step(context, batch):
            for optimizer in optimizers:
                context.backward(resumed.classify(model, batch), optimizer)
                context.update(optimizer)

        return ss.Workload(model=model, batches=workload.batches, step=step, optimizer=optimizers)

    result = inline.rescue(build, tmp_path, within=150, job_steps=200, baseline={"lr": RATE})
    assert (result.baseline.verdict, result.diagnoses[0].cause) == ("no_go", "bad_batch")


@pytest.mark.slow
def test_an_option_that_the_job_changes_is_held_where_it_was(tmp_path):
    def build(trial):
        workload = resumed.build(trial)
        optimizer = torch.optim.SGD(workload.model.parameters(), trial.lr, momentum=0.5)

        def schedule(step):
            if step == BAD_STEP:
                optimizer.param_groups[0]["momentum"] = 1.2
            return 1.0

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        return replace(workload, optimizer=optimizer, scheduler=scheduler)

    result = inline.rescue(build, tmp_path, within=200, job_steps=400, baseline={"lr": 0.01})
    assert result.diagnoses[0].cause == "bad_schedule"
    assert "momentum from 0.5 to 1.2" in result.diagnoses[0].finding
    assert result.baseline.fixes[0].change.optimizer == {"momentum": 0.5}


def climbing(trial, operation, start):
    """One weight rises by the learning rate at every step, until `operation` overflows."""
    model = resumed.restored()[0]
    model.power = torch.nn.Parameter(torch.tensor(start))

    def loss(model, batch):
        scale = operation(model.power)
        return resumed.classify(model, batch) - 1e-3 * (scale / scale.detach() - 1)

    optimizer = torch.optim.Adam(model.parameters(), trial.lr)
    data = torch.utils.data.TensorDataset(*resumed.samples())
    return ss.Workload(model=model, data=data, loss=loss, optimizer=optimizer)


def test_a_rate_is_a_cure_only_if_the_job_ends_before_it_gets_as_far(tmp_path):
    factory = partial(climbing, operation=lambda power: 2**power, start=127.0)
    result = inline.rescue(factory, tmp_path, within=150, job_steps=1500, baseline={"lr": 0.01})
    assert result.diagnoses[0].where == "pow"
    assert 127 + 1500 * result.baseline.fixes[0].change.lr < 128


def test_a_break_that_is_forecast_beyond_the_run_is_no_go(tmp_path):
    factory = partial(climbing, operation=torch.exp, start=80.0)
    result = inline.rescue(factory, tmp_path, within=150, job_steps=1200, baseline={"lr": 0.01})
    assert (result.baseline.verdict, result.diagnoses[0].cause) == ("no_go", "overflow")
    assert "stabsearch launch" not in repr(result)


@pytest.mark.slow
def test_the_rate_is_lowered_beyond_the_first_that_holds(tmp_path, clean_loss):
    def build(trial):
        workload = resumed.build(trial)
        optimizer = torch.optim.SGD(workload.model.parameters(), trial.lr, momentum=0.9)
        return replace(workload, optimizer=optimizer, scheduler=None)

    result = inline.rescue(build, tmp_path, within=150, job_steps=JOB_STEPS, baseline={"lr": 3.0})
    assert resumed.held_out_loss(inline.train(result).model) < 1.4 * clean_loss


@pytest.mark.slow
def test_a_budget_that_is_set_is_kept_and_the_report_says_what_was_not_tried(tmp_path):
    result = rescue(tmp_path, "nan", budget={"steps": 400})
    assert result.cost.steps <= 400
    assert result.baseline.verdict == "no_go"
    assert not result.baseline.fixes
    assert "budget" in repr(result)


@pytest.mark.slow
def test_the_same_command_again_trains_nothing_new(tmp_path):
    first, again = rescue(tmp_path, "leap"), rescue(tmp_path, "leap")
    assert again.baseline == first.baseline
    assert again.cost.trials == first.cost.trials
    assert ss.load(tmp_path).baseline == first.baseline


def test_samples_go_on_in_the_order_of_the_job_that_was_trained(tmp_path):
    def build(trial, start_step):
        def loss(model, batch):
            model.order.append(batch[0][0, 0].item())
            return resumed.classify(model, batch)

        model = resumed.network()
        model.order = []
        data = torch.utils.data.TensorDataset(*resumed.samples())
        return ss.Workload(model=model, data=data, loss=loss, start_step=start_step)

    def order_from(start):
        config = {"within": 60, "job_steps": 200, "baseline": {"lr": RATE}}
        result = inline.rescue(partial(build, start_step=start), tmp_path / str(start), **config)
        return inline.train(result).model.order

    assert order_from(150)[:50] == order_from(0)[150:]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"job_steps": None}, "steps that remain"),
        ({"within": 601}, "more than the steps that remain"),
        ({"within": 0}, "above 0"),
        ({"baseline": None}, "baseline.lr is missing"),
    ],
)
def test_what_is_missing_is_named(tmp_path, config, words):
    with pytest.raises(ss.StabsearchError, match=words):
        rescue(tmp_path, "", **config)


def test_a_rescue_and_a_check_do_not_share_a_folder(healthy):
    factory = partial(resumed.build, fault="")
    with pytest.raises(ss.StabsearchError, match="cannot share"):
        inline.check(factory, healthy.folder, baseline={"lr": RATE}, job_steps=JOB_STEPS)
