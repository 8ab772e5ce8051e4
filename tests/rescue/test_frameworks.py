"""A Trainer and Lightning resume from their own checkpoints, and meet a NaN batch."""

import math
import tempfile

import inline
import lightning as L
import pytest
import resumed
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer, TrainingArguments

import stabsearch as ss

SAVED, BROKEN, LAST = 40, 110, 200


def rows():
    """In this order, without shuffling, they make one epoch."""
    inputs, labels = (each[: 16 * LAST].clone() for each in resumed.samples())
    inputs[16 * (BROKEN - 1), 0] = math.nan
    return inputs, labels


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = resumed.network()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}


class InOrder(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer_in(folder, **more):
    args = TrainingArguments(
        folder,
        learning_rate=3e-3,
        warmup_steps=10,
        per_device_train_batch_size=16,
        max_steps=LAST,
        save_steps=SAVED,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **more,
    )
    data = [{"x": x, "labels": y} for x, y in zip(*rows(), strict=True)]
    return InOrder(Classifier(), args, train_dataset=data)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = resumed.network()

    def training_step(self, batch):
        return resumed.classify(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def lightning_trainer(steps):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(max_steps=steps, accelerator="cpu", enable_model_summary=False, **quiet)


def loader_from(step):
    return DataLoader(TensorDataset(*(each[16 * step :] for each in rows())), batch_size=16)


def huggingface(folder):
    trainer_in(folder).train()
    checkpoint = str(folder / f"checkpoint-{SAVED}")
    return lambda trial: ss.from_trainer(
        trainer_in(tempfile.mkdtemp(dir=folder), resume_from_checkpoint=checkpoint), trial
    )


def lightning(folder):
    trainer = lightning_trainer(SAVED)
    trainer.fit(Module(), DataLoader(TensorDataset(*(each[: 16 * SAVED] for each in rows())), 16))
    trainer.save_checkpoint(folder / "saved.ckpt")
    return lambda trial: ss.from_lightning(
        Module(),
        trial,
        loader_from(SAVED),
        trainer=lightning_trainer(LAST),
        ckpt_path=folder / "saved.ckpt",
    )


@pytest.mark.slow
@pytest.mark.parametrize("saved_job", [huggingface, lightning])
def test_it_is_rescued_from_its_own_checkpoint(tmp_path, saved_job):
    result = inline.rescue(saved_job(tmp_path), tmp_path / "out", within=100, baseline={"lr": 3e-3})
    assert result.job_steps == LAST - SAVED
    assert (result.diagnoses[0].cause, result.diagnoses[0].step) == ("bad_batch", BROKEN - SAVED)
    steps = []
    model = inline.train(result, on_step=lambda step, *_: steps.append(step)).model
    assert set(range(1, LAST - SAVED + 1)) - set(steps) == {BROKEN - SAVED}
    assert all(each.isfinite().all() for each in model.state_dict().values())


def test_a_trainer_that_resumes_is_not_swept(tmp_path):
    with pytest.raises(ss.StabsearchError, match="outside a rescue"):
        inline.check(huggingface(tmp_path), tmp_path / "out", baseline={"lr": 3e-3})
