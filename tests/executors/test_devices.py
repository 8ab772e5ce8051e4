import pytest

from stabsearch.config.schema import Ray
from stabsearch.core.errors import StabsearchError
from stabsearch.executors.devices import OneDevice, visible_gpus, worker_environments
from stabsearch.executors.ray.resources import on_cluster, on_this_machine


def gpus_of(device, workers):
    return [each.get("CUDA_VISIBLE_DEVICES") for each in worker_environments(device, workers)]


@pytest.mark.parametrize(
    ("listed", "found"),
    [
        ("2,5", ["2", "5"]),
        ("1, 0", ["1", "0"]),
        ("", []),
        ("-1", []),
        ("0,-1,1", ["0"]),
        ("NoDevFiles", []),
        ("GPU-8a1b,MIG-77c2", ["GPU-8a1b", "MIG-77c2"]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(monkeypatch, listed, found):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == found


@pytest.mark.parametrize(
    ("script", "found"),
    [("echo GPU-aa; echo GPU-bb", ["GPU-aa", "GPU-bb"]), ("echo no driver; exit 9", []), ("", [])],
)
def test_otherwise_the_drivers_tool_is_asked(monkeypatch, tmp_path, script, found):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_gpus() == found


def test_without_that_tool_torch_is_asked_where_there_is_a_driver(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 3\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("stabsearch.executors.devices.DRIVER_FILES", [tmp_path])
    assert gpus_of("auto", None) == ["0", "1", "2"]


def test_on_rocm_its_own_variable_is_read_and_set(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    assert [each["HIP_VISIBLE_DEVICES"] for each in worker_environments("auto", None)] == ["4", "6"]


def test_each_worker_has_a_gpu_for_each_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in worker_environments("auto", None, 2)] == [
        "0,1",
        "2,3",
    ]
    resources = on_this_machine("auto", 8, Ray(), 2)
    assert (resources.workers, resources.ranks, resources.gpus) == (2, 2, 1)
    assert resources.on_one_host().gpus == 2
    assert on_cluster([{"CPU": 8, "GPU": 3}] * 3, "auto", None, Ray(), 4).workers == 2
    for ask in (
        lambda: worker_environments("auto", None, 8),
        lambda: on_this_machine("auto", None, Ray(), 8),
    ):
        with pytest.raises(
            StabsearchError, match="8 ranks need a GPU each, but this machine shows 5"
        ):
            ask()


def test_each_worker_has_its_own_gpu_and_extra_workers_share(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert gpus_of("auto", None) == ["2", "5"]
    assert gpus_of("cuda", 4) == ["2", "5", "2", "5"]
    assert gpus_of("cpu", 2) == ["", ""]
    assert gpus_of("cuda:1", None) == ["5"]
    with pytest.raises(StabsearchError, match="lists 2 GPUs"):
        gpus_of("cuda:2", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpus_of("cuda:1", 2) == ["1", "1"]


@pytest.mark.parametrize(
    ("device", "workers", "gpus", "expected"),
    [
        ("auto", None, None, (2, 1)),
        ("auto", 6, None, (6, 0.333)),
        ("cpu", 3, None, (3, 0)),
        ("auto", None, 0.4, (4, 0.4)),
        ("auto", 8, 2, (1, 2)),
    ],
)
def test_a_private_ray_shares_out_the_gpus(monkeypatch, device, workers, gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    resources = on_this_machine(device, workers, Ray(gpus=gpus))
    assert (resources.workers, resources.gpus) == expected


def test_gpus_that_the_machine_lacks_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StabsearchError, match="this machine shows 0"):
        on_this_machine("auto", None, Ray(gpus=0.5))


def test_a_mixed_cluster_lends_its_commonest_gpu():
    nodes = [
        {"CPU": 16},
        {"CPU": 8, "GPU": 2, "accelerator_type:T4": 1},
        {"CPU": 8, "GPU": 4, "accelerator_type:A100": 1},
    ]
    resources = on_cluster(nodes, "auto", None, Ray())
    assert (resources.workers, resources.gpus) == (4, 1)
    assert list(resources.custom) == ["accelerator_type:A100"]
    assert on_cluster(nodes, "cpu", None, Ray(cpus=5)).workers == 5


def test_results_of_unlike_devices_are_not_pooled():
    device = OneDevice()
    for name in ("", "A100", "", "A100"):  # a crash names no device
        device.check(name)
    with pytest.raises(StabsearchError, match="A100 and others on T4"):
        device.check("T4")


def test_one_chip_with_more_or_less_memory_is_one_kind():
    device = OneDevice()
    for name in ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"):
        device.check(name)
    with pytest.raises(StabsearchError, match="others on NVIDIA A10,"):
        device.check("NVIDIA A10")
