import tomllib

from manual import ROOT


def test_every_file_of_the_package_goes_into_the_wheel():
    package = ROOT / "stabsearch"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["stabsearch"]
    shipped = {path for pattern in patterns for path in package.glob(pattern)}
    files = {path for path in package.rglob("[!.]*.*") if path.suffix not in (".py", ".pyc")}
    assert len(files) > 10
    assert files - shipped == set()
