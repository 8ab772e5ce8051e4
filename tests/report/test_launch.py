import ast
import shlex
import subprocess
import sys

import pytest
import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.report.launch import launch_text

SETTINGS = {
    "lr": 3e-4,
    "warmup_steps": 15,
    "precision": "bf16-mixed",
    "batch_size": 32,
    "params": {},
}


def arguments(text, call):
    (node,) = [
        n for n in ast.walk(ast.parse(text)) if getattr(getattr(n, "func", 0), "id", 0) == call
    ]
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}


def test_training_arguments():
    text = launch_text({"style": "huggingface", "micro_batch_size": 4}, SETTINGS)
    assert arguments(text, "TrainingArguments") == {
        "learning_rate": 3e-4,
        "warmup_steps": 15,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 8,
        "bf16": True,
        "fp16": False,
    }


def test_with_ranks_each_device_takes_its_part_of_the_batch():
    text = launch_text({"style": "huggingface", "micro_batch_size": 4, "ranks": 2}, SETTINGS)
    given = arguments(text, "TrainingArguments")
    assert (given["per_device_train_batch_size"], given["gradient_accumulation_steps"]) == (4, 4)
    assert "on 2 devices" in text


def test_over_a_frozen_half_base_only_the_trained_weights_are_widened():
    text = launch_text(
        {"style": "huggingface", "half_weights": True, "frozen_half": True}, SETTINGS
    )
    model = torch.nn.Linear(2, 2).bfloat16()
    model.weight.requires_grad_(False)
    exec(text, {"model": model, "TrainingArguments": dict})
    assert (model.weight.dtype, model.bias.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("micro", "size"), [(None, 32), (64, 32), (6, 4), (1, 1)])
def test_the_batch_size_is_kept_whatever_the_micro_batch(micro, size):
    text = launch_text({"style": "huggingface", "micro_batch_size": micro}, SETTINGS)
    given = arguments(text, "TrainingArguments")
    assert given["per_device_train_batch_size"] == size == 32 / given["gradient_accumulation_steps"]


@pytest.mark.parametrize(
    ("precision", "half_weights", "cast"),
    [("bf16-true", False, "model.to(torch.bfloat16)"), ("fp32", True, "model.float()")],
)
def test_the_weights_are_cast_as_in_the_trials(precision, half_weights, cast):
    launch = {"style": "huggingface", "half_weights": half_weights}
    text = launch_text(launch, SETTINGS | {"precision": precision})
    assert f"model = {cast}" in text
    assert not arguments(text, "TrainingArguments")["bf16"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("fp32", "32-true"),
        ("tf32", "32-true"),
        ("fp16-mixed", "16-mixed"),
        ("bf16-true", "bf16-true"),
    ],
)
def test_lightning_trainer(ours, theirs):
    launch = {"style": "lightning", "micro_batch_size": 8, "job_steps": 1000, "samples": 330}
    text = launch_text(launch, SETTINGS | {"precision": ours, "max_grad_norm": 0.5})
    assert arguments(text, "Trainer") == {
        "precision": theirs,
        "max_steps": 1000,
        "max_epochs": 91,
        "accumulate_grad_batches": 4,
        "gradient_clip_val": 0.5,
    }
    assert "lr=3e-4" in text and "batch_size=8" in text
    assert ("matmul_precision" in text) == (ours == "tf32")


@pytest.mark.parametrize(("own", "warned"), [(1000, False), (50000, True)])
def test_a_job_of_another_length_than_the_sweeps_is_pointed_out(own, warned):
    launch = {"style": "huggingface", "job_steps": 1000, "own_max_steps": own}
    assert (f"your {own} steps" in launch_text(launch, SETTINGS)) == warned


def test_a_rate_is_never_rounded():
    text = launch_text({"style": "huggingface"}, SETTINGS | {"lr": 1.23456e-4})
    assert arguments(text, "TrainingArguments")["learning_rate"] == 1.23456e-4


def test_a_param_stays_inside_its_comment():
    text = launch_text({"style": "lightning"}, SETTINGS | {"params": {"name": "a\nb = 1"}})
    assert not any(isinstance(node, ast.Assign) for node in ast.parse(text).body)
    assert "name=" in text


def test_a_command_is_filled_in_and_quoted():
    argv = ["python", "my train.py", "--lr={lr}", "{warmup_steps}/{job_steps}", "{precision}"]
    argv += [
        "{batch_size}",
        "{seed}",
        "{trial_dir}/last",
        "{name}",
        "{norm}",
        '{"a": 1}',
        "{epoch}",
    ]
    launch = {"style": "command", "argv": argv, "values": {"job_steps": 1000, "seed": 0}}
    params = {"name": "it's $HOME; {lr}", "norm": True}
    assert shlex.split(launch_text(launch, SETTINGS | {"params": params})) == [
        *["python", "my train.py", "--lr=0.0003", "15/1000", "bf16-mixed", "32", "0"],
        *["output/last", "it's $HOME; {lr}", "true", '{"a": 1}', "{epoch}"],
    ]


def test_an_unknown_style_is_named():
    with pytest.raises(StabsearchError, match="Did you mean 'lightning'"):
        launch_text({"style": "lightening"}, SETTINGS)


def test_it_needs_no_torch():
    check = "import sys, stabsearch.report.launch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
