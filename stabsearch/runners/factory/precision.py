"""What each precision means on a device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.instrument import kernels
from stabsearch.runners.factory import tf32
from stabsearch.runners.factory.cuda_emulation import cuda_rules_on_cpu


def resolve_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not name.startswith("cuda"):
        return torch.device(name)
    if not torch.cuda.is_available():
        raise StabsearchError(f"device is '{name}', but torch finds no GPU. Use `device: cpu`.")
    device = torch.device("cuda", int(name.partition(":")[2] or local_rank))
    if device.index >= (count := torch.cuda.device_count()):
        raise StabsearchError(
            f"A trial needs {device}, but torch finds {count} GPUs. Correct `device` or `ranks`."
        )
    make_current(device)
    return device


def make_current(device: torch.device) -> None:
    """Libraries, and `.cuda()`, use the current device."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    @property
    def half(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.name[:4])

    @property
    def weights(self) -> torch.dtype:
        return self.half if self.half and self.name.endswith("-true") else torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name.endswith("-mixed"):
            return torch.autocast(self.device.type, dtype=self.half)
        return nullcontext()

    @contextmanager
    def applied(self, *, emulates_cuda: bool = True) -> Iterator[None]:
        """The process-wide flags and kernels, for the length of a trial."""
        with tf32.flags_restored(), ExitStack() as stack:
            # Convolutions use tf32 unless told not to, which would make fp32 a misnomer.
            tf32.set_flags(matmul=self.name == "tf32", convolutions=self.name != "fp32")
            stack.enter_context(kernels.watching_samplers(self.device))
            if self.device.type != "cpu":
                stack.enter_context(kernels.for_accelerators())
            elif self.half and emulates_cuda:
                stack.enter_context(cuda_rules_on_cpu(self.half))
            yield


class LossScale:
    """GradScaler's default policy, kept on the host.

    GradScaler reads the device to decide each skip. The loop already reads the gradient norm,
    so deciding from that saves a synchronisation and shows which updates were skipped.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self.value = 2.0**16 if enabled else 1.0
        self._clean_steps = 0

    def end_step(self, *, overflowed: bool) -> None:
        if not self.enabled:
            return
        self._clean_steps = 0 if overflowed else self._clean_steps + 1
        if overflowed:
            self.value /= 2
        elif self._clean_steps % self.GROWTH_INTERVAL == 0:
            self.value *= 2
