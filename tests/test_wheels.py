"""`make wheels` downloads all that a GPU node lacks for tests/gpu and the demo."""

import ast
import sys
import tomllib
from importlib import metadata

from manual import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name as canonical

ON_THE_NODE = [
    "torch",
    "numpy",
    "scipy",
    "pandas",
    "matplotlib",
    "jinja2",
    "click",
    "rich",
    "pytest",
]
# Only Ray's executor and the service import these.
NOT_NEEDED = {"ray", "fastapi", "uvicorn", "h11"}
# Their tests are skipped without them.
OPTIONAL = {"transformers", "lightning"}
HELPERS = ["conftest.py", "inline.py", "manual.py", "executors/support.py"]


def pins(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    pairs = (line.split("==") for line in lines if line)
    return {canonical(package): version for package, version in pairs}


def needs(package):
    listed = map(Requirement, metadata.requires(package) or [])
    node = {"extra": "", "python_version": "3.12", "python_full_version": "3.12.3"}
    return [each for each in listed if not each.marker or each.marker.evaluate(node)]


WHEELS = pins("requirements-wheels.txt")
BROUGHT = {canonical(each.name) for package in ON_THE_NODE for each in needs(package)}
AVAILABLE = {*WHEELS, *ON_THE_NODE, *BROUGHT}


def test_they_cover_the_packages_dependencies_and_their_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = list(map(Requirement, project["dependencies"]))
    # What another version needs is not known here.
    needed += [
        each
        for package, version in WHEELS.items()
        if metadata.version(package) == version
        for each in needs(package)
    ]
    assert {canonical(each.name) for each in needed} - AVAILABLE == NOT_NEEDED
    for each in needed:
        if version := WHEELS.get(canonical(each.name)):
            assert each.specifier.contains(version), each


def test_they_are_the_versions_that_are_tested():
    tested = pins("requirements-dev.txt")
    assert {name: tested.get(name, version) for name, version in WHEELS.items()} == WHEELS


def test_they_cover_what_the_tests_and_the_demo_import():
    files = [*(ROOT / "tests/gpu").glob("*.py"), *(ROOT / "stabsearch/demo").glob("*.py")]
    files += [ROOT / "tests" / name for name in HELPERS]
    files += [ROOT / "experiments/incidents" / name for name in ("faults.py", "silent.py")]
    modules = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            modules.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module.partition(".")[0])
    ours = {"stabsearch", "gpu", "executors", *(file.stem for file in files)}
    packages = set(map(canonical, modules - ours - sys.stdlib_module_names))
    assert "psutil" in packages
    assert packages - AVAILABLE <= OPTIONAL
