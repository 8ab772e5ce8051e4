"""A folder that is used again says nothing that is out of date."""

import pytest
import torch
from inline import diagnose, faults, search

import stabsearch as ss

QUICK = {"space": {"warmup_steps": 0}, "budget": {"trials": 8}}


def test_repaired_data_is_not_pooled_with_the_failures_that_it_caused(tmp_path):
    path, (inputs, labels) = tmp_path / "inputs.pt", faults.points()
    torch.save(inputs.index_fill(0, torch.tensor(17), torch.nan), path)

    def build(trial):
        return faults.workload(faults.mlp(), torch.load(path), labels)

    for _ in range(2):
        assert search(build, tmp_path / "out", **QUICK).status == "no_stable_setting"
    torch.save(inputs, path)
    for _ in range(2):
        with pytest.raises(ss.StabsearchError, match=r"(bad sample|other losses).*another --out"):
            search(build, tmp_path / "out", **QUICK)
    assert ss.load(tmp_path / "out").diagnoses[0].samples == [17]


def test_a_changed_factory_that_fails_its_preflight_leaves_no_recommendation(tmp_path):
    search(faults.healthy, tmp_path, **QUICK)
    with pytest.raises(ss.StabsearchError, match="returned NoneType"):
        search(lambda trial: None, tmp_path, allow_changed=True, **QUICK)
    assert not (tmp_path / "recommended.yaml").exists()


def test_a_report_keeps_the_sweeps_versions_and_cost(tmp_path, monkeypatch):
    before = search(faults.steep_regression, tmp_path, **QUICK).to_dict()
    monkeypatch.setattr(ss, "__version__", "99")
    assert diagnose(tmp_path, target=faults.steep_regression)[0].steps > 0
    assert ss.load(tmp_path).to_dict() == before
