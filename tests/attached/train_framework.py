"""A Trainer's or Lightning's script, as its first word says. It saves the losses that it saw."""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(3)
inputs = torch.randn(320, 8)
rows = [{"inputs": row, "labels": row[:4].argmax()} for row in inputs]
seen = []


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, inputs, labels):
        loss = F.cross_entropy(self.layers(inputs), labels)
        if self.training:
            seen.append(loss.item())
        return {"loss": loss}


if sys.argv[1] == "trainer":
    from transformers import Trainer, TrainingArguments

    options = {"learning_rate": 0.02, "warmup_steps": 10, "num_train_epochs": 3}
    args = TrainingArguments("output", use_cpu=True, save_strategy="no", **options)
    Trainer(Classifier(), args, train_dataset=rows[:256], eval_dataset=rows[256:]).train()
else:
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Classifier()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    loaders = (torch.utils.data.DataLoader(part, 8) for part in (rows[:256], rows[256:]))
    trainer = L.Trainer(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(Module(), *loaders)

if "--out" in sys.argv:
    Path(f"{sys.argv[-1]}-0.json").write_text(json.dumps({"losses": seen}))
