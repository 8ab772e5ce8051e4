"""How a step's samples are split. Trials and the launch arguments must agree on it."""


def split_batch(batch_size: int, micro_batch_size: int | None) -> tuple[int, int]:
    """The largest equal micro-batches that are no larger than the user's, and how many."""
    limit = min(batch_size, micro_batch_size or batch_size)
    size = next(size for size in range(limit, 0, -1) if batch_size % size == 0)
    return size, batch_size // size


def groups_in(items: int, size: int, *, drop_last: bool = False) -> int:
    return items // size if drop_last else -(-items // size)
