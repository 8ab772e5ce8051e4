"""A Hugging Face `Trainer` as a workload. A trial is its own `train`, with the trial's settings."""

import copy
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from stabsearch.core.attachment import Declared
from stabsearch.core.batching import groups_in, split_batch
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialSpec
from stabsearch.instrument.randomness import seed_everything
from stabsearch.instrument.tap import Tap
from stabsearch.integrations.framework import (
    adopt,
    import_extra,
    launch_facts,
    overridden,
    precision_of,
    refuse,
    samples_behind,
)
from stabsearch.runners.factory.precision import Precision
from stabsearch.runners.factory.workload import FrameworkWorkload, TrialContext, Workload

# These schedules follow the held-out loss, so a trial evaluates as the job would.
_EVALUATED_SCHEDULES = ("reduce_lr_on_plateau", "greedy")


def from_trainer(trainer: Any, trial: TrialContext) -> Workload:
    """The workload that runs `trainer.train()`, with the trial's settings and seed.

    Args:
        trainer: A `transformers.Trainer` that the factory has built, and not trained.
        trial: What the factory was given.
    """
    transformers = import_extra("transformers", extra="huggingface")
    import_extra("accelerate", extra="huggingface")
    if not isinstance(trainer, transformers.Trainer):
        kind = type(trainer).__name__
        raise StabsearchError(f"from_trainer takes a transformers.Trainer first, not {kind}.")
    refuse("from_trainer", _problems(trainer, trial, transformers))
    if trainer.model_init is not None:  # `train` would replace the model that the trial watches
        seed_everything(trial.seed)
        trainer.model = trainer.model_wrapped = trainer.call_model_init()
        trainer.model_init = None
    loop = _TrainerLoop(trainer, trial, transformers)
    return FrameworkWorkload(model=trainer.model, loop=loop, launch=loop.launch())


def _problems(trainer: Any, trial: TrialContext, transformers: Any) -> dict[str, Any]:
    args = trainer.args
    optim = _optimizer_name(args)
    as_a_command = "sweep the script as a command instead"
    return {
        "no `train_dataset`: pass one to the Trainer": (
            trainer.train_dataset is None
            and not overridden(trainer, transformers.Trainer, ["get_train_dataloader"])
        ),
        "a Trainer that has already trained: build a new one in the factory": (
            trainer.state.global_step > 0
        ),
        "`deepspeed`: leave it out of the factory": trainer.is_deepspeed_enabled,
        f"`fsdp`: {as_a_command}": args.fsdp or trainer.is_fsdp_enabled,
        f"a `device_map` over several devices: {as_a_command}": trainer.is_model_parallel,
        f"a Trainer for {args.world_size} processes in a trial of {trial.world_size}: set `ranks` "
        "in the config, and leave launching to it": args.world_size != trial.world_size,
        "`split_batches`: batch_size is already the total over all ranks. Leave it out": (
            trial.world_size > 1 and trainer.accelerator.split_batches
        ),
        f"`optim={optim!r}`, which updates during the backward pass: {as_a_command}, with {{lr}}": (
            trainer.optimizer is None and optim.endswith(("lomo", "layerwise"))
        ),
        "a `resume_from_checkpoint` that is not a checkpoint's folder: give its path": (
            args.resume_from_checkpoint and not _state_file(args).is_file()
        ),
        "`auto_find_batch_size`: switch it off in the factory": args.auto_find_batch_size,
    }


def _optimizer_name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def _state_file(args: Any) -> Path:
    return Path(str(args.resume_from_checkpoint), "trainer_state.json")


class _TrainerLoop:
    def __init__(self, trainer: Any, trial: TrialContext, transformers: Any) -> None:
        self._trainer = trainer
        self._trial = trial
        self._transformers = transformers
        args = trainer.args = copy.copy(trainer.args)  # the original may serve every trial
        setting = "bf16-mixed" if args.bf16 else "fp16-mixed" if args.fp16 else "fp32"
        self.precision = precision_of(trainer.model, setting)
        self._accumulates = args.gradient_accumulation_steps > 1
        self._micro_batch_size = args.per_device_train_batch_size if self._accumulates else None
        self._has_own_optimizer = bool(trainer.optimizer or trainer.optimizer_cls_and_kwargs)
        self.evaluates = trainer.eval_dataset is not None
        self.has_scheduler = True
        self._checkpoint = args.resume_from_checkpoint
        state = json.loads(_state_file(args).read_bytes()) if self._checkpoint else {}
        self._steps_taken: int = state.get("global_step", 0)

    def launch(self) -> dict[str, Any]:
        trainer = self._trainer
        args = trainer.args
        builders = ["create_optimizer", "create_optimizer_and_scheduler"]
        builds_its_own = overridden(trainer, self._transformers.Trainer, builders)
        is_adamw = _optimizer_name(args).startswith("adamw")
        return {
            "style": "huggingface",
            "micro_batch_size": self._micro_batch_size,
            **launch_facts(trainer.model, self._trial, self.precision),
            "own_max_steps": max(args.max_steps, 0),
            "own_optimizer": self._has_own_optimizer,
            # Whether the optimizer is certain to take its weight decay, betas and eps from `args`.
            "trainers_adamw": is_adamw and not (self._has_own_optimizer or builds_its_own),
            "own_scheduler": trainer.lr_scheduler is not None,
            "constant": args.lr_scheduler_type == "constant",
        }

    @property
    def data_size(self) -> int | None:
        data = self._trainer.train_dataset
        return len(data) if hasattr(data, "__len__") else None

    def declared(self) -> Declared:
        args = self._trainer.args
        micro = args.per_device_train_batch_size * args.world_size
        steps = args.max_steps if args.max_steps > 0 else None
        if not steps:
            with suppress(TypeError):  # a stream has no length
                batches = len(self._trainer.get_train_dataloader())
                epoch = groups_in(batches, args.gradient_accumulation_steps)
                steps = math.ceil(args.num_train_epochs * epoch)
        has_rate = not (self._has_own_optimizer or args.learning_rate is self._trial.lr)
        is_constant = args.lr_scheduler_type == "constant"
        has_warmup = self._trainer.lr_scheduler is None and not (is_constant or self._checkpoint)
        return Declared(
            lr=args.learning_rate if has_rate else None,
            warmup_steps=args.get_warmup_steps(steps or 0) if has_warmup else 0,
            precision=self.precision,
            batch_size=micro * args.gradient_accumulation_steps,
            job_steps=steps and steps - self._steps_taken,
        )

    def samples(self) -> Workload | None:
        trainer = self._trainer
        if not trainer.state.max_steps:  # it has not trained
            self._take_settings()
            trainer.state.max_steps = self._trial.job_steps

        def loss(model: torch.nn.Module, batch: Any) -> Any:
            return trainer.compute_loss(model, trainer._prepare_inputs(batch))

        loader = trainer.get_train_dataloader()
        size = trainer.args.per_device_train_batch_size
        return samples_behind(getattr(loader, "base_dataloader", loader), trainer.model, loss, size)

    def fit(self, tap: Tap, spec: TrialSpec, *, is_trial: bool) -> None:
        trainer = self._trainer
        problem = (
            "`resume_from_checkpoint`, outside a rescue: sweep the script as a command instead"
        )
        refuse("from_trainer", {problem: self._checkpoint and not spec.is_rescue})
        self._take_settings()
        if is_trial:
            self._only_train()
        adopt(tap, filter(None, [trainer.optimizer]))
        # Making the Trainer seeded everything with `args.seed`, which is the same in every trial.
        seed_everything(self._trial.seed)
        trainer.train(resume_from_checkpoint=self._checkpoint)

    def _take_settings(self) -> None:
        """Apply the trial's settings. A job that resumes keeps its schedule, batches and seed."""
        trial = self._trial
        args = self._trainer.args
        if not self._checkpoint:
            self._take_schedule_and_data()
        if trial.precision != self.precision:
            args.bf16 = trial.precision == "bf16-mixed"
            args.fp16 = trial.precision == "fp16-mixed"
            args.mixed_precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "no"
        self._renew_accelerator()

    def _take_schedule_and_data(self) -> None:
        trainer = self._trainer
        trial = self._trial
        args = trainer.args
        if args.lr_scheduler_type == "constant":  # which would ignore the warmup
            args.lr_scheduler_type = self._transformers.SchedulerType.CONSTANT_WITH_WARMUP
        own = args.per_device_train_batch_size, args.gradient_accumulation_steps
        wanted = split_batch(trial.batch_size // trial.world_size, self._micro_batch_size)
        refuse("from_trainer", self._stale_parts(is_resized=own != wanted))
        args.per_device_train_batch_size, args.gradient_accumulation_steps = wanted
        trainer._train_batch_size = wanted[0]
        args.learning_rate = trial.lr
        args.warmup_steps = trial.warmup_steps
        args.warmup_ratio = 0.0
        args.max_steps = trial.job_steps
        args.seed = args.data_seed = trial.seed

    def _stale_parts(self, *, is_resized: bool) -> dict[str, Any]:
        """What TRL's trainers settle as they are built, before a trial's settings reach them."""
        trial = self._trial
        reference = self._reference_model
        weights = Precision(trial.precision, trial.device).weights
        is_cast = trial.precision != self.precision and trial.precision.endswith("-true")
        return {
            f"a batch size of {trial.batch_size}, since the generation batch was derived from "
            "another: build `per_device_train_batch_size` or `gradient_accumulation_steps` from "
            "`trial.batch_size`, or sweep your own alone": (
                is_resized and getattr(self._trainer.args, "generation_batch_size", None)
            ),
            f"{trial.precision} with a `ref_model` of another type: load it in {weights}": (
                is_cast
                and reference
                and any(w.dtype is not weights for w in reference.parameters())
            ),
        }

    @property
    def _reference_model(self) -> torch.nn.Module | None:
        """The frozen model that DPO, KTO and GRPO compare the trained one with."""
        model = getattr(self._trainer, "ref_model", None)
        return model if isinstance(model, torch.nn.Module) else None

    def _renew_accelerator(self) -> None:
        """Make the accelerator again, for the trial's device, precision and seed."""
        trainer = self._trainer
        args = trainer.args
        device = self._trial.device
        args.use_cpu = device.type == "cpu"
        args.dataloader_pin_memory &= not args.use_cpu
        vars(args).pop("_setup_devices", None)
        _ = args.device  # reading it sets the devices up again
        args._n_gpu = min(args.n_gpu, 1)
        trainer.create_accelerator_and_postprocess()
        accelerator = trainer.accelerator
        if args.fp16 and args.use_cpu:  # a stand-in for what a GPU would do
            accelerator.native_amp = True
            accelerator.scaler = torch.amp.GradScaler("cpu")
        if (reference := self._reference_model) is not None:
            reference.forward = vars(reference).pop("_original_forward", reference.forward)
            vars(reference).pop("_is_accelerate_prepared", None)
            trainer.ref_model = accelerator.prepare_model(reference, evaluation_mode=True)

    def _only_train(self) -> None:
        """Switch off saving and logging, and evaluation too unless the schedule needs it."""
        trainer = self._trainer
        args = trainer.args
        never = self._transformers.IntervalStrategy.NO
        args.save_strategy = args.logging_strategy = never
        if args.lr_scheduler_type not in _EVALUATED_SCHEDULES:
            args.eval_strategy = never
            args.eval_on_start = False
        args.load_best_model_at_end = args.push_to_hub = False
        args.dataloader_persistent_workers = False  # they would outlive the trial
        handler = trainer.callback_handler
        handler.callbacks = [
            each
            for each in handler.callbacks
            if isinstance(each, self._transformers.DefaultFlowCallback)
            or not type(each).__module__.startswith(("transformers.", "stabsearch."))
        ]
