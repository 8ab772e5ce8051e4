import pytest

from stabsearch.config.schema import validate
from stabsearch.core.errors import StabsearchError
from stabsearch.service.gpus import GpuPool


@pytest.mark.parametrize(
    ("config", "workers", "expected"),
    [
        ({}, None, ["a"]),
        ({"workers": 8}, None, ["a", "b", "c"]),
        ({"workers": 8}, 2, ["a", "b"]),
        ({"ranks": 2}, None, ["a", "b"]),
        ({"device": "cpu"}, None, []),
        ({"device": "cuda:2", "workers": 2}, None, ["c"]),
        ({"executor": "ray", "workers": 4, "ray": {"gpus": 0.5}}, None, ["a", "b"]),
        ({"executor": "ray", "ray": {"address": "auto"}}, None, []),
    ],
)
def test_what_a_sweep_gets(config, workers, expected):
    assert GpuPool("abc", 1).find(validate(config, "config"), workers) == expected


@pytest.mark.parametrize(("sweeps_each", "expected"), [(1, "ab"), (2, "abab")])
def test_a_gpu_is_shared_only_when_asked(sweeps_each, expected):
    pool, config, given = GpuPool("ab", sweeps_each), validate({}, "config"), []
    while gpus := pool.find(config, None):
        pool.take(gpus)
        given += gpus
    assert given == list(expected)
    pool.give_back(["b"])
    assert pool.find(config, None) == ["b"]


def test_a_gpu_that_is_not_there():
    with pytest.raises(StabsearchError, match="sees 2 GPUs"):
        GpuPool("ab", 1).find(validate({"device": "cuda:2"}, "config"), None)
