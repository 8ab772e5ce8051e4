import json
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from inline import search, spec_of
from manual import blocks
from ruamel.yaml import YAML

import stabsearch as ss
from stabsearch.config.target import resolve
from stabsearch.config.templates import read_template
from stabsearch.runners.script.run_script import run_script_trial

# Each has a number, a whole text, a text inside another, and what is not ours to fill.
FORMS = {
    "a.yaml": (
        "lr: {lr}  # {x}\nx: '{x}'\ny: |-\n  <{x}>\n\nz: [\"${x} {{x}} {task}\", no]\n",
        [yaml.safe_load, YAML(typ="safe", pure=True).load],
    ),
    "a.toml": (
        "lr = {lr}  # it's {x}\nx = {x}\ny = '''<{x}>'''\nz = ['${x} {{x}} {task}', false]\n",
        [tomllib.loads],
    ),
    "a.json.in": (
        '{"lr":"{lr}", "x":{x}, "y": "<{x}>", "z": ["${x} {{x}} {task}", false]}',
        [json.loads],
    ),
}
READER = """
import random, sys, re
settings = dict(re.findall(r"(?m)^(\\w+): (.*)", open(sys.argv[1]).read()))
x, warmup = 1.0, int(settings["warmup_steps"])
for step in range(1, 200):
    error = x - random.Random(step).gauss(0, 0.01)
    x -= float(settings["learning_rate"]) * min(1, step / max(1, warmup)) * error
    print(f"step {step} loss {error * error}")
"""
HYDRA = """
import hydra
@hydra.main(version_base=None)
def main(config):
    for step in range(1, 50):
        print(f"step {step} loss {config.lr / step}")
main()
"""


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    for name, (text, _) in FORMS.items():
        (folder / name).write_text(text)
    return {name: read_template("config", folder / name, {"lr": [], "x": []}) for name in FORMS}


AWKWARD = ["no", "1e-4", "a: b\nlr: 9", '" # \\', "{lr}", "*a", "", "\x85\u2028\x7f\U0001f600"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.sampled_from(AWKWARD) | st.text(), st.floats(1e-12, 1e20))
def test_a_value_stays_a_value_whatever_its_text(templates, text, lr):
    for name, (_, readers) in FORMS.items():
        for read in readers:
            found = read(templates[name].filled({"lr": lr, "x": text}))
            assert found.pop("z")[0] == "${x} {{x}} {task}"
            assert found == {"lr": lr, "x": text, "y": f"<{text}>"}


def test_the_rest_of_the_file_is_left_as_it_was(templates):
    filled = templates["a.yaml"].filled({"lr": 1e-5, "x": True})
    assert filled == 'lr: 1.0e-05  # {x}\nx: true\ny: "<true>"\n\nz: ["${x} {{x}} {task}", no]\n'
    assert templates["a.json.in"].filename == "a.json"


@pytest.mark.parametrize(
    ("name", "text", "config", "message"),
    [
        ("t.yaml", "lr: {lr}\nwd: {decay}", {}, "line 2, {decay} is not a placeholder"),
        ("t.toml", "lr = {lrr}", {}, "Did you mean 'lr'"),
        ("t.toml", "lr = {lr}\nout = {trial_dir}/x", {}, "line 2"),
        ("t.yaml", "lr: [{lr}", {}, "cannot be used"),
        ("t.yaml", "# {batch_size}", {"space": {"batch_size": [1, 2]}}, "has no {batch_size}"),
        ("t.toml", "a = [{lr}, {x}]", {"space": {"params": {"x": [None, 1]}}}, "TOML cannot hold"),
        ("t.py", "a = {lr}, '{x}'", {"space": {"params": {"x": ["'"]}}}, "only YAML, JSON or TOML"),
        ("t.yaml", "lr: {lr}", {"command": ["train", "{lr}"]}, "never see that template"),
        ("t.yaml", "lr: {lr}", {"templates": {"Config": "none.yaml"}}, "No such file"),
        ("t.yaml", "lr: {lr}", {"templates": {"seed": "t.yaml"}}, "cannot name a template"),
        ("t.yaml", "lr: {lr}", {"command": None, "workload": "a:b"}, "are for a `command`"),
    ],
)
def test_a_bad_template_is_refused_with_its_fix(tmp_path, name, text, config, message):
    (tmp_path / name).write_text(text)
    config = {"command": ["train", "{Config}"], "templates": {"Config": name}} | config
    with pytest.raises(ss.StabsearchError, match=message):
        resolve(None, config, tmp_path)


@pytest.mark.slow
def test_the_manuals_example_is_swept_launched_and_tied_to_its_template(tmp_path):
    for name, text in zip(
        ["train.yaml", "ss.yaml"], blocks("scripts.md", "yaml", "Placeholders"), strict=True
    ):
        (tmp_path / name).write_text(text.replace("[python,", f"[{sys.executable}, -S,"))
    (tmp_path / "train.py").write_text(READER)
    config = {"budget": {"trials": 10}, "space": {"warmup_steps": [0, 10]}}
    result = search(tmp_path / "ss.yaml", tmp_path / "out", **config)
    filled = yaml.safe_load((tmp_path / "out/recommended-config.yaml").read_text())
    assert filled["learning_rate"] == result.recommended.lr < 2
    assert filled["warmup_steps"] == result.recommended.warmup_steps
    launched = subprocess.run(shlex.split(result.launch), cwd=tmp_path, capture_output=True)
    assert float(launched.stdout.split()[-1]) < 0.01
    with (tmp_path / "train.yaml").open("a") as file:
        file.write("dropout: 0.1\n")
    with pytest.raises(ss.StabsearchError, match="has changed"):
        search(tmp_path / "ss.yaml", tmp_path / "out", **config)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 does not start on it")
def test_a_hydra_script_leaves_no_folder(tmp_path):
    (tmp_path / "train.py").write_text(HYDRA)
    words = [sys.executable, "train.py", "+lr={lr}", "--config-dir", "."]
    request = resolve(None, {"command": words}, tmp_path)
    result = run_script_trial(request.factory, tmp_path, spec_of(), lambda step: None)
    assert result.outcome == "stable"
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
