"""Stretches of steps, and the text that a setting holds them as: "12,40-45"."""

from collections.abc import Iterable


def stretches_in(text: str) -> list[range]:
    ends = [part.split("-") for part in text.split(",") if part]
    return [range(int(each[0]), int(each[-1]) + 1) for each in ends]


def text_of(stretches: Iterable[range]) -> str:
    return ",".join(f"{each[0]}-{each[-1]}" if each[1:] else f"{each[0]}" for each in stretches)


def joined(steps: Iterable[int], widest_gap: int) -> list[range]:
    """The stretches that hold these steps, where no more than that many others lie between two."""
    stretches: list[range] = []
    for step in sorted(steps):
        if stretches and step - stretches[-1].stop <= widest_gap:
            stretches[-1] = range(stretches[-1].start, step + 1)
        else:
            stretches.append(range(step, step + 1))
    return stretches
