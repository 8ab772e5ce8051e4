"""The examples of the manual. Those of the guard, clusters and the service run elsewhere."""

import re
import shlex
import sys

import inline
import pytest
import yaml
from executors.support import shell
from manual import ROOT, blocks

from docs import generate
from stabsearch.cli.main import commands
from stabsearch.config.defaults import make_plan
from stabsearch.config.schema import validate
from stabsearch.config.target import resolve
from stabsearch.core.trial import Outcome
from stabsearch.logs.stream import LogStream

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name
)
SCRIPT = """
import argparse, random
parser = argparse.ArgumentParser()
for name in ("--lr", "--warmup", "--seed", "--out"):
    parser.add_argument(name, type=str if name == "--out" else float)
args = parser.parse_args()
random.seed(args.seed)
x = 1.0
for step in range(1, 10**6):
    error = x - random.gauss(0, 0.01)
    x -= args.lr * min(1, step / max(1, args.warmup)) * error
    print(f"step {step} loss {error * error}")
"""


@pytest.mark.slow
def test_getting_started_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep, check = blocks("getting-started.md", "sh")
    done = shell(sweep, tmp_path)
    assert done.returncode == 0 and done.stdout.count("Launch with") == 1, done
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "workload", raising=False)
    names = {}
    exec(blocks("getting-started.md", "python")[0], names)
    del sys.modules["workload"]
    assert (tmp_path / "model.pt").exists()
    job = names["job"]
    assert job.loss(job.model, job.validation[:]) < 1  # a constant guess scores 1.39
    exec(blocks("reference.md", "python")[0], names)
    assert len(names["study"].trials) > 12
    assert shell(check, tmp_path).stdout.endswith("launching\n")


@pytest.mark.slow
def test_the_factory_pages_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks("factory.md", "python")[:2]:
        exec(block, names)
    assert names["result"].status == "recommended"
    gan = inline.trial_of(names["build_gan"], precision="fp16-mixed")
    assert (gan.outcome, len(gan.curves["critic"])) == (Outcome.STABLE, 30)


@pytest.mark.slow
def test_the_scale_pages_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(blocks("factory.md", "python", "A large model")[0], names)
    assert names["result"].recommended.params == {"width": 256}


@pytest.mark.slow
def test_the_scripts_pages_examples_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (command,) = blocks("scripts.md", "sh")
    done = shell(command.replace(" -- ", " --set budget.trials=12 -- "), tmp_path)
    assert done.returncode == 0 and "python train.py --lr " in done.stdout, done
    pattern = yaml.safe_load(blocks("scripts.md", "yaml", "Passing the rate")[0])["loss_pattern"]
    (event,) = LogStream(pattern).feed(b"it 7 objective=0.25\n")
    assert (event.step, event.loss) == (7, 0.25)


@pytest.mark.slow
def test_the_config_pages_example_runs(tmp_path):
    source = (ROOT / "stabsearch/cli/starter/workload.py").read_text()
    source = source.replace("TrialContext)", "TrialContext, qk_norm=False)")
    source = source.replace("nn.ReLU()", "nn.LayerNorm(64) if qk_norm else nn.ReLU()", 1)
    (tmp_path / "model.py").write_text(source)
    (tmp_path / "config.yaml").write_text(blocks("reference.md", "yaml")[0])
    result = inline.search(tmp_path / "config.yaml", tmp_path / "out", share=0.3, job_steps=20_000)
    assert (len(result.region), result.baseline.settings.lr) == (72, 0.2)


def test_the_reference_is_that_of_the_code():
    """If not, run docs/generate.py. A key of the config with no docstring fails here too."""
    page = (ROOT / "docs/reference.md").read_text()
    assert generate.generated(page) == page
    assert validate(yaml.safe_load(blocks("reference.md", "yaml")[0]), "reference.md").workload


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_are_valid(path):
    request = resolve(path, {})
    assert make_plan(request.config, request.label, check=False).cells


def test_every_command_line_in_the_manual_uses_flags_and_configs_that_exist():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    lines = re.findall(r"(?m)(?:^(?:\$ )?|`)stabsearch ([a-z]+)\b([^`\n]*)", text)
    lines = [(name, rest) for name, rest in lines if name in commands.commands]
    assert len(lines) > 20
    for name, rest in lines:
        words = shlex.split(rest.partition(" -- ")[0].partition("&&")[0], comments=True)
        options = commands.commands[name].params
        known = {"--", *(flag for each in options for flag in each.opts + each.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word[:2] == "--"} <= known, rest
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/")), rest


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
