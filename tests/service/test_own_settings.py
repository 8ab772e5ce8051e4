"""Workloads whose baseline and length are read from themselves, and their rescue."""

import json
from dataclasses import replace

import pytest
from service.conftest import Server

from stabsearch.core.attachment import Declared
from stabsearch.service.estimate import estimate
from stabsearch.service.form import fields_of
from stabsearch.service.models import Limits
from stabsearch.service.workloads import load_workloads

SCRIPT = """
import math
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
for step in range(1, 121):
    inputs = torch.randn(32, 4) * (math.nan if step == 40 else 1)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
"""
CONFIGS = {
    "script": "{command: [python, train.py], workers: 1}",
    "trainer": "{workload: 'trainer.py:build', budget: {share: 0.2}}",
}


def write_workloads(folder):
    (folder / "train.py").write_text(SCRIPT)
    (folder / "trainer.py").write_text("def build(trial):\n    return ss.from_trainer(trainer)\n")
    for name, text in CONFIGS.items():
        (folder / f"{name}.yaml").write_text(text)
    return [f"{name}={folder / name}.yaml" for name in CONFIGS]


@pytest.fixture
def workloads(tmp_path):
    return load_workloads(write_workloads(tmp_path), [], Limits())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("own"))
    try:
        named = write_workloads(server.folder)
        yield server.start("--max-steps", "5000", *(f"--workload={each}" for each in named))
    finally:
        server.close()


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kind", ["run", "check", "rescue"])
def test_nothing_need_be_given_and_no_length_is_made_up(workloads, name, kind):
    workload = workloads[name]
    defaults = {field.key: field.default for field in fields_of(workload, kind)}
    assert defaults["job_steps"] == ""
    for given in ({}, {"budget.share": 2}):
        found = workload.vet(given, kind)
        assert not found.problems
        assert ",000" not in estimate(found.plan, knows_length=found.knows_length)


def test_a_scripts_form_has_only_what_can_be_set_from_inside_it(workloads):
    keys = {
        field.key for kind in ("run", "check") for field in fields_of(workloads["script"], kind)
    }
    assert keys >= {"baseline.lr", "baseline.precision", "space.optimizer.weight_decay"}
    assert not keys & {"job_samples", "space.batch_size", "space.precision", "within"}


def test_the_limit_holds_once_the_length_is_known(workloads):
    trainer = workloads["trainer"]
    stored = replace(trainer.vet({}, "run").plan, declared=Declared(lr=0.1, job_steps=10**7))
    assert not trainer.vet({}, "run", stored=stored).problems  # the operator's own share
    problems = trainer.vet({"budget.share": 0.3}, "run", stored=stored).problems
    assert "limit of 2,000,000" in problems["budget.share"]


@pytest.mark.slow
def test_a_share_that_proves_too_large_is_stopped_and_can_be_lowered(served):
    id = served.submit({"budget.share": 100}, "script")
    assert "over this service's limit of 5,000" in served.reaches(id, "done", "failed")["error"]
    served.until(lambda: not served.driver(id))
    assert served.post(f"{id}/extend", {"set": {"budget.share": 50}}).status_code == 422
    assert served.post(f"{id}/extend", {"set": {"budget.share": 5}}).json()["state"] == "queued"
    served.post(f"{id}/cancel")


@pytest.mark.slow
def test_a_script_is_rescued_with_its_own_rate_and_length(served):
    script = served.popen("submit", "script", "--rescue", "--within", "50", "--wait", "--json")
    printed, progress = script.communicate(timeout=240)
    assert script.returncode == 1, progress
    report = json.loads(printed)
    assert (report["command"], report["job_steps"]) == ("rescue", 120)
    assert report["baseline"]["settings"]["lr"] == 0.02
    assert (report["diagnoses"][0]["cause"], report["diagnoses"][0]["step"]) == ("bad_batch", 40)
    assert report["baseline"]["fixes"] and report["cost"]["steps"] <= 600

    id = progress.split()[1].rpartition("/")[2]
    assert served.get(id)["answer"] == "no_go"
    assert served.get(f"{id}/map")["trials"]
    draft = served.http.post(
        f"/api/page/sweeps/{id}/drafts", json={"fields": {"budget.share": "9"}}
    )
    assert "of a job of 120 steps" in draft.json()["estimate"]
