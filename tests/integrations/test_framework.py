import sys

import pytest

import stabsearch as ss


@pytest.mark.parametrize(
    ("adapter", "package", "extra"),
    [
        ("from_trainer", "transformers", "huggingface"),
        ("from_trainer", "accelerate", "huggingface"),
        ("from_lightning", "lightning", "lightning"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(adapter, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ss.StabsearchError, match=rf"pip install '\.\[{extra}\]'"):
        getattr(ss, adapter)(object(), None)
