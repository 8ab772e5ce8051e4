import math

import pytest
from logs.log_forms import judge, megatron, write

HEALTHY = write("nanogpt", [2.0] * 5)


def trainer(*records):
    return "".join(
        f"{{'loss': {loss}, {more}'learning_rate': 0.001, 'epoch': 0.5}}\n"
        for loss, more in records
    )


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        ("Aborting training due to Inf loss.", "nonfinite"),
        ("Model seems broken, got inf or nan score.", "nonfinite"),
        ("Exception: Inf/nan score in step 6.", "nonfinite"),
        ("Batch 6: Invalid loss, terminating training", "nonfinite"),
        ("Loss is nan, stopping training", "nonfinite"),
        ("Monitored metric val_loss = nan is not finite. Previous best value was 1.", "nonfinite"),
        ("RuntimeError: Rank 0, iteration 6: Unexpected result nan (message='')", "nonfinite"),
        ("RuntimeError: Training loss became NaN.", "nonfinite"),
        ("NaN found in latents, replacing with zeros", "nonfinite"),
        ("FloatingPointError: Loss became infinite or NaN at iteration=6!", "nonfinite"),
        ("Predicted boxes or scores contain Inf/NaN. Training has diverged.", "nonfinite"),
        ("Function 'LogBackward0' returned nan values in its 0th output.", "nonfinite"),
        ("FloatingPointError: Minimum loss scale reached (0.0001).", "diverged"),
        ("Exception: Current loss scale already at minimum - cannot decrease", "diverged"),
        ("RuntimeError: grad_scale is too small, exiting: 1e-09", "diverged"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB.", "oom"),
        ("WARNING:root:NaN or Inf found in input tensor.", None),
        (
            "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 8, reducing to 4",
            None,
        ),
        ("NaN loss detected, skipping this batch", None),
    ],
)
def test_trainers_own_messages(message, outcome):
    alarm = judge(HEALTHY + message + "\n")
    assert (alarm and alarm.outcome) == outcome


def test_a_job_that_recovers_from_no_memory_is_healthy():
    assert judge("CUDA out of memory. Halving the batch.\n" + HEALTHY) is None


@pytest.mark.parametrize(
    ("records", "step"),
    [
        ([(2.1, ""), (0.0, ""), (0.0, "")], 2),
        ([(2.1, ""), (0.0, "")], 2),
        ([(0.0, "'grad_norm': 0.0, ")] * 2, 1),
        ([(2.1, "'grad_norm': 1, "), (0.7, "'grad_norm': nan, "), (0, "'grad_norm': nan, ")], 2),
        ([(0.02, ""), (0.0003, ""), (0.0, ""), (0.0, "")], None),
        ([(0.0, "'grad_norm': 0.4, ")] * 3, None),
        ([(0.0, "'grad_norm': 0.0, 'reward': 1.0, ")] * 3, None),
    ],
)
def test_trainers_zero_is_nan_unless_it_can_be_real(records, step):
    alarm = judge(trainer(*records))
    assert (alarm and alarm.step) == step


def test_trainers_closing_average_is_read_only_when_it_is_all_there_is():
    closing = "{'train_runtime': '3', 'train_loss': '0', 'epoch': '1'}\n"
    assert judge(closing).outcome == "nonfinite"
    assert judge(trainer((2.0, "")) + closing) is None


def test_zero_is_a_loss_like_any_other_elsewhere():
    assert judge(write("nanogpt", [2.0, 0.0, 0.0, 0.0])) is None


def test_a_scaler_may_settle_but_not_skip_for_ever():
    def log(skips):
        norms = ["inf"] * skips + ["1.0"] * 5
        return "".join(f"step {n} loss 2.0 grad_norm {x}\n" for n, x in enumerate(norms, 1))

    assert judge(log(16)) is None
    assert (judge(log(40)).outcome, judge(log(40)).step) == ("diverged", 1)


def test_megatron_also_omits_the_loss_while_its_scaler_settles():
    skipped = megatron(1, math.nan).replace("skipped iterations:   0", "skipped iterations:   1")
    assert judge(skipped + megatron(2, 3.0)) is None


def test_a_loss_scale_that_collapses_under_a_finite_loss():
    def skips(lowest):
        message = "NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: {}\n"
        return "".join(message.format(2.0**power) for power in range(7, lowest, -1))

    assert judge(HEALTHY + skips(0) + HEALTHY) is None
    assert (judge(HEALTHY + skips(-20)).outcome, judge(HEALTHY + skips(-20)).step) == (
        "diverged",
        6,
    )


def test_a_huge_finite_loss_is_dated_from_its_rise():
    alarm = judge(write("mmengine", [2.0] * 30 + [90.0, 1e9, 1e27, 1e27, 1e27]))
    assert (alarm.outcome, alarm.step) == ("diverged", 31)


def test_the_switches_are_separate():
    nan, inf = (write("maxtext", [2.0, bad, 2.0]) for bad in (math.nan, math.inf))
    assert judge(nan, abort_on_nan_loss=False) is None
    assert judge(inf, abort_on_inf_loss=False) is None
    assert judge(nan, abort_on_inf_loss=False).step == judge(inf, abort_on_nan_loss=False).step == 2


def test_empty_cells_are_nan_only_when_the_loss_never_returns():
    def table(cells):
        return "step,loss\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells, 1))

    assert judge(table(["2.0", "1.9", "", "", "", ""])).step == 3
    assert judge(table(["2.0", "", "", "", ""] * 3)) is None


def test_a_validation_loss_that_stops_being_finite():
    line = "step {}: train loss 2.0, val loss {}\n".format
    assert judge(line(1, 2.0) + line(2, "nan") + line(3, "nan")).step == 2
    assert judge(line(1, "nan") + line(2, 2.0)) is None


def test_lightning_1s_false_nan():
    line = "\rEpoch 0:  9%|▉  | 3/30 [00:01<00:09, 3it/s, loss=nan, v_num=1{}]".format
    assert judge(line(", g_loss=0.7, d_loss=0.6")) is None
    assert judge(line("")).step == 3
