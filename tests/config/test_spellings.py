"""What means the same gives the same plan."""

import json

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from stabsearch.cli.main import commands
from stabsearch.config.defaults import make_plan
from stabsearch.config.reading import parse_overrides
from stabsearch.config.strict_formats import read_json
from stabsearch.config.target import resolve
from stabsearch.config.yaml_format import read_yaml, write_yaml

HEAD = "workload: modèle.py:build\n"
CLEAN = """workload: modèle.py:build
space:
  lr: {low: 0.0001, high: 1}
  warmup_steps: [0, 1000]
  precision: [fp16-mixed]
  batch_size: [8]
  params: {Act: [ReLU, GELU]}
budget: {time: 600}
confirm: false
seed: 9007199254740993
"""
SHOUTED = {
    "WORKLOAD": "modèle.py:build",
    "Space": {
        "LR": {"Low": "1E-4", "HIGH": "1"},
        "warmup-steps": ["1_000", 0, 1e3],
        "Precision": "FP16-MIXED",
        "BATCH_SIZE": "8",
        "PARAMS": {"Act": ["ReLU", "GELU"]},
    },
    "Budget": {"Time": "10M"},
    "Confirm": "FALSE",
    "SEED": "9007199254740993",
    "Device": "CPU",
    "Executor": "Ray",
}
TOML = """WORKLOAD = 'modèle.py:build'  # a = 1,000
Budget.Time = "10M"
"Confirm" = "FALSE"
SEED = 9007199254740993
Executor = "Ray"
[Space]
LR = {Low = 1E-4, HIGH = "1"}
warmup-steps = [
  1_000,  # not 2,000
  0,
  1e3,
]
Precision = "FP16-MIXED"
BATCH_SIZE = "8"
[Space.PARAMS]
Act = ["ReLU", "GELU"]
"""
FILES = {
    "A.YML": yaml.safe_dump(SHOUTED, allow_unicode=True),
    "é b.JSON": json.dumps(SHOUTED, indent="\t"),
    "A.TOML": TOML,
}


def config_of(**overrides):
    return resolve(lambda trial: None, overrides).config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_in_any_format_and_case(plan_of, name, encoding):
    assert plan_of(FILES[name].replace("\n", "\r\n"), name, encoding) == plan_of(CLEAN)


def test_overrides_in_any_case(plan_of):
    sets = [f"{key} = {json.dumps(value, ensure_ascii=False)}\r" for key, value in SHOUTED.items()]
    assert plan_of("seed: 1\nSPACE: {Batch_Size: 4}", sets=sets) == plan_of(CLEAN)
    assert parse_overrides(["SPACE.Params.Act=ReLU"]) == {"space": {"params": {"Act": "ReLU"}}}


def test_keywords_in_any_case(plan_of):
    config = config_of(**SHOUTED | {"WORKLOAD": None})
    assert make_plan(config, "modèle.py:build", check=False) == plan_of(CLEAN)
    assert (config.device, config.executor) == ("cpu", "ray")


def test_the_flags_of_check(monkeypatch):
    configs = []

    def execute(target, out, config, check):
        configs.append(config_of(**config))
        raise SystemExit

    monkeypatch.setattr("stabsearch.driver.execute", execute)
    flags = "--lr 1E-4 --warmup-steps 1e3 --precision FP16-MIXED --batch-size 010"
    CliRunner().invoke(commands, ["check", "a.py:build", *flags.split()])
    clean = {"lr": 0.0001, "warmup_steps": 1000, "precision": "fp16-mixed", "batch_size": 10}
    assert configs == [config_of(baseline=clean)]


@pytest.mark.parametrize("word", ["false", "FALSE", '"false"', "no", "Off"])
def test_a_boolean(plan_of, word):
    plan = plan_of(f"{HEAD}confirm: {word}\nscan: {word}")
    assert (plan.confirm_runs, plan.scan_seconds) == (0, 0)


@pytest.mark.parametrize("time", ["5400", "90M", "1h30m", "1.5 Hours", "1 hr 30 mins"])
def test_a_time(plan_of, time):
    assert plan_of(f"{HEAD}budget: {{time: {time}}}").budget_seconds == 5400


def test_there_are_no_octals_base_60_or_dates(plan_of):
    params = '[1:30, 2024-01-02, "no", "010", "0,5", 1e-4, -.5, 1_000, TRUE, ~]'
    plan = plan_of(f"{HEAD}seed: 010\nspace: {{batch_size: 08, params: {{on: {params}}}}}")
    assert (plan.seed, plan.axes["batch_size"]) == (10, [8])
    expected = ["1:30", "2024-01-02", "no", "010", "0,5", 1e-4, -0.5, 1000, True, None]
    assert plan.axes["params.on"] == expected


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n", "%YAML 1.0\n---\n"])
def test_names_that_look_like_numbers_stay_names(plan_of, directive):
    names = ["0b1", "0o7", "2.1_3", "7_", "1__0", "-0x1", "=", "1:30"]
    text = f"{directive}{HEAD}seed: 010\nspace: {{params: {{a: [{', '.join(names)}, .5e3]}}}}"
    assert (plan_of(text).axes["params.a"], plan_of(text).seed) == ([*names, 500], 10)


def test_a_key_left_empty_in_braces_takes_its_default(plan_of):
    assert plan_of(HEAD + "budget: {steps:, trials:}") == plan_of(HEAD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["ñ", "naïve café€", "€é", "…===°"])
def test_short_text_is_never_taken_for_another_encoding(plan_of, word, encoding):
    plan = plan_of(f"{HEAD}space: {{params: {{a: '{word}'}}}}", encoding=encoding)
    assert plan.axes["params.a"] == [word]


def test_a_quoted_param_stays_text_and_is_said_to():
    params = {"p": "0.1", "norm": ["False"], "act": "relu"}
    request = resolve(print, {"space": {"params": params}})
    assert request.config.space.params["p"] == ["0.1"]
    assert [note.partition(" is passed as text")[0] for note in request.notes] == [
        "params.p: '0.1'",
        "params.norm: 'False'",
    ]


def test_a_scripts_arguments_stay_as_typed(plan_of):
    words = ["run", "{lr}", "1.10", "007", "1e-4", "true", "no", "null", "1.000"]
    assert plan_of(f"command: [{', '.join(words)}]").command == words
    assert plan_of("command:\n- run\n- {lr}\n- 0,1").command == ["run", "{lr}", "0,1"]


def test_anchors_and_merge_keys(plan_of):
    text = "space: &a {lr: 0.1, batch_size: 8}\nbaseline: {<<: [{lr: 2}, *a], batch_size: 4}"
    baseline = plan_of(HEAD + text).baseline
    assert (baseline.lr, baseline.cell.batch_size) == (2, 4)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.integers(0, 2**128 - 1))
def test_a_seed_is_exact(seed):
    for text in (f"{seed}", f'"{seed}"', f"{seed:_}"):
        assert config_of(**parse_overrides([f"seed={text}"])).seed == seed


TEXT = st.text("ab01,.:=#[]{}'\"\\ \n\té", max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.dictionaries(TEXT, SCALARS | st.lists(SCALARS, max_size=3), max_size=4))
def test_params_come_through_unchanged(params):
    config = {"space": {"params": params}}
    values, entries = read_json(json.dumps(config))
    assert values == read_yaml(json.dumps(config))[0] == config
    assert [entry.path[2] for entry in entries[2:]] == list(params)


LOOKALIKES = ["on", "No", "y", "1:30", "1e-4", "010", "0o7", "1_000", ".5e3", "~", "nULL", "", "="]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(SCALARS | st.text(max_size=8), max_size=4))
def test_what_is_written_is_read_alike_by_yaml_1_1_and_1_2(more):
    values = [1e-05, -1e22, 0.5, 3, True, None, "2024-01-02", "a b " * 40, *LOOKALIKES, *more]
    settings = {"space": {"params": {"on": values, "a": 1}}}
    text = write_yaml(settings)
    for read in (yaml.safe_load(text), YAML(typ="safe").load(text), read_yaml(text)[0]):
        assert repr(read) == repr(settings)
