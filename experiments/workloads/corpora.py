"""Real data that installs with Python and scikit-learn, so no workload downloads a data set."""

import ast
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

import stabsearch as ss

ALPHABET = 96
PACKAGES = ("asyncio", "email", "logging", "unittest")


@ss.cached
def digits() -> TensorDataset:
    """Handwritten digits by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0), 1 x 8 x 8 each."""
    bunch = load_digits()
    images = torch.tensor(bunch.images, dtype=torch.float32).unsqueeze(1) / 8 - 0.6
    return TensorDataset(images, torch.tensor(bunch.target))


@ss.cached
def manual_passages(length: int) -> TensorDataset:
    """Passages of Python's language reference, as characters and the ones that follow them."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = torch.tensor(list(text.encode("ascii", "ignore"))) - 32
    passages = codes.unfold(0, length + 1, length)
    return TensorDataset(passages[:, :-1], passages[:, 1:])


def docstring_sentences(per_package: int = 160) -> list[tuple[str, int]]:
    """The opening lines of docstrings, each labelled with its standard-library package."""
    sentences = []
    for label, package in enumerate(PACKAGES):
        lines = set()
        for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    lines.add((ast.get_docstring(node) or "").partition("\n")[0])
        usable = sorted(line for line in lines if len(line.split()) >= 4)
        chosen = torch.randperm(len(usable))[:per_package]
        sentences += [(usable[index], label) for index in chosen]
    return sentences
