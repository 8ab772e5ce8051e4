"""What a resumed sweep runs again, and what it finds stored."""

import dataclasses

import inline
import pytest

import stabsearch as ss
from stabsearch.demo.reader import build


@pytest.fixture
def ran(monkeypatch):
    specs, submit = [], inline.InlineExecutor.submit

    def noting(executor, ticket, spec):
        specs.append(spec)
        submit(executor, ticket, spec)

    monkeypatch.setattr(inline.InlineExecutor, "submit", noting)
    return specs


@pytest.mark.slow
def test_a_finished_sweep_runs_a_few_trials_and_its_scan_again_and_costs_no_more(tmp_path, ran):
    first = inline.search(build, tmp_path, share=0.1).to_dict()
    assert {"preflight", "diagnosis"} <= {spec.kind for spec in ran}
    ran.clear()
    again = inline.search(build, tmp_path, share=0.1).to_dict()
    *repeated, scan = ran
    assert 1 <= len(repeated) <= 3 and all(spec.kind.is_trial for spec in repeated)
    assert scan.experiment.scan
    assert again == first | {"cost": first["cost"] | {"seconds": again["cost"]["seconds"]}}


def test_an_extended_sweep_dry_runs_only_what_is_new_and_keeps_to_its_device(
    tmp_path, ran, monkeypatch
):
    def sweep(trials, *precisions):
        ran.clear()
        space = {"warmup_steps": 5, "precision": precisions}
        inline.search(build, tmp_path, space=space, budget={"trials": trials}, confirm=False)
        return [spec for spec in ran if spec.kind == "preflight"]

    assert len(sweep(4, "fp32")) > 4
    assert sweep(6, "fp32") == [] and ran
    assert {s.settings.cell.precision for s in sweep(7, "fp32", "bf16-mixed")} == {"bf16-mixed"}

    collect = inline.InlineExecutor.collect

    def elsewhere(executor, timeout):
        ended = collect(executor, timeout)
        return [
            dataclasses.replace(f, result=dataclasses.replace(f.result, device="H100"))
            for f in ended
        ]

    monkeypatch.setattr(inline.InlineExecutor, "collect", elsewhere)
    with pytest.raises(ss.StabsearchError, match="trials from cpu, and these would run on H100"):
        sweep(9, "fp32", "bf16-mixed")
    assert ss.load(tmp_path).cost.trials == 7
