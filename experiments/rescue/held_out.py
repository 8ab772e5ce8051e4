"""Two jobs that are kept out of all tuning: do not read on if you are working on `rescue`.

They use the loop and the options of epochs.py.
"""

import torch
import torch.nn.functional as F
from corpus import ALPHABET, clothes, fortunes
from epochs import CHECKPOINT, STEPS, main
from jobs import Job
from torch import Tensor, nn

JOBS = {
    "held_out_1": Job(
        "held_out_1",
        "held_out.py",
        "BatchNorm's statistics are frozen at a high rate",
        CHECKPOINT,
        400,
        STEPS - CHECKPOINT,
        ("learning_rate", "bad_schedule"),
    ),
    "held_out_2": Job(
        "held_out_2",
        "held_out.py",
        "weight decay takes an unused embedding's norm to 0, under a division",
        CHECKPOINT,
        500,
        STEPS - CHECKPOINT,
        ("unsafe_operation", "optimizer_underflow"),
    ),
}


class FrozenStatistics:
    """BatchNorm's statistics are frozen at step 1,130, as in recipes for quantization. The rate
    was only stable while each batch was normalized. The clean job never freezes them."""

    def __init__(self, clean: bool) -> None:
        self.clean = clean
        self.bf16 = False
        self.data = [(images.flatten(1), labels) for images, labels in clothes()]
        self.model = nn.Sequential()
        for inputs in (196, 64, 64, 64, 64, 64, 64):
            self.model.extend([nn.Linear(inputs, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU()])
        self.model.append(nn.Linear(64, 10))
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), 0.15, momentum=0.9, weight_decay=3e-3
        )

    def prepare(self, step: int) -> None:
        self.model.train(self.clean or step < 1130)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images), labels)


class UnitEmbedding(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ALPHABET, width) * 0.3)
        self.eps = eps

    def forward(self, text: Tensor) -> Tensor:
        table = self.weight / (self.weight.norm(dim=1, keepdim=True) + self.eps)
        return F.one_hot(text, ALPHABET).float() @ table


class UnusedRows:
    """Adam's L2 penalty shrinks the row of a character that never occurs. Its norm underflows,
    and the embedding divides by it. The clean job adds an eps to the norm."""

    def __init__(self, clean: bool) -> None:
        self.bf16 = False
        self.data = [(text[:, -3:], following[:, -1]) for text, following in fortunes()]
        self.model = nn.Sequential(
            UnitEmbedding(16, 1e-12 if clean else 0.0),
            nn.Flatten(),
            nn.Linear(48, 96),
            nn.ReLU(),
            nn.Linear(96, ALPHABET),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), 5e-3, weight_decay=1e-5)

    def prepare(self, step: int) -> None:
        pass

    def loss(self, text: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(self.model(text), following)


TASKS = {"held_out_1": FrozenStatistics, "held_out_2": UnusedRows}

if __name__ == "__main__":
    main(TASKS, __doc__)
