import numpy as np
import pytest
from click.testing import CliRunner

from stabsearch.cli.main import commands
from stabsearch.config.defaults import make_plan
from stabsearch.config.reading import parse_overrides
from stabsearch.config.target import resolve
from stabsearch.core.errors import StabsearchError

# Without the limits, most of these would run for hours.
pytestmark = pytest.mark.timeout(60)


def laughs(shape):
    levels = [f"a{n}: &a{n} " + shape.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 9)]
    return "{a0: &a0 {x: 1}, " + ", ".join(levels) + "}"


YAML = {
    "aliases": (laughs("[{}]"), "over 50,000 values"),
    "merge keys": (laughs("{{<<: [{}]}}"), "over 50,000 values"),
    "long aliases": (f"[&a {'x' * 10_000}{', *a' * 200}]", "over 1,000,000 characters"),
    "a list in itself": ("&a [*a]", "holds itself"),
    "a merge of itself": ("&a {<<: *a}", "holds itself"),
    "nesting": ("[" * 100_000, "over 20 levels"),
    "digits": ("0x" + "f" * 5000, "over 400 digits"),
}
FILES = {
    **{name: ("a.yaml", f"seed: {text}", words) for name, (text, words) in YAML.items()},
    "bytes": ("a.yaml", "#" * 1_000_001, "over 1,000,000 bytes"),
    "JSON nesting": ("a.json", "[" * 100_000, "over 20 levels"),
    "JSON values": ("a.json", f"[{'1,' * 400_000}1]", "over 50,000 values"),
    "JSON strings": ("a.json", '"\\' * 400_000, "line 1"),
    "TOML nesting": ("a.toml", "a = " + "[" * 100_000, "over 20 levels"),
    "TOML keys": ("a.toml", "a." * 400_000 + "a = 1", "over 20 levels"),
}


@pytest.mark.parametrize("case", FILES)
def test_a_file_over_a_limit_exits_2(tmp_path, case):
    name, text, words = FILES[case]
    (tmp_path / name).write_text(text)
    done = CliRunner().invoke(commands, ["run", str(tmp_path / name)])
    assert done.exit_code == 2
    assert words in done.output
    assert len(done.output) < 500


@pytest.mark.parametrize("case", YAML)
def test_an_override_over_a_limit(case):
    text, words = YAML[case]
    with pytest.raises(StabsearchError, match=words):
        parse_overrides([f"seed={text}"])


def test_an_override_with_a_deep_key():
    with pytest.raises(StabsearchError, match="over 20 levels"):
        parse_overrides(["a." * 5000 + "a=1"])


def holding_itself():
    space = {}
    space["params"] = space
    return space


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"space": {"warmup_steps": range(10**12)}}, "limit of 10,000 values"),
        ({"space": {"params": {"a": range(10**30)}}}, "limit of 10,000 values"),
        ({"space": {"lr": np.broadcast_to(0.1, 10**12)}}, "limit of 10,000 values"),
        ({"space": {"lr": [0.1] * 10**6}}, "over 50,000 values"),
        ({"space": {"params": {"a": range(400), "b": range(400)}}}, "640,000 cells"),
        ({"space": {"params": {f"p{n}": range(2) for n in range(15_000)}}}, "too many cells"),
        ({"space": {"params": {f"p{n}": range(9999) for n in range(9999)}}}, "50,000 values"),
        ({"space": holding_itself()}, "holds itself"),
        ({"workers": 10**9}, "limit of 100,000"),
        ({"trial_steps": "1e300"}, "limit of 1,000,000,000,000"),
    ],
)
def test_keywords_over_a_limit(config, words):
    with pytest.raises(StabsearchError, match=words):
        make_plan(resolve(print, config).config, "label", check=False)


def test_a_large_real_space_is_within_the_limits():
    space = {"lr": np.geomspace(1e-6, 1, 1000), "warmup_steps": range(1000)}
    plan = make_plan(resolve(print, {"space": space}).config, "label", check=False)
    assert len(plan.cells) == len(plan.rates.values) == 1000
