"""The examples of docs/optuna.md for studies and notebooks. The others run beside their topics."""

import re

import nbformat
import pytest
import torch
from manual import ROOT, blocks
from nbclient import NotebookClient
from studies.descent import miss
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

pytestmark = pytest.mark.slow

PLAIN, TRAINER = blocks("optuna.md", "python")[:2]
STARTER = (ROOT / "stabsearch/cli/starter/workload.py").read_text()


def test_the_plain_study_and_a_trainers_search(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(PLAIN + TRAINER, names := {})
    assert miss(names["result"]) < 0.25
    assert (tmp_path / "runs/study/report.html").exists()

    def model():
        return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2))

    rows = [{"input_ids": (ids := (torch.arange(6) + n) % 16), "labels": ids} for n in range(16)]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(
        "out", max_steps=24, eval_strategy="steps", eval_steps=3, max_grad_norm=0, **quiet
    )
    trainer = Trainer(model_init=model, args=arguments, train_dataset=rows, eval_dataset=rows[:8])
    result = names["search"](trainer)
    trials = result.trials
    assert len(trials) == 12
    assert 0.01 < result.region.lr_limit.item() < 10
    assert trials.final_loss.min() < 1  # a constant guess scores 2.77
    assert not (trials[trials.final_loss > 3.5].outcome == "stable").any()


def test_a_notebook_shows_the_progress_the_answer_and_the_map(tmp_path):
    sweep = "trial_steps=30, job_steps=60, budget={'trials': 8}, confirm={'runs': 1}, workers=1"
    cells = [STARTER, f"result = ss.search(build, {sweep})\nresult", "ss.compare(result, result)"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    client, updates = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}), []
    process = client.process_message

    def listen(message, *rest):
        if message["msg_type"] == "update_display_data":
            updates.append(message["content"]["data"].get("text/html", ""))
        return process(message, *rest)

    client.process_message = listen
    client.execute()
    steps = [int(m[1]) for html in updates if (m := re.match(r'<progress value="(\d+)"', html))]
    assert steps[0] == 0 and steps[-1] > 100 and updates[-1] == ""
    outputs = notebook.cells[1].outputs
    assert "Warning" not in "".join(each.get("text", "") for each in outputs)
    page = outputs[-1].data["text/html"]
    assert outputs[-1].data["text/plain"].split()[0] in page and "<svg" in page
    assert "No limit fell" in notebook.cells[2].outputs[0].data["text/html"]
