"""What could be misread is refused, and a message about a file names its line."""

import pytest

from stabsearch.config.target import resolve
from stabsearch.core.errors import StabsearchError

# Each puts its key and value on line 3.
FORMATS = {
    "a.yaml": "workload: modèle.py:build\n{section}:\n  {key}: {value}\n",
    "a.toml": 'workload = "modèle.py:build"\n[{section}]\n{key} = {value}\n',
    "a.json": '{{"workload": "modèle.py:build",\n"{section}": {{\n"{key}": {value}\n}}}}',
}
HEAD = "workload: modèle.py:build\n"


def text_of(name, dotted, value):
    section, key = dotted.split(".")
    return FORMATS[name].format(section=section, key=key, value=value)


@pytest.fixture
def refusal(plan_of):
    def message(*arguments, **options):
        with pytest.raises(StabsearchError) as error:
            plan_of(*arguments, **options)
        return str(error.value)

    return message


@pytest.mark.parametrize("name", [*FORMATS, "--set"])
@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("space.lr", "0,001", "0.001"),
        ("space.lr", '"0,001"', "0.001"),
        ("space.lr", "[0,001, 0,01]", "0.001"),
        ("space.lr", "[1,5e-4]", "1.5e-4"),
        ("space.lr", "[1e-4, 2,5e-4]", "2.5e-4"),
        ("space.lr", "[1,5]", "1.5"),
        ("space.warmup_steps", "[1,000]", "1000"),
        ("space.warmup_steps", "[2,500]", "2500"),
        ("space.warmup_steps", "[0, 12,500]", "12500"),
        ("space.warmup_steps", "[12,500,\n25,500]", "12500"),
        ("space.warmup_steps", "[0, 1.000]", "1000"),
        ("space.batch_size", "[1,024]", "1024"),
        ("budget.steps", "20,000", "20000"),
        ("budget.steps", "20.000", "20000"),
        ("budget.steps", '"20.000"', "20000"),
    ],
)
def test_a_separator_in_a_number(refusal, name, key, value, fix):
    if name == "--set":
        message = refusal(HEAD, sets=[f"{key}={value}"])
        assert message.startswith(f"{key}: ")
    else:
        message = refusal(text_of(name, key, value), name)
        assert f"{name}, line 3: " in message
    assert "is ambiguous" in message
    assert fix in message


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("warmup_steps", "[0,5,15,40]"),
        ("warmup_steps", "[0,100,1000]"),
        ("warmup_steps", "[\n0,100,200,300\n]"),
        ("warmup_steps", "[100,500]"),
        ("warmup_steps", "[2, 500]"),
        ("batch_size", "[8,128]"),
        ("batch_size", "[8,16, 32]"),
        ("lr", "[1e-4,1e-3,1]"),
        ("lr", "[0.001,0.01,1,10]"),
    ],
)
def test_a_list_without_spaces_is_a_list(plan_of, name, key, values):
    tight, spaced = (
        text_of(name, f"space.{key}", each) for each in (values, values.replace(",", ", "))
    )
    assert plan_of(tight, name) == plan_of(spaced, name)


def test_params_without_spaces_are_a_list(plan_of):
    axes = plan_of(HEAD + "space: {params: {a: [0,1], b: [0,1e-4], c: [64,128]}}").axes
    assert [axes[f"params.{name}"] for name in "abc"] == [[0, 1], [0, 1e-4], [64, 128]]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("space:\n  lr: {low: 0,001, high: 1}", 3, "'0,001' is ambiguous"),
        ("space:\n  lr:\n  - 1\n  - 0,5", 5, "0.5"),
        ("space:\n  lr: [0.1,  # [fine]\n    0,05]", 4, "0.05"),
        ("space:\n  params:\n    p: 0,1", 4, "text in quotes"),
        ("space:\n  params: {p: [0,1, 0,2]}", 3, "a space after each comma"),
        ("space:\n  params: {p: [off, layer]}", 3, 'Write false, or "off" for text'),
        ("space:\n  params: {p: 010}", 3, 'Write 10, or "010" for text'),
        ("space:\n  params: {p: “relu”}", 3, "straight quotes"),
        ("budget: {time: 1:30}", 2, "'1:30' is not a time"),
        ("budget: {time: 1,5h}", 2, "1.5"),
        ("seed: 12345678901234567890.0", 2, "too large to be exact"),
        ("seed: 1\nSeed: 2", 3, "'seed' is given twice, first on line 2"),
        ("seed: !!int x", 2, "'x' cannot be read as int"),
        ("seed: !!python/name:os.getcwd", 2, "is not supported"),
        (r'seed: "\U99999999"', 2, "Use single quotes"),
        (r'seed: "\U00200000"', 2, "Use single quotes"),
        ("seed: 1\x00", 2, "control character"),
        ("seed: 1\n---\nseed: 2", 3, "expected a single document"),
        ("space:\n  batch_size:\n  - 8\n  - 0", 5, "0 should be greater"),
        ("space:\n  params:\n    values: []", 4, "space.params.values: the list is empty"),
        ("seed:: ", 2, "unknown key 'seed:'"),
        ("confirm: 10", 2, "expected keys such as runs"),
        ("trial_steps: 50\njob_steps: 20", 3, "longer than the job"),
        ("baseline: {batch_size: 8}", 2, "baseline.lr is missing"),
    ],
)
def test_yaml_names_the_line(refusal, text, line, words):
    message = refusal(HEAD + text)
    assert f"sweep.yaml, line {line}: " in message
    assert words in message


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("key", "value", "line", "words"),
    [
        ("space.Precision", '"fp8"', 3, "not a precision"),
        ("space.warmup", "5", 3, "unknown key 'warmup'"),
        ("spcae.lr", "1", 2, "unknown key 'spcae'"),
    ],
)
def test_every_format_names_the_line(refusal, name, key, value, line, words):
    message = refusal(text_of(name, key, value), name)
    assert f"{name}, line {line}: " in message
    assert words in message


@pytest.mark.parametrize("second", ["lr", "LR"])
@pytest.mark.parametrize(
    ("name", "more"),
    [("a.yaml", "1\n  KEY: 2"), ("a.toml", "1\nKEY = [\n2]"), ("a.json", '1,\n"KEY": 2')],
)
def test_a_repeated_key(refusal, name, more, second):
    message = refusal(text_of(name, "space.lr", more.replace("KEY", second)), name)
    assert f"{name}, line 4: 'space.lr' is given twice, first on line 3; keep one" in message


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le", "utf-16-be"])
def test_an_unknown_encoding_is_not_guessed_at(refusal, encoding):
    text = "workload: a.py:build  # 学習率、最大"
    assert "Save it as UTF-8" in refusal(text, encoding=encoding)


def test_keywords_that_differ_only_by_case():
    with pytest.raises(StabsearchError, match="'seed' and 'SEED' are the same key"):
        resolve(print, {"seed": 1, "SEED": 2})


def test_params_that_differ_by_case_are_two(plan_of):
    assert {"params.n", "params.N"} < {*plan_of(HEAD + "space: {params: {n: 1, N: 2}}").axes}


def test_the_file_is_not_blamed_for_an_override(refusal):
    assert refusal(HEAD + "seed: 1", sets=["seed=x"]) == "seed: 'x' is not a number"


def test_the_workloads_line_is_named(refusal):
    assert "line 2: workload 'gone.py:build'" in refusal("seed: 1\nworkload: gone.py:build")
    assert "Rename it" in refusal("workload: MODEL.PY:build")
