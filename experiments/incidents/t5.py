"""The T5 family under fp16: flan-t5-small overflows, and t5-small only skips its first updates.

stabsearch check configs/t5.yaml
stabsearch check configs/t5.yaml --set baseline.params.name=google-t5/t5-small
"""

import copy
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import stabsearch as ss


@ss.cached
def pretrained(name: str) -> torch.nn.Module:
    return AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)


@ss.cached
def continuations(name: str) -> list[dict[str, torch.Tensor]]:
    """Twelve tokens of Python's language reference, and the four that follow."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = " ".join(topics["execmodel"].split() + topics["compound"].split())[:20000]
    rows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 16, 16)
    end = torch.tensor([tokenizer.eos_token_id])
    return [{"input_ids": torch.cat([row[:12], end]), "labels": row[12:]} for row in rows]


def build(trial: ss.TrialContext, *, name: str = "google/flan-t5-small") -> ss.Workload:
    model = copy.deepcopy(pretrained(name))
    model.shared.requires_grad_(False)
    model.lm_head.requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return ss.Workload(
        model=model,
        data=continuations(name),
        loss=lambda model, batch: model(**batch).loss,
        optimizer=torch.optim.AdamW(trained, lr=trial.lr, fused=True),
    )
