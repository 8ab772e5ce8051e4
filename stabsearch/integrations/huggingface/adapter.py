"""A Hugging Face `Trainer` as a workload."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from stabsearch.core.batching import split_batch
from stabsearch.core.errors import StabsearchError
from stabsearch.instrument.randomness import seed_everything
from stabsearch.integrations.backprop import Backprop
from stabsearch.integrations.feed import Feed, micro_batches
from stabsearch.integrations.framework import (
    acting_callbacks,
    import_extra,
    launch_facts,
    overridden,
    refuse,
)
from stabsearch.integrations.huggingface import trl
from stabsearch.runners.factory.data import is_map_style
from stabsearch.runners.factory.precision import Precision
from stabsearch.runners.factory.stepper import StepContext
from stabsearch.runners.factory.workload import FrameworkWorkload, TrialContext, Workload

_LOOP_METHODS = ("train", "_inner_training_loop", "_run_epoch", "_clip_grad_norm")
_TRAINING_EVENTS = (
    "on_train_begin",
    "on_epoch_begin",
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
    "on_epoch_end",
)


def from_trainer(trainer: Any, trial: TrialContext) -> Workload:
    """The workload that `trainer.train()` would run, with the trial's settings and seed.

    Build the trainer inside the factory, and do not train it. docs/frameworks.md lists what is
    kept and what is refused.
    """
    transformers = import_extra("transformers", extra="huggingface")
    import_extra("accelerate", extra="huggingface")
    if not isinstance(trainer, transformers.Trainer):
        kind = type(trainer).__name__
        raise StabsearchError(f"from_trainer takes a transformers.Trainer first, not {kind}.")
    refuse("from_trainer", _problems(trainer, trial, transformers))
    launch = _take_settings(trainer, trial, transformers)
    _prepare_model(trainer, trial, transformers)
    _build_optimizer(trainer, trial, transformers)
    args = trainer.args
    feed = Feed(
        _train_loader(trainer, 0, 1),
        args.gradient_accumulation_steps,
        plain=not overridden(trainer, transformers.Trainer, ["get_train_dataloader"]),
        split=lambda: _train_loader(trainer, trial.rank, trial.world_size),
    )
    _load_on_the_host(trainer, 0, 1)  # for held-out data, which the trial deals out
    # Making the Trainer seeded everything with `args.seed`, which is the same in every trial.
    seed_everything(trial.seed)
    return FrameworkWorkload(
        model=trainer.model,
        **feed.fields(),
        step=functools.partial(_step, trainer, feed),
        optimizer=trainer.optimizer,
        scheduler=trainer.lr_scheduler,
        max_grad_norm=args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        launch=launch,
        steps_per_epoch=feed.steps_per_epoch,
        **_held_out(trainer),
    )


def _train_loader(trainer: Any, rank: int, world_size: int) -> Any:
    _load_on_the_host(trainer, rank, world_size)
    return trainer.get_train_dataloader()


def _load_on_the_host(trainer: Any, rank: int, world_size: int) -> None:
    """Accelerate's loaders would wait for the device and for each other, batch after batch."""
    loaders, accelerator = (
        import_extra("accelerate.data_loader", extra="huggingface"),
        trainer.accelerator,
    )

    def prepare(loader: Any, *_: Any, **__: Any) -> Any:
        return loaders.prepare_data_loader(
            loader,
            num_processes=world_size,
            process_index=rank,
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
        )

    accelerator.prepare_data_loader = prepare


def _held_out(trainer: Any) -> dict[str, Any]:
    """Keywords for `Workload`. Of several evaluation sets, the first is used."""
    if (data := trainer.eval_dataset) is None:
        return {}

    def load() -> Any:
        loader = trainer.get_eval_dataloader(next(iter(data)) if isinstance(data, dict) else None)
        if not (is_map_style(loader.dataset) and getattr(loader, "collate_fn", None)):
            return loader
        # A plain loader, which can be shuffled and starts no workers.
        size = trainer.args.per_device_eval_batch_size
        return DataLoader(loader.dataset, size, collate_fn=loader.collate_fn)

    def evaluate(model: torch.nn.Module, batch: Any) -> Any:
        loss, *_ = trainer.prediction_step(model, batch, prediction_loss_only=True)
        return trainer.compute_loss(model, trainer._prepare_inputs(batch)) if loss is None else loss

    return {"validation": load, "evaluate": evaluate}


def _problems(trainer: Any, trial: TrialContext, transformers: Any) -> dict[str, Any]:
    args = trainer.args
    optim = str(getattr(args.optim, "value", args.optim))
    one_device = "each rank of a trial has the whole model. Leave it out of the factory"
    replaced = overridden(trainer, transformers.Trainer, _LOOP_METHODS)
    # The library's own callbacks log, save, show progress or stop early.
    callbacks = [
        callback
        for callback in trainer.callback_handler.callbacks
        if not type(callback).__module__.startswith("transformers.")
    ]
    return {
        "no `train_dataset`: pass one to the Trainer": (
            trainer.train_dataset is None
            and not overridden(trainer, transformers.Trainer, ["get_train_dataloader"])
        ),
        "a Trainer that has already trained: build a new one in the factory": (
            trainer.state.global_step > 0
        ),
        f"`deepspeed`: {one_device}": trainer.is_deepspeed_enabled,
        f"`fsdp`: {one_device}": args.fsdp or trainer.is_fsdp_enabled,
        f"a `device_map` over several devices: {one_device}": trainer.is_model_parallel,
        f"a Trainer for {args.world_size} processes in a trial of {trial.world_size}: set `ranks` "
        "in the config, and leave launching to it": args.world_size != trial.world_size,
        "`split_batches`: batch_size is already the total over all ranks. Leave it out": (
            trial.world_size > 1 and trainer.accelerator.split_batches
        ),
        f"`optim={optim!r}`, which updates during the backward pass: sweep the script as a "
        "`command`": trainer.optimizer is None and optim.endswith(("lomo", "layerwise")),
        "`lr_scheduler_type='greedy'`, which needs evaluation: choose another in the factory": (
            args.lr_scheduler_type == "greedy" or type(trainer.lr_scheduler).__name__ == "GreedyLR"
        ),
        "`resume_from_checkpoint`: load the checkpoint's weights into the model instead": (
            args.resume_from_checkpoint
        ),
        **{
            f"`{name}`: switch it off in the factory": getattr(args, name, False)
            for name in ("auto_find_batch_size", "torch_compile", "use_liger_kernel")
        },
        f"the override of {', '.join(replaced)}: trials have their own loop. Move the change into "
        "`compute_loss` or `training_step`": replaced,
        **trl.problems(trainer, trial),
        **acting_callbacks(callbacks, transformers.TrainerCallback, _TRAINING_EVENTS),
    }


def _take_settings(trainer: Any, trial: TrialContext, transformers: Any) -> dict[str, Any]:
    """Put the trial's settings in the trainer's arguments. Gives the workload's `launch`."""
    args = trainer.args = copy.copy(trainer.args)  # the original may serve every trial
    micro = args.per_device_train_batch_size if args.gradient_accumulation_steps > 1 else None
    launch = {
        "style": "huggingface",
        "micro_batch_size": micro,
        **launch_facts(trainer.model, trial),
        "own_max_steps": max(args.max_steps, 0),
        "own_optimizer": bool(trainer.optimizer or trainer.optimizer_cls_and_kwargs),
        "trainers_adamw": _builds_adamw(trainer, transformers),
        "own_scheduler": trainer.lr_scheduler is not None,
        "constant": args.lr_scheduler_type == "constant",
        "plateau": args.lr_scheduler_type == "reduce_lr_on_plateau",
    }
    if launch["constant"]:  # which would ignore the warmup
        args.lr_scheduler_type = transformers.SchedulerType.CONSTANT_WITH_WARMUP
    size, args.gradient_accumulation_steps = split_batch(
        trial.batch_size // trial.world_size, micro
    )
    args.per_device_train_batch_size = trainer._train_batch_size = size
    args._n_gpu = min(args.n_gpu, 1)
    if args.device != trial.device:  # it takes the first GPU, and has no setting for another
        args.__class__ = type(type(args).__name__, (type(args),), {"device": trial.device})
    args.dataloader_pin_memory &= trial.device.type == "cuda"
    args.learning_rate, args.warmup_steps, args.warmup_ratio = trial.lr, trial.warmup_steps, 0.0
    args.max_steps = trainer.state.max_steps = trial.job_steps
    args.seed = args.data_seed = trainer.accelerator.dataloader_config.data_seed = trial.seed
    args.bf16, args.fp16 = trial.precision == "bf16-mixed", trial.precision == "fp16-mixed"
    trainer.use_cpu_amp = False  # an autocast of its own, before transformers 5
    args.dataloader_persistent_workers = False  # they would outlive the trial
    # An override may call `self.log`, which must not reach an experiment tracker.
    trainer.callback_handler.callbacks = []
    return launch


def _builds_adamw(trainer: Any, transformers: Any) -> bool:
    """Whether the optimizer is certain to take its weight decay, betas and eps from `args`."""
    builders = ["create_optimizer", "create_optimizer_and_scheduler"]
    if trainer.optimizer or trainer.optimizer_cls_and_kwargs:
        return False
    if overridden(trainer, transformers.Trainer, builders):
        return False
    return str(getattr(trainer.args.optim, "value", trainer.args.optim)).startswith("adamw")


def _prepare_model(trainer: Any, trial: TrialContext, transformers: Any) -> None:
    """What `train()` does to the model before its loop."""
    args, library = trainer.args, transformers.trainer
    if trainer.model_init is not None:
        seed_everything(trial.seed)
        trainer.model = trainer.model_wrapped = trainer.call_model_init().to(trial.device)
    model = trainer.model
    if getattr(args, "activation_checkpointing", False):
        options = dict(args.activation_checkpointing_kwargs or {})
        layout = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
        model.activation_checkpointing_enable(options or None, **layout)
    elif args.gradient_checkpointing:
        model.gradient_checkpointing_enable(args.gradient_checkpointing_kwargs)
    tokenizers = transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin
    # Both of these were methods of the Trainer before transformers 5.
    if isinstance(trainer.processing_class, tokenizers) and hasattr(model, "config"):
        if hasattr(library, "align_special_tokens"):
            library.align_special_tokens(model, trainer.processing_class)
        elif hasattr(trainer, "_align_special_tokens"):
            trainer._align_special_tokens()
    if trainer.neftune_noise_alpha is not None:
        if hasattr(library, "activate_neftune"):
            library.activate_neftune(model, trainer.neftune_noise_alpha, trainer.accelerator)
        else:
            trainer._activate_neftune(model)
    models = [model]
    if (reference := trl.reference_model(trainer)) is not None:
        # It was prepared for the precision in the user's own arguments.
        reference.forward = vars(reference).get("_original_forward", reference.forward)
        reference._original_forward = reference.forward
        models.append(reference.to(trial.device))
    if trial.precision.endswith("-mixed"):
        trainer._set_signature_columns_if_needed()
        for each in models:
            each.forward = _mixed(each.forward, Precision(trial.precision, trial.device))


def _mixed(forward: Callable[..., Any], precision: Precision) -> Callable[..., Any]:
    """As in a Trainer, only the model runs under autocast, and a custom loss is given fp32."""
    convert_to_fp32 = import_extra("accelerate.utils", extra="huggingface").convert_to_fp32

    @functools.wraps(forward)
    def mixed_forward(*args: Any, **kwargs: Any) -> Any:
        with precision.autocast():
            return convert_to_fp32(forward(*args, **kwargs))

    return mixed_forward


def _build_optimizer(trainer: Any, trial: TrialContext, transformers: Any) -> None:
    # Newer releases no longer call the joint method, even where a subclass overrides it.
    loop = transformers.Trainer._inner_training_loop.__code__
    if "create_optimizer_and_scheduler" in loop.co_names:
        trainer.create_optimizer_and_scheduler(num_training_steps=trial.job_steps)
    else:
        trainer.create_optimizer()
        trainer.create_scheduler(num_training_steps=trial.job_steps)
    if isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        # It steps on evaluations, which trials do not run. It could only lower the rate.
        trainer.lr_scheduler = transformers.get_constant_schedule(trainer.optimizer)


def _step(trainer: Any, feed: Feed, ctx: StepContext, batch: Any) -> torch.Tensor:
    """The Trainer's own `training_step`, so that its weighting and every override are kept."""
    backprop = Backprop(ctx, trainer.optimizer)

    def backward(loss: torch.Tensor, **options: Any) -> None:
        backprop.scaled(loss).backward(**options)
        if len(backprop.losses) >= len(window):
            backprop.average()

    trainer.accelerator.backward = backward
    model, window = trainer.model, micro_batches(batch)
    if not (backprop.trains or model.training):
        # Evaluation mode is being tried, and `training_step` would leave it.
        losses = [trainer.compute_loss(model, trainer._prepare_inputs(each)) for each in window]
        return torch.stack(losses).mean()
    model.zero_grad()
    window, items = trainer.get_batch_samples(iter(window), len(window), trainer.args.device)
    trainer.current_gradient_accumulation_steps = len(window)
    losses = [trainer.training_step(model, inputs, items) for inputs in window]
    if not backprop.losses:
        raise StabsearchError(
            "The Trainer's `training_step` must call `self.accelerator.backward(loss)`, or its "
            "loss cannot be scaled and watched."
        )
    loss = torch.stack([each.detach().float().mean() for each in losses]).sum()
    backprop.update(trainer.optimizer, [loss])
    if backprop.trains:
        trainer.state.global_step += 1
        trainer.state.epoch = trainer.state.global_step / (
            feed.steps_per_epoch or trainer.state.max_steps
        )
    return loss
