import re

import pytest
import yaml
from manual import ROOT, blocks

from stabsearch.config.plan import make_plan
from stabsearch.config.schema import validate
from stabsearch.config.target import resolve

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_factory_pages_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(blocks("factory.md", "python")[0], names)
    assert names["result"].status == "recommended"


def test_the_config_pages_example_is_valid():
    config = validate(yaml.safe_load(blocks("config.md", "yaml")[0]), "config.md")
    assert len(make_plan(config, "example", check=False).cells) == 72


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_are_valid(path):
    request = resolve(path, {})
    assert make_plan(request.config, request.label, check=False).cells


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
