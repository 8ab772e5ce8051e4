"""One small model and its data, as a Trainer and as a LightningModule."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import stabsearch as ss

ROWS = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
# Some labels are ignored, so that micro-batches and ranks have unequal numbers of them.
LABELS = ROWS[:, :4].argmax(1).masked_fill(ROWS[:, 7] > 1, -100)
SAMPLES = [{"inputs": row, "labels": label} for row, label in zip(ROWS, LABELS, strict=True)]
HELD_OUT = [each for each in SAMPLES if each["labels"] >= 0][:24]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, inputs, labels, **kwargs):
        total = F.cross_entropy(self.layers(inputs), labels.clamp_min(0), reduction="none")
        if (count := kwargs.get("num_items_in_batch")) is None:
            return {"loss": total.mean()}
        return {"loss": (total * (labels >= 0)).sum() / count}


def trainer(trial, per_step=2, **arguments):
    from transformers import Trainer, TrainingArguments

    model = Classifier()
    args = TrainingArguments(
        tempfile.gettempdir(),
        use_cpu=trial.device.type != "cuda",
        report_to="none",
        optim="sgd",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=per_step,
        max_grad_norm=0.5,
        **arguments,
    )
    built = Trainer(model, args, train_dataset=SAMPLES, eval_dataset=HELD_OUT)
    return ss.from_trainer(built, trial)


def lightning(trial, *, shuffle=True, **hooks):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.lr = Classifier(), trial.lr

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    several = (
        {"strategy": "ddp", "devices": trial.world_size} if trial.world_size > 1 else {"devices": 1}
    )
    like = L.Trainer(accelerator="cpu", gradient_clip_val=0.5, logger=False, **several)
    sampler = DistributedSampler(SAMPLES, trial.world_size, trial.rank, shuffle=shuffle)
    module, loader = type("Module", (Module,), hooks)(), DataLoader(SAMPLES, 8, sampler=sampler)
    return ss.from_lightning(
        module, trial, loader, trainer=like, validation=DataLoader(HELD_OUT, 8)
    )
