import pytest

from stabsearch.config.schema import validate
from stabsearch.core.errors import StabsearchError
from stabsearch.service.gpus import GpuPool


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, ["a"]),
        ({"workers": 8}, ["a", "b", "c"]),
        ({"workers": 8, "ranks": 2}, ["a", "b"]),
        ({"ranks": 2}, ["a", "b"]),
        ({"device": "cpu"}, []),
        ({"device": "cuda:2", "workers": 2}, ["c"]),
        ({"executor": "ray", "workers": 4, "ray": {"gpus": 0.5}}, ["a", "b"]),
        ({"executor": "ray", "ray": {"address": "auto"}}, []),
    ],
)
def test_what_a_sweep_gets(config, expected):
    assert GpuPool("abc", 1).find(validate(config, "config")) == expected


@pytest.mark.parametrize(("sweeps_each", "expected"), [(1, "ab"), (2, "abab")])
def test_a_gpu_is_shared_only_when_asked(sweeps_each, expected):
    pool, config, given = GpuPool("ab", sweeps_each), validate({}, "config"), []
    while gpus := pool.find(config):
        pool.take(gpus)
        given += gpus
    assert given == list(expected)
    pool.give_back(["b"])
    assert pool.find(config) == ["b"]


def test_a_gpu_that_is_not_there():
    with pytest.raises(StabsearchError, match="sees 2 GPUs"):
        GpuPool("ab", 1).find(validate({"device": "cuda:2"}, "config"))
    with pytest.raises(StabsearchError, match="4 ranks need a GPU each"):
        GpuPool("ab", 1).find(validate({"ranks": 4}, "config"))
