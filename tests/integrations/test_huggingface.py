import json
from contextlib import suppress

import inline
import pytest
import torch
import transformers
from integrations.trainer_parts import (
    OwnGroups,
    Penalised,
    Stream,
    TwoPasses,
    classifier,
    gpt,
    lora,
    pad,
    samples,
    summed_loss,
)
from manual import blocks
from peft import LoraConfig, get_peft_model
from transformers import (
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import stabsearch as ss
from stabsearch.core.trial import Outcome
from stabsearch.judging.curves import read
from stabsearch.report.launch import launch_text

SETTINGS = {"lr": 0.01, "warmup_steps": 5, "precision": "fp32", "batch_size": 8}


@pytest.fixture
def make(tmp_path):
    def make_trainer(kind=Trainer, parts=dict, **arguments):
        if newer := arguments.keys() - TrainingArguments.__dataclass_fields__.keys():
            assert transformers.__version__.startswith("4."), newer
            pytest.skip(f"transformers 4 has no {min(newer)}")
        fixed = {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        args = TrainingArguments(tmp_path, weight_decay=0.3, **fixed, **(usual | arguments))
        parts = {"data_collator": pad, "train_dataset": samples()} | parts()
        return kind(
            args=args,
            **(parts if {"model", "model_init"} & set(parts) else parts | {"model": gpt()}),
        )

    return make_trainer


def factory_of(make, **case):
    return lambda trial: ss.from_trainer(make(**case), trial)


def context(**changes):
    fields = {**SETTINGS, "seed": 0, "device": torch.device("cpu"), "job_steps": 30}
    return ss.TrialContext(**fields | changes)


def launch_arguments(workload, settings):
    """The report's text, run as the Python that it is."""
    given = {}
    launch = json.loads(json.dumps(workload.launch))
    exec(launch_text(launch, settings), {"TrainingArguments": given.update})
    return given


CASES = {
    "accumulation weighted by tokens": {},
    "no accumulation": {"gradient_accumulation_steps": 1},
    "micro-batches that do not divide the batch": {"per_device_train_batch_size": 3},
    "lora": {"parts": lora},
    "classifier": {"parts": classifier},
    "label smoothing": {"label_smoothing_factor": 0.2},
    "compute_loss_func": {"parts": lambda: {"compute_loss_func": summed_loss}},
    "compute_loss override": {"kind": Penalised},
    "create_optimizer override": {"kind": OwnGroups},
    "cosine and tight clipping": {
        "lr_scheduler_type": "cosine",
        "max_grad_norm": 0.1,
        "optim": "sgd",
    },
    "constant and no clipping": {"lr_scheduler_type": "constant", "max_grad_norm": 0},
    "activation checkpointing": {"activation_checkpointing": True},
    "sequential": {"train_sampling_strategy": "sequential"},
    "drop_last": {"train_sampling_strategy": "sequential", "dataloader_drop_last": True},
    "stream": {"parts": lambda: {"train_dataset": Stream()}, "max_steps": 99},
    "model_init": {"parts": lambda: {"model_init": lambda: gpt()}, "seed": 0},
    "bf16": {"kind": Penalised, "precision": "bf16-mixed"},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_first_losses_match_a_trainer_launched_as_the_report_says(case, make, run):
    case = dict(case)
    settings = SETTINGS | {"precision": case.pop("precision", "fp32")}
    ours = run(factory_of(make, **case), **settings)

    workload = factory_of(make, **case)(context(**settings))
    arguments = launch_arguments(workload, settings)
    torch.manual_seed(0)
    trainer = make(**case | arguments | {"seed": 0, "data_seed": 0})
    trainer.train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert ours.outcome is Outcome.STABLE, ours.detail
    assert ours.losses == pytest.approx(theirs[:20], rel=1e-4)


def test_trial_seeds_differ_although_the_trainer_reseeds(make, run):
    def same_start():
        torch.manual_seed(1)
        return {"model": gpt(dropout=0.3)}

    factory = factory_of(make, parts=same_start, train_sampling_strategy="sequential")
    first, again, other = (run(factory, seed=seed, steps=3).losses for seed in (1, 1, 2))
    assert first == again
    assert first[0] != other[0]


@pytest.mark.parametrize(
    "case",
    [
        {"parts": lambda: {"model_init": lambda: gpt()}, "train_sampling_strategy": "sequential"},
        {
            "parts": lambda: {"model": torch.manual_seed(1) and gpt()},
            "data_seed": 3,
            "dataloader_drop_last": True,
        },
    ],
    ids=["model_init", "the Trainer's own shuffling"],
)
def test_the_trials_seed_replaces_the_trainers(case, make, run):
    first, other = (run(factory_of(make, **case), seed=seed, steps=1).losses for seed in (1, 2))
    assert first[0] != pytest.approx(other[0], abs=1e-5)


def test_a_check_names_the_bad_sample(make, tmp_path):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return inputs.pop("weight").mean() * super().compute_loss(model, inputs)

    def parts():
        rows = [{"input_ids": row["input_ids"], "weight": 1.0} for row in samples()]
        rows[17]["weight"] = float("nan")
        weights = lambda rows: {"weight": torch.tensor([row["weight"] for row in rows])}  # noqa: E731
        return {"train_dataset": rows, "data_collator": lambda rows: pad(rows) | weights(rows)}

    factory = factory_of(make, kind=Weighted, parts=parts, remove_unused_columns=False)
    result = inline.check(factory, tmp_path / "sweep", baseline=SETTINGS)
    assert result.baseline.verdict == "no_go"
    assert (result.diagnoses[0].cause, result.diagnoses[0].samples) == ("bad_sample", [17])


def test_a_training_step_of_its_own_gives_the_very_same_weights(make, run):
    made = []

    def build(trial):
        made.append(ss.from_trainer(make(kind=TwoPasses), trial))
        return made[-1]

    run(build, steps=5, job_steps=5, warmup_steps=2)
    torch.manual_seed(0)
    arguments = {"learning_rate": 0.01, "max_steps": 5, "warmup_steps": 2, "data_seed": 0}
    own = make(kind=TwoPasses, seed=0, **arguments)
    own.train()
    torch.testing.assert_close(made[0].model.state_dict(), own.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("unfixed")
def test_the_job_and_the_baseline_are_the_trainers(make, tmp_path):
    factory = factory_of(make, num_train_epochs=20, learning_rate=0.003, warmup_steps=7, bf16=True)
    result = inline.check(factory, tmp_path / "out", job_steps=None, baseline=None)
    assert result.job_steps == 20 * 6
    own = {"lr": 0.003, "warmup_steps": 7, "precision": "bf16-mixed", "batch_size": 8}
    assert own.items() <= result.baseline.settings.items()


def test_a_model_in_bf16_stays_in_it(make, run):
    model = gpt().bfloat16()
    result = run(factory_of(make, parts=lambda: {"model": model}), precision="bf16-true", steps=3)
    assert result.outcome is Outcome.STABLE, result.detail
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


@pytest.mark.slow
def test_the_recommended_job_is_trained_by_the_trainer(make, tmp_path):
    trainers = []

    def build(trial):
        trainers.append(make(max_steps=100))
        return ss.from_trainer(trainers[-1], trial)

    small = {"space": {"warmup_steps": 5}, "budget": {"trials": 4}, "confirm": {"runs": 1}}
    result, losses = inline.search(build, tmp_path / "out", job_steps=100, **small), []
    ss.train(result.folder, target=build, on_step=lambda step, loss, _: losses.append(loss))
    assert trainers[-1].state.global_step == len(losses) == 100
    assert trainers[-1].args.learning_rate == result.recommended["lr"]
    assert losses[-1] < losses[0] / 2


def test_neftune_adds_its_noise(make, run):
    plain, noisy = (run(factory_of(make, neftune_noise_alpha=a), steps=1) for a in (None, 50))
    assert plain.losses[0] != pytest.approx(noisy.losses[0], abs=1e-4)


def test_the_preflight_sees_every_axis_act(make, run):
    def dry_run(**change):
        return run(factory_of(make), preflight=True, steps=3, **change).dry_run

    base = dry_run()
    assert not base.shared_weights
    assert dry_run(lr=0.02).rates != base.rates != dry_run(warmup_steps=9).rates
    assert dry_run(batch_size=16).shapes != base.shapes


def test_fp16_loss_scaling_leaves_the_gradients_as_they_were(make, run):
    full, half = (run(factory_of(make), steps=12, precision=p) for p in ("fp32", "fp16-mixed"))
    assert half.curves["grad_norm"][0] == pytest.approx(full.curves["grad_norm"][0], rel=0.02)
    assert half.losses != full.losses


def test_the_nan_that_a_trainer_would_hide_is_seen(make, run):
    result = run(factory_of(make, optim="adamw_torch"), precision="fp16-true")
    assert result.outcome is Outcome.NONFINITE


def test_a_slowly_falling_loss_is_not_taken_for_a_contest(make, run):
    result = run(factory_of(make), lr=0.003)
    assert result.losses[0] / 2 < result.losses[-1] < result.losses[0]
    assert not read(result).adversarial


def test_a_plateau_schedule_follows_the_held_out_loss(make, run):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}
    plateau |= {
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
        "parts": lambda: {"eval_dataset": samples()},
    }
    held = run(factory_of(make, lr_scheduler_type="constant")).losses
    cut = run(factory_of(make, **plateau)).losses
    assert cut[:13] == held[:13]  # two epochs, and the step whose update is the first to be cut
    assert cut[13] != held[13]


def test_the_users_callbacks_run(make, run):
    class Freezer(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.lm_head.requires_grad_(state.global_step < 3)

    plain = run(factory_of(make), steps=6).losses
    frozen = run(factory_of(make, parts=lambda: {"callbacks": [Freezer()]}), steps=6).losses
    assert frozen[:4] == plain[:4]
    assert frozen[4] != plain[4]


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ({"parts": lambda: {"train_dataset": None}}, ["train_dataset"]),
        ({"optim": "galore_adamw_layerwise"}, ["galore_adamw_layerwise"]),
        (
            {"auto_find_batch_size": True, "resume_from_checkpoint": "earlier"},
            ["auto_find_batch_size", "resume_from_checkpoint"],
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(case, names, make):
    with pytest.raises(ss.StabsearchError) as refusal:
        ss.from_trainer(make(**case), context())
    assert all(name in str(refusal.value) for name in names)


def test_a_trial_neither_saves_nor_stops_early(make, run, tmp_path):
    def build(trial):
        trainer = make(parts=lambda: {"callbacks": [EarlyStoppingCallback()]})
        trainer.args.save_strategy, trainer.args.save_steps = "steps", 1
        return ss.from_trainer(trainer, trial)

    result = run(build, steps=3)
    assert (result.outcome, result.steps) == (Outcome.STABLE, 3), result.detail
    assert not list(tmp_path.iterdir())


def test_shared_arguments_are_left_alone(make, run):
    trainer = make()
    shared = trainer.args
    assert run(lambda trial: ss.from_trainer(trainer, trial), batch_size=2, steps=1).losses
    assert (shared.per_device_train_batch_size, shared.gradient_accumulation_steps) == (4, 2)


def test_swapped_arguments_are_named(make):
    with pytest.raises(ss.StabsearchError, match="Trainer first, not TrialContext"):
        ss.from_trainer(context(), make())


def test_the_manuals_factory_runs(make, run):
    names = {"make_trainer": make}
    exec(blocks("factory.md", "python", "Hugging Face")[0], names)
    assert run(names["build"]).outcome is Outcome.STABLE


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [True, False])
def test_adapters_behind_a_reentrant_checkpoint_are_found(make, tmp_path, reentrant):
    def case():
        options = classifier()
        config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="SEQ_CLS")
        model = get_peft_model(options["model"], config)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with suppress(AttributeError):  # transformers 4 has not enabled them
            model.disable_input_require_grads()
        return options | {"model": model}

    factory = factory_of(make, parts=case)
    config = {"baseline": SETTINGS, "confirm": False, "trial_steps": 10, "budget": {"trials": 1}}
    found = [
        each
        for each in inline.check(factory, tmp_path / "out", **config).diagnoses
        if each.cause == "untrained_weights"
    ]
    assert ["lora_A" in each.where for each in found] == [True] * reentrant


@pytest.mark.parametrize("wrap", [list, lambda rows: {"first": rows, "second": rows[:2]}])
def test_the_held_out_loss_is_the_trainers_own(make, run, wrap):
    made, rows = [], samples()[:8]

    def build(trial):
        made.append(make(parts=lambda: {"model": gpt(dropout=0.3), "eval_dataset": wrap(rows)}))
        return ss.from_trainer(made[-1], trial)

    result = run(build)
    own = make(parts=lambda: {"model": made[0].model}).evaluate(rows)["eval_loss"]
    assert result.held_out_loss == pytest.approx(own, rel=1e-4)


def test_a_reference_model_runs_in_the_trials_precision_and_not_the_trainers(make, run):
    reference, seen = gpt(), []
    reference.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.dtype))

    class Preferring(Trainer):
        def compute_loss(self, model, inputs, **options):
            with torch.no_grad():
                self.ref_model(**inputs)
            return super().compute_loss(model, inputs, **options)

    def build(trial):
        trainer = make(kind=Preferring, bf16=True)
        trainer.ref_model = trainer.accelerator.prepare_model(reference, evaluation_mode=True)
        return ss.from_trainer(trainer, trial)

    for precision, expected in [("fp32", torch.float32), ("fp16-mixed", torch.float16)]:
        seen.clear()
        assert run(build, precision=precision, steps=1).outcome is Outcome.STABLE
        assert set(seen) == {expected}
    assert "load it in torch.bfloat16" in run(build, precision="bf16-true").detail


def test_a_generation_batch_that_would_go_stale_is_refused(make, run):
    def build(trial):
        trainer = make()
        trainer.args.generation_batch_size = 8
        return ss.from_trainer(trainer, trial)

    assert run(build, steps=1).outcome is Outcome.STABLE
    assert "the generation batch was derived from another" in run(build, batch_size=16).detail
