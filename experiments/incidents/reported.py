"""Ten publicly reported bugs that spoil a job without a NaN or a crash. `cured=True` fixes each.

Written by a model that had not seen how stabsearch judges a trial.
"""

import copy
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from faults import cross_entropy, workload
from sklearn.datasets import load_digits
from torch import nn

import stabsearch as ss

ALPHABET = 96
CONTEXT = 12
WIDTH = 32


@ss.cached
def digits() -> tuple[torch.Tensor, torch.Tensor]:
    """Handwritten digits by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0): 64 pixels in [0, 1]."""
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels[:1792], dtype=torch.float32) / 16, torch.tensor(labels[:1792])


@ss.cached
def passages() -> tuple[torch.Tensor, torch.Tensor]:
    """Characters of Python's language reference, and the character that follows each."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = torch.tensor(list(text.encode("ascii", "ignore"))) - 32
    rows = codes.unfold(0, CONTEXT + 1, CONTEXT)[:16384]
    return rows[:, :-1], rows[:, 1:]


def classifier() -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    )


class CharModel(nn.Module):
    def __init__(self, *, causal: bool = True) -> None:
        super().__init__()
        self.causal = causal
        self.embed, self.head = nn.Embedding(ALPHABET, WIDTH), nn.Linear(WIDTH, ALPHABET)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.0, batch_first=True)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=codes.device).triu(1)
        tokens = self.embed(codes) + self.positions
        return self.head(self.block(tokens, future if self.causal else None))


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def double_softmax(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Probabilities go into cross-entropy, which softens them again: rare classes are given up.
    https://github.com/illiterate/BertClassifier/issues/2"""

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        logits = model(batch[0])
        return token_loss(logits if cured else logits.softmax(-1), batch[1])

    return workload(CharModel(), *passages(), loss=loss)


def labels_shifted_twice(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """The loss shifts labels that were shifted already, so the model learns the token after next.
    https://github.com/huggingface/transformers/issues/47394"""
    codes, following = passages()

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return token_loss(model(batch[0])[:, :-1], batch[1][:, 1:])

    return workload(CharModel(), codes, codes if cured else following, loss=loss)


def future_leak(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """A decoder has no causal mask, so it learns to copy its label from the next position.
    https://github.com/huggingface/transformers/issues/48745"""

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return token_loss(model(batch[0])[:, :-1], batch[1][:, :-1])

    return workload(CharModel(causal=cured), *passages(), loss=loss)


class RowTransformer(nn.Module):
    """Reads a digit as eight rows, and classifies it from a class token."""

    def __init__(self, *, batch_first: bool) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 10)
        self.positions = nn.Parameter(0.2 * torch.randn(9, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.0, batch_first=batch_first)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        tokens = F.pad(self.embed(pixels.unflatten(1, (8, 8))), (0, 0, 1, 0)) + self.positions
        return self.head(self.block(tokens)[:, 0])


def attention_across_batch(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Without `batch_first=True`, attention mixes the samples of a batch and not their tokens.
    https://github.com/Exorust/TorchLeet/issues/5"""
    return workload(RowTransformer(batch_first=cured), *digits())


def reshape_for_permute(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Scores [N, classes, frames] are reshaped to rows with no permute, and meet the wrong labels.
    https://github.com/weirme/FCSN/issues/32"""
    pixels, labels = digits()
    clips = torch.randint(len(labels), (4096, 16), generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Conv1d(64, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, 10, 1))

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        scores = model(batch[0]).log_softmax(1)
        rows = (scores.transpose(1, 2) if cured else scores).reshape(-1, 10)
        return F.nll_loss(rows, batch[1].flatten())

    return workload(model, pixels[clips].transpose(1, 2), labels[clips], loss=loss)


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base(inputs) + self.up(self.down(inputs))


@ss.cached
def pretrained_on_mirrored() -> nn.Sequential:
    model, (pixels, labels) = classifier(), digits()
    mirrored = pixels.unflatten(1, (8, 8)).flip(2).flatten(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        cross_entropy(model, [mirrored, labels]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def lora_all_zero(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """A later initialisation zeroes LoRA's A as well as its B, so neither ever has a gradient.
    https://github.com/nvidia-cosmos/cosmos-predict2.5/pull/15"""
    model = copy.deepcopy(pretrained_on_mirrored())
    for index in (0, 2, 4):
        model[index] = Adapted(model[index])
        if not cured:
            nn.init.zeros_(model[index].down.weight)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return workload(model, *digits(), optimizer=torch.optim.AdamW(trainable, lr=trial.lr))


def rescaled_twice(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Pixels already in [0, 1] are divided by 255 before they are normalised, and so look alike.
    https://github.com/SarahwXU/HiSup/issues/35"""
    pixels, labels = digits()
    scaled = pixels if cured else pixels / 255
    return workload(classifier(), (scaled - 0.3) / 0.38, labels)


def never_zeroed(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """With no `zero_grad`, each update uses the sum of all the gradients so far.
    https://github.com/pytorch/pytorch/issues/47175"""
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9)

    # The loop that runs a workload clears the gradients, so the uncleared sum is kept here.
    def add_earlier_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight in optimizer.param_groups[0]["params"]:
            state = optimizer.state[weight]
            state["uncleared"] = weight.grad.add_(state.get("uncleared", 0)).clone()

    if not cured:
        optimizer.register_step_pre_hook(add_earlier_gradients)
    return workload(model, *digits(), optimizer=optimizer)


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


def summed_kl(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """A VAE sums its KL term but averages its squared error, so the decoder ignores the code.
    https://github.com/zdebruine/MMVAE/pull/19"""
    pixels, _ = digits()

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        rebuilt, mean, log_variance = model(batch[0])
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        if cured:
            return (F.mse_loss(rebuilt, batch[0], reduction="sum") + divergence) / len(rebuilt)
        return F.mse_loss(rebuilt, batch[0]) + divergence

    return workload(Autoencoder(), (pixels - 0.3) / 0.38, loss=loss)


def unsorted_masks(trial: ss.TrialContext, *, cured: bool = False) -> ss.Workload:
    """Images and masks are paired from two unsorted listings, so each image has the wrong mask.
    https://github.com/JCruan519/EGE-UNet/issues/1"""
    images = digits()[0].view(-1, 1, 8, 8)
    masks = (images > 0.5).float()
    if not cured:
        masks = masks[torch.randperm(len(masks), generator=torch.Generator().manual_seed(0))]
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    return workload(model, images, masks, loss=loss)


FAULTS: list[tuple[Callable[..., ss.Workload], dict]] = [
    (double_softmax, {"lr": 3e-3, "precision": "fp32", "batch_size": 16}),
    (labels_shifted_twice, {"lr": 3e-3, "precision": "fp32", "batch_size": 16}),
    (future_leak, {"lr": 3e-3, "precision": "fp32", "batch_size": 16}),
    (attention_across_batch, {"lr": 3e-3, "precision": "fp32", "batch_size": 32}),
    (reshape_for_permute, {"lr": 3e-3, "precision": "fp32", "batch_size": 16}),
    (lora_all_zero, {"lr": 3e-3, "precision": "fp32", "batch_size": 32}),
    (rescaled_twice, {"lr": 1e-3, "precision": "fp32", "batch_size": 32}),
    (never_zeroed, {"lr": 3e-2, "precision": "fp32", "batch_size": 32}),
    (summed_kl, {"lr": 3e-3, "precision": "fp32", "batch_size": 32}),
    (unsorted_masks, {"lr": 3e-3, "precision": "fp32", "batch_size": 32}),
]


def main() -> None:
    for factory, baseline in FAULTS:
        for cured in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                result = ss.check(
                    f"{__file__}:{factory.__name__}",
                    out=folder,
                    baseline=baseline | {"params": {"cured": cured}},
                    trial_steps=60,
                    job_steps=300,
                    workers=1,
                )
            causes = [each.cause for each in result.diagnoses]
            print(factory.__name__, cured, result.baseline.verdict, causes, result.warnings)


if __name__ == "__main__":
    main()
