"""LightningModules as people write them. Each keeps the losses that it computed."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

# Not a multiple of the batch size, so each epoch ends with a short step.
SAMPLES = 43


def dataset():
    inputs = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(7))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset())


class Net(L.LightningModule):
    def __init__(self, lr=0.5, configure=lambda self: Adam(self.parameters(), self.hparams.lr)):
        super().__init__()
        self.save_hyperparameters("lr")
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.configure, self.seen = configure, []

    def configure_optimizers(self):
        return self.configure(self)

    def loss(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen.append((self.global_step, self.current_epoch, batch_idx, loss.item()))
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        self.log_dict({"twice": 2 * loss, "grad_norm": -1.0})
        return {"loss": loss}


def scheduled(scheduler, form=lambda optimizer, scheduler: ([optimizer], [scheduler])):
    def configure(self):
        optimizer = SGD(self.parameters(), self.hparams.lr, momentum=0.5)
        return form(optimizer, scheduler(self, optimizer))

    return configure


def as_dict(**options):
    return lambda optimizer, scheduler: {
        "optimizer": optimizer,
        "lr_scheduler": {"scheduler": scheduler, **options},
    }


def halving(self, optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def plateau(self, optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)


def one_cycle(self, optimizer):
    steps = self.trainer.estimated_stepping_batches
    return lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)


def cosine(self, optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)


class Hooked(Net):
    """Every hook changes the numbers, so one that is skipped or out of order shows."""

    def on_fit_start(self):
        self.net[0].bias.requires_grad_(False)

    def on_train_epoch_start(self):
        self.shift = 0.1 * self.current_epoch

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1), batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.1, batch[1]

    def loss(self, batch):
        self.logger and self.logger.experiment.add_text("batch", "seen")
        return super().loss([batch[0], batch[1] + self.shift])

    def on_after_backward(self):
        self.net[2].bias.grad *= 0.5

    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad *= 3

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        self.net[2].weight.data *= 0.99

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[2].bias.data += 0.01 * outputs["loss"]

    def on_train_epoch_end(self):
        self.net[0].weight.data *= 0.9


class Gan(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.critic = nn.Linear(1, 1)

    def configure_optimizers(self):
        maker = Adam(self.net.parameters(), self.hparams.lr)
        critic = SGD(self.critic.parameters(), self.hparams.lr / 2)
        return {"optimizer": maker, "lr_scheduler": halving(self, maker)}, {"optimizer": critic}

    def training_step(self, batch, batch_idx):
        maker, critic = self.optimizers()
        self.toggle_optimizer(critic)
        real, fake = self.critic(batch[1]), self.critic(self.net(batch[0]))
        total = F.softplus(-real).mean() + F.softplus(fake).mean()
        self.manual_backward(total)
        self.clip_gradients(critic, gradient_clip_val=0.1)
        critic.step()
        critic.zero_grad()
        self.untoggle_optimizer(critic)

        fooled = F.softplus(-self.critic(self.net(batch[0]))).mean()
        self.manual_backward(fooled)
        if batch_idx % 2:  # its gradients build up over two batches
            maker.step()
            maker.zero_grad()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()
        loss = (total + fooled).item()
        self.seen.append((self.global_step, self.current_epoch, batch_idx, loss))


class Paired(Net):
    def loss(self, batch):
        return super().loss(batch["all"]) + super().loss(batch["few"])


def paired_loaders(batch_size):
    few = TensorDataset(*dataset()[:10])
    return {"all": DataLoader(dataset(), batch_size), "few": DataLoader(few, batch_size)}


class Data(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.samples = dataset() if stage == "fit" else None

    def train_dataloader(self):
        return DataLoader(self.samples, self.batch_size)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 2, batch[1]


class SelfFeeding(Net):
    def train_dataloader(self):
        return DataLoader(dataset(), 8)
