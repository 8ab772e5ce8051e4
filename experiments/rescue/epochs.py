"""Two open jobs of the rescue benchmark, and the loop that held_out.py shares.

It takes the options of train.py. The loop is built differently: epochs over a DataLoader,
accumulated gradients, a torch scheduler, and a trainer object.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping
from itertools import count, islice
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from corpus import ALPHABET, clothes, fortunes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 1800
CHECKPOINT = 900
MICRO_BATCHES = 2
MICRO_BATCH_SIZE = 64


class Task(Protocol):
    bf16: bool
    data: list[tuple[Tensor, Tensor]]  # for training, then held out
    model: nn.Module
    optimizer: torch.optim.Optimizer

    def prepare(self, step: int, /) -> None: ...

    def loss(self, inputs: Tensor, targets: Tensor, /) -> Tensor: ...


class NextCharacter:
    """Beta1 is raised late in the job. Once it passes the root of beta2, a rare character's
    first moment outlasts its second, and its updates grow with every step that it is absent."""

    def __init__(self, clean: bool) -> None:
        self.clean = clean
        self.bf16 = False
        self.data = [(text[:, -4:], following[:, -1]) for text, following in fortunes()]
        self.model = nn.Sequential(
            nn.Embedding(ALPHABET, 12),
            nn.Flatten(),
            nn.Linear(48, 96),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(96, ALPHABET),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), 5e-3, betas=(0.9, 0.9))

    def prepare(self, step: int) -> None:
        if not self.clean:
            group = self.optimizer.param_groups[0]
            group["betas"] = (float(np.interp(step, [1000, 1100], [0.9, 0.998])), group["betas"][1])

    def loss(self, text: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(self.model(text), following)


class Tagger:
    """Label smoothing ends at step 1,050, and the scores grow. In bf16 a sigmoid then rounds
    to 1, and the hand-written loss takes the log of 0. The clean job is in fp32."""

    def __init__(self, clean: bool) -> None:
        self.bf16 = not clean
        self.data = [(images.flatten(1), labels) for images, labels in clothes()]
        self.model = nn.Sequential(
            nn.Linear(196, 48),
            nn.Tanh(),
            nn.Linear(48, 48),
            nn.Tanh(),
            nn.Linear(48, 10),
            nn.Sigmoid(),
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 7e-3, weight_decay=0.02)
        self.smoothing = 0.0

    def prepare(self, step: int) -> None:
        self.smoothing = 0.03 if step < 1050 else 0.0

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        targets = F.one_hot(labels, 10) * (1 - 2 * self.smoothing) + self.smoothing
        chances = self.model(images).float().clamp(min=1e-7)
        return -(targets * chances.log() + (1 - targets) * (1 - chances).log()).sum(1).mean()


TASKS = {"rising_beta1": NextCharacter, "rounded_sigmoid": Tagger}


class Trainer:
    def __init__(self, task: Task, lr_scale: float, data_seed: int) -> None:
        self.task = task
        self.data_seed = data_seed
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            task.optimizer, lambda done: lr_scale * min((done + 1) / 50, 1, (STEPS - done) / 600)
        )
        self.parts = {"model": task.model, "optimizer": task.optimizer, "scheduler": self.scheduler}

    def save(self, path: str) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save({**state, "random": torch.get_rng_state()}, path)

    def resume(self, path: str) -> None:
        state = torch.load(path)
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["random"])

    def index_batches(self, size: int) -> Iterator[list[int]]:
        for epoch in count():
            order = np.random.default_rng([self.data_seed, epoch]).permutation(size)
            yield from (
                order[: size - size % MICRO_BATCH_SIZE].reshape(-1, MICRO_BATCH_SIZE).tolist()
            )

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.task.bf16):
            return self.task.loss(*batch)

    def fit(self, last: int) -> None:
        data = TensorDataset(*self.task.data[0])
        first = self.scheduler.last_epoch * MICRO_BATCHES
        sampler = islice(self.index_batches(len(data)), first, last * MICRO_BATCHES)
        # With its own generator, the loader leaves dropout's random numbers as they were saved.
        loader = DataLoader(data, batch_size=None, sampler=sampler, generator=torch.Generator())
        recent = []
        for index, batch in enumerate(loader, 1):
            step = self.scheduler.last_epoch + 1
            self.task.prepare(step)
            loss = self.loss(batch)
            (loss / MICRO_BATCHES).backward()
            recent.append(loss.item())
            if index % MICRO_BATCHES:
                continue
            self.task.optimizer.step()
            self.task.optimizer.zero_grad()
            self.scheduler.step()
            if step % 50 == 0:
                print(f"iter {step}/{STEPS} | train loss {np.mean(recent):.4f}")
                recent.clear()

    @torch.no_grad()
    def evaluate(self) -> float:
        self.task.model.eval()
        return self.loss(self.task.data[1]).item()


def main(tasks: Mapping[str, Callable[[bool], Task]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--job", choices=tasks, required=True)
    parser.add_argument("--clean", action="store_true", help="leave the fault out")
    parser.add_argument("--save", metavar="FILE", help="stop at the checkpoint's step, and save")
    parser.add_argument("--resume", metavar="FILE")
    parser.add_argument("--lr-scale", type=float, default=1.0)
    parser.add_argument("--data-seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    trainer = Trainer(tasks[args.job](args.clean), args.lr_scale, args.data_seed)
    if args.resume:
        trainer.resume(args.resume)
    trainer.fit(CHECKPOINT if args.save else STEPS)
    if args.save:
        trainer.save(args.save)
    print(f"held-out loss {trainer.evaluate():.4f}")


if __name__ == "__main__":
    main(TASKS, __doc__)
