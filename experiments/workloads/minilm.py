"""Fine-tune the pretrained all-MiniLM-L6-v2 to tell which package a docstring comes from."""

import copy

import torch
import torch.nn.functional as F
from corpora import PACKAGES, docstring_sentences
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

import stabsearch as ss

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@ss.cached
def pretrained() -> nn.Module:
    return AutoModel.from_pretrained(NAME, add_pooling_layer=False)


@ss.cached
def sentences() -> TensorDataset:
    texts, labels = zip(*docstring_sentences(), strict=True)
    tokens = AutoTokenizer.from_pretrained(NAME)(
        list(texts), padding="max_length", truncation=True, max_length=12, return_tensors="pt"
    )
    return TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(pretrained())  # each trial trains its own copy
        self.encoder.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(PACKAGES))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head((hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True))


def build(trial: ss.TrialContext) -> ss.Workload:
    model = Classifier()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return ss.Workload(
        model=model,
        data=sentences(),
        loss=lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]),
        optimizer=torch.optim.AdamW(trained, lr=trial.lr, fused=True),
    )
