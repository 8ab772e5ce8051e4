"""The live jobs, by name."""

from dataclasses import replace
from functools import partial

import pretrained
from factory import Job
from models import (
    LanguageModel,
    Recurrent,
    ResNet,
    Transformer,
    classify,
    convnet,
    each_character,
    last_character,
    reconstruct,
    stack,
)
from samples import ALPHABET, clothes, five_classes, prose, source_code
from torch import nn

text_fine_tune = partial(
    Job,
    data=prose,
    loss=each_character,
    optimizer="AdamW",
    batch_size=16,
    norm="layer",
    pretrained=True,
)
image_fine_tune = partial(Job, data=partial(five_classes, 5), loss=classify, pretrained=True)

JOBS = {
    "mlp_sgd": Job(lambda: stack(nn.ReLU, 196, 48, 48, 10), clothes, classify, "SGD", "constant"),
    "mlp_adam": Job(lambda: stack(nn.ReLU, 196, 48, 48, 10), clothes, classify, "Adam", "constant"),
    "deep_sgd": Job(
        lambda: stack(nn.GELU, 196, 32, 32, 32, 10), clothes, classify, "SGD", "cosine"
    ),
    "autoencoder": Job(
        lambda: stack(nn.ReLU, 196, 32, 16, 32, 196), clothes, reconstruct, "Adam", "cosine"
    ),
    "characters": Job(
        lambda: nn.Sequential(nn.Embedding(ALPHABET, 12), stack(nn.GELU, 96, 64, ALPHABET)),
        source_code,
        last_character,
        "AdamW",
        "constant",
    ),
    "transformer": Job(
        Transformer, source_code, each_character, "AdamW", "cosine", 16, norm="layer"
    ),
    "convnet": Job(convnet, clothes, classify, "Adam", "linear", 16, held_out=True),
    "rnn": Job(Recurrent, source_code, each_character, "SGD", "constant", 16, held_out=True),
    "post_norm": Job(
        partial(LanguageModel, 2),
        source_code,
        each_character,
        "AdamW",
        "cosine",
        8,
        norm="layer",
    ),
    "resnet": Job(
        ResNet,
        clothes,
        classify,
        "SGD",
        "cosine",
        batch_size=16,
        job_steps=8000,
        warmup_steps=100,
        weight_decay=5e-4,
        norm="batch",
    ),
    "muon": Job(
        lambda: stack(nn.GELU, 196, 32, 32, 32, 10),
        clothes,
        classify,
        "Muon",
        "linear",
        64,
        held_out=True,
        job_steps=4000,
        warmup_steps=50,
        weight_decay=0.1,
    ),
    "resumed": replace(
        pretrained.INTERRUPTED,
        model=pretrained.resumed_model,
        optimizer_state=pretrained.resumed_optimizer_state,
        start_step=pretrained.CHECKPOINT_STEP,
        job_steps=pretrained.INTERRUPTED.job_steps - pretrained.CHECKPOINT_STEP,
        pretrained=True,
        held_out=True,
    ),
    "lora_300": text_fine_tune(
        pretrained.text_lora, decay="linear", job_steps=300, warmup_steps=10, weight_decay=0.0
    ),
    "lora_2000": text_fine_tune(
        pretrained.text_lora,
        data=partial(prose, capitals=True),
        decay="cosine",
        job_steps=2000,
        warmup_steps=60,
        weight_decay=0.0,
    ),
    "full_overfit": text_fine_tune(
        pretrained.text_model,
        data=partial(prose, 1200),
        decay="linear",
        job_steps=600,
        warmup_steps=30,
    ),
    "full_3_epochs": text_fine_tune(
        pretrained.text_model,
        data=partial(prose, 2400),
        decay="linear",
        job_steps=450,
        warmup_steps=20,
    ),
    "lora_5_epochs": text_fine_tune(
        pretrained.text_lora,
        data=partial(prose, 1600),
        decay="constant",
        job_steps=500,
        warmup_steps=20,
        weight_decay=0.0,
    ),
    "full_images": image_fine_tune(
        pretrained.image_model,
        optimizer="SGD",
        decay="cosine",
        job_steps=1000,
        warmup_steps=50,
        weight_decay=1e-4,
    ),
    "lora_images": image_fine_tune(
        pretrained.image_lora,
        optimizer="AdamW",
        decay="constant",
        job_steps=500,
        warmup_steps=20,
        held_out=True,
    ),
    "full_3000": text_fine_tune(
        pretrained.text_model, decay="cosine", job_steps=3000, warmup_steps=100, held_out=True
    ),
}
