"""The open jobs of the rescue benchmark, and the causes that count as right for each."""

from typing import NamedTuple


class Job(NamedTuple):
    name: str
    script: str
    fault: str
    checkpoint: int  # the step that it was saved after
    within: int  # the steps from there to the break, rounded generously up
    remaining: int
    causes: tuple[str, ...]


OPEN = (
    Job(
        "nan_batch",
        "train.py",
        "a NaN pixel, under BatchNorm",
        1000,
        300,
        1000,
        ("bad_batch", "bad_sample", "bad_buffer"),
    ),
    Job(
        "loud_shard",
        "train.py",
        "20 batches scaled 30 times",
        1000,
        400,
        1000,
        ("bad_batch", "bad_sample"),
    ),
    Job(
        "schedule_restart",
        "train.py",
        "the schedule restarts, 20 times higher",
        1000,
        300,
        1000,
        ("learning_rate", "bad_schedule"),
    ),
    Job(
        "attention_growth",
        "train.py",
        "attention logits grow as the rate climbs",
        1000,
        500,
        1000,
        ("attention_growth", "learning_rate", "bad_schedule"),
    ),
    Job("fp16_overflow", "train.py", "an activation outgrows fp16", 1000, 500, 1000, ("overflow",)),
    Job(
        "damaged_state",
        "train.py",
        "a restored first moment is corrupt",
        1000,
        250,
        1000,
        ("stale_state",),
    ),
    Job(
        "lost_state",
        "train.py",
        "RMSprop's state is not restored",
        1000,
        400,
        1000,
        ("stale_state", "warmup"),
    ),
    Job(
        "stale_moment",
        "train.py",
        "the second moment lags at beta2 0.9999",
        1000,
        400,
        1000,
        ("stale_state", "learning_rate"),
    ),
    Job(
        "rising_beta1",
        "epochs.py",
        "beta1 is raised past the root of beta2",
        900,
        500,
        900,
        ("stale_state", "bad_schedule", "learning_rate"),
    ),
    Job(
        "rounded_sigmoid",
        "epochs.py",
        "a bf16 sigmoid rounds to 1, under a log",
        900,
        400,
        900,
        ("unsafe_operation", "overflow"),
    ),
)
JOBS = {job.name: job for job in OPEN}
