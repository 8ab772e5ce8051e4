"""`space.optimizer` under a Trainer and under Lightning, and the text that launches it."""

import pytest
from inline import spec_of, trial_of
from integrations.lightning_modules import Net, dataset
from integrations.trainer_parts import gpt, pad, samples
from torch.optim import AdamW
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import stabsearch as ss
from stabsearch.report.launch import launch_text

OPTIONS = {"beta1": 0.5, "beta2": 0.9, "eps": 1e-4, "weight_decay": 0.5}
CELL = {"batch_size": 8, "optimizer": tuple(OPTIONS.items())}
SETTINGS = spec_of(**CELL).settings.to_dict()


def run(factory, **cell):
    """A short trial's losses, and its workload."""
    built = []

    def build(trial):
        built.append(factory(trial))
        return built[-1]

    result = trial_of(build, steps=6, **{"batch_size": 8} | cell)
    assert result.outcome.survived, result.detail
    return result.losses, built[0]


@pytest.fixture
def trainer_with(tmp_path):
    def factory_of(**arguments):
        def build(trial):
            args = TrainingArguments(tmp_path, use_cpu=True, **{"weight_decay": 0.01} | arguments)
            trainer = Trainer(gpt(), args, data_collator=pad, train_dataset=samples())
            return ss.from_trainer(trainer, trial)

        return build

    return factory_of


def test_a_trainers_launch_arguments_repeat_its_trial(trainer_with):
    losses, work = run(trainer_with(), **CELL)
    arguments = {}
    exec(launch_text(work.launch, SETTINGS), {"TrainingArguments": arguments.update})
    assert losses == run(trainer_with(**arguments))[0]
    assert losses != run(trainer_with())[0]


def test_a_trainer_that_has_no_argument_for_an_option_is_told_in_words(trainer_with):
    cell = {"optimizer": (("momentum", 0.9),)}
    losses, work = run(trainer_with(optim="sgd"), **cell)
    assert losses != run(trainer_with(optim="sgd"))[0]
    text = launch_text(work.launch, spec_of(**cell).settings.to_dict())
    assert "# In your optimizer, set momentum=0.9" in text


def lightning_with(*, cycle_momentum, **options):
    def configure(module):
        optimizer = AdamW(module.parameters(), module.hparams.lr, **options)
        scheduler = OneCycleLR(optimizer, module.hparams.lr, 20, cycle_momentum=cycle_momentum)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return lambda trial: ss.from_lightning(Net(trial.lr, configure), trial, DataLoader(dataset()))


def test_lightning_trains_as_if_it_had_been_configured_with_the_values():
    losses, work = run(lightning_with(cycle_momentum=True), **CELL)
    by_hand = lightning_with(cycle_momentum=False, betas=(0.5, 0.9), eps=1e-4, weight_decay=0.5)
    assert losses == run(by_hand)[0]
    assert losses != run(lightning_with(cycle_momentum=True))[0]
    assert "# In configure_optimizers, set betas[1]=0.9." in launch_text(work.launch, SETTINGS)
