"""Small models, data and Trainer subclasses for the Hugging Face adapter's tests."""

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    Trainer,
)

# Not a multiple of the batch size, so each epoch ends with a short step.
SAMPLES = 43


def samples():
    """Counting sequences of unequal lengths, with a column that the model does not take."""
    rows = [[1 + (index + step) % 15 for step in range(3 + index % 7)] for index in range(SAMPLES)]
    return [{"input_ids": row, "label": row[0] % 3, "source": "count"} for row in rows]


def pad(rows):
    assert all("source" not in row for row in rows)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(r["input_ids"]) for r in rows], True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}


def gpt(kind=GPT2LMHeadModel, dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    tokens = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    return kind(GPT2Config(n_embd=16, n_layer=1, n_head=2, num_labels=3, **tokens, **rates))


def lora():
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return {"model": get_peft_model(gpt(), config)}


def classifier():
    def collate(rows):
        return pad(rows) | {"labels": torch.tensor([row["label"] for row in rows])}

    return {"model": gpt(GPT2ForSequenceClassification), "data_collator": collate}


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return F.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


class Penalised(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        assert outputs.logits.dtype == torch.float32
        self.log({"penalty": 0.0})
        progress = self.state.global_step / self.state.max_steps
        return loss + progress * outputs.logits.square().mean()


class TwoPasses(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.accelerator.backward(model.lm_head.weight.abs().mean())
        return loss


class OwnGroups(Trainer):
    def create_optimizer(self, model=None):
        first, *rest = self.model.parameters()
        groups = [{"params": [first], "lr": 10 * self.args.learning_rate}, {"params": rest}]
        self.optimizer = torch.optim.SGD(groups, lr=self.args.learning_rate, momentum=0.9)
        return self.optimizer


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples()[:40])
