import pytest

from stabsearch.config.defaults import make_plan
from stabsearch.config.reading import parse_overrides
from stabsearch.config.target import resolve


@pytest.fixture
def plan_of(tmp_path):
    folder = tmp_path / "my configs"
    folder.mkdir()
    (folder / "modèle.py").write_text("def build(trial): ...")

    def read(text, name="sweep.yaml", encoding="utf-8", sets=(), check=False):
        (folder / name).write_bytes(text.encode(encoding))
        request = resolve(folder / name, parse_overrides(sets))
        return make_plan(request.config, request.label, check=check)

    return read
