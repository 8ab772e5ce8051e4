import pytest
import torch

from stabsearch.runners.factory.data import MicroBatch
from stabsearch.runners.factory.prefetch import Prefetcher

TOKENS = torch.arange(100_000).view(4, -1)
BATCHES = {
    "window": TOKENS[:, 10:20],
    "time-major window": TOKENS.T[10:20],
    "expanded": torch.ones(1).expand(4, 10),
    "channels last": torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_only_a_batchs_own_values_are_pinned(monkeypatch, batch):
    def pin_memory(tensor):
        """As torch's, which needs a GPU: it keeps the strides."""
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    (step,) = next(Prefetcher(torch.device("cuda")).over(iter([[MicroBatch(batch, 4)]])))
    assert step.batch.equal(batch)
    assert step.batch.untyped_storage().nbytes() == batch.numel() * batch.element_size()
    assert batch.dim() < 4 or step.batch.stride() == batch.stride()
