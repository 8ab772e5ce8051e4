"""Read what a release stored, and set it beside what today's code makes of it."""

import csv
import hashlib
import json
import shutil
import sys

import stabsearch as ss

# A later release may judge the stored curves better, but never loses or changes what was run.
AS_RUN = ("number", "kind", "lr", "warmup_steps", "precision", "seed", "steps")
DECIDED = ("status", "recommended", "confirmation", "baseline", "diagnoses", "cost")


def contents(folder):
    paths = sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def rows(folder):
    with (folder / "trials.csv").open(newline="") as table:
        return list(csv.DictReader(table))


def as_run(folder):
    return [
        {k: v for k, v in row.items() if k in AS_RUN or k.startswith("params.")}
        for row in rows(folder)
    ]


def holds(new, old):
    """Fields may be added."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def digest(folder):
    return hashlib.sha256(repr(contents(folder)).encode()).hexdigest()


def working_copy(release, tmp_path, monkeypatch):
    shutil.copytree(release, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "project"


def opened(folder):
    """Its stored report and today's, once every decision and field is seen to be kept."""
    before = contents(folder)
    old, new = json.loads((folder / "report.json").read_text()), ss.load(folder).to_dict()
    assert [name for name in DECIDED if not holds(new[name], old[name])] == []
    assert old.keys() <= new.keys()
    for then, now in zip(old["region"], new["region"], strict=True):
        assert then.keys() <= now.keys()
        if then["lr_limit"]:
            assert then["lr_limit_low"] < now["lr_limit"] < then["lr_limit_high"]
    assert contents(folder) == before
    return old, new
