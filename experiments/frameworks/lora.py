"""Tune distilgpt2 on docstrings with LoRA and a Hugging Face Trainer. Four lines make it sweepable.

From the repository's root:

    stabsearch run configs/lora.yaml       # sweep
    python -m experiments.frameworks.lora  # train
"""

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import stabsearch as ss  # added
from experiments.workloads.corpora import docstring_sentences

NAME = "distilbert/distilgpt2"


@ss.cached  # added
def load() -> tuple[list[dict[str, list[int]]], DataCollatorForLanguageModeling]:
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    samples = [tokenizer(text, truncation=True, max_length=8) for text, _ in docstring_sentences()]
    return samples, DataCollatorForLanguageModeling(tokenizer, mlm=False)


def make_trainer() -> Trainer:
    samples, collator = load()
    lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)
    args = TrainingArguments(
        "runs/lora-job", learning_rate=2e-4, per_device_train_batch_size=4, max_steps=80
    )
    return Trainer(model, args, data_collator=collator, train_dataset=samples)


def build(trial: ss.TrialContext) -> ss.Workload:  # added
    return ss.from_trainer(make_trainer(), trial)  # added


if __name__ == "__main__":
    make_trainer().train()
