import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs.log_forms import FORMS, judge, read, write

from stabsearch.core.errors import StabsearchError
from stabsearch.logs.lines import MAX_LINE
from stabsearch.logs.stream import LogStream

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
forms = st.sampled_from(sorted(FORMS))
curves = st.lists(st.floats(1, 3), min_size=2, max_size=60)
FALLING = [3 - step / 50 for step in range(70)]


def readings(events):
    return [(event.step, repr(event.loss), event.signal) for event in events]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_steps_and_losses(form):
    events = read(write(form, FALLING))
    assert [event.loss for event in events] == pytest.approx(FALLING, rel=0.01)
    steps = [None] * 70 if "trainer" in form.split() else list(range(1, 71))
    assert [event.step for event in events] == steps
    assert judge(write(form, FALLING)) is None


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_shows_its_first_bad_step(form, bad):
    alarm = judge(write(form, [*FALLING[:56], bad, bad, bad]))
    assert (alarm.outcome, alarm.step) == ("nonfinite", 57)


@seeded
@given(
    forms,
    curves,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\x1b[0m\n"]),
    st.integers(1, 300),
)
def test_encoding_line_ends_and_chunks_change_nothing(form, losses, encoding, ending, size):
    text = write(form, [*losses, math.nan])
    saved, stream = text.replace("\n", ending).encode(encoding), LogStream()
    events = [e for at in range(0, len(saved), size) for e in stream.feed(saved[at : at + size])]
    assert readings(events + stream.close()) == readings(read(text))


@seeded
@given(forms, curves, st.integers(1, 260))
def test_a_healthy_log_stays_healthy_wherever_it_is_cut(form, losses, cut):
    assert judge(write(form, [x / 4 for x in losses]).encode()[:-cut]) is None


@seeded
@given(st.lists(st.one_of(st.binary(max_size=20), st.sampled_from([
    *(b"loss", b"step", b"epoch", b"nan", b"1e999", b"9" * 400, b"-1", b"3/4", b"0.5", b".0"),
    *(bytes([each]) for each in b'{}[]":=,; \n\r'),
])), max_size=60))  # fmt: skip
def test_no_bytes_crash_the_reader(pieces):
    alarm = judge(b"step 1 loss 1\n" + b"".join(pieces))
    assert alarm is None or alarm.detail


@seeded
@given(st.integers(2, 40), st.integers(0, 3), st.sampled_from(["\n", " ", ""]))
def test_a_nan_on_a_lagging_rank_keeps_its_step(bad, lag, gap):
    lines = []
    for step in range(1, 45):
        lines.append(f"iter {step}: loss 2.5{gap}")
        if step > lag:
            lines.append(f"iter {step - lag}: loss {'nan' if step - lag == bad else 2.4}\n")
    assert judge("".join(lines)).step == bad


@pytest.mark.parametrize(
    "line",
    [
        "INFO nanoGPT zero_infinity: true, best_loss: Infinity, number of nan iterations: 0",
        "loss scale: 65536",
        '    "loss_scale": 0,',
        "Namespace(lr=0.1, loss=1, max_loss=inf)",
        "Config param abort_on_nan_loss: True",
        "z_loss: 0.0001",
        "loss: information is below",
        "training stops if the loss is nan",
        "caching: 100%|████| 50/50 [00:01<00:00, 40it/s]",
    ],
)
def test_lines_that_only_look_like_losses(line):
    assert read(line + "\n") == []


@pytest.mark.parametrize(
    "line",
    [
        "Test: [  10/50]  Time: 0.1 (0.1)  Loss:  9.0 (9.0)",
        "2026-01-05 | INFO | valid | epoch 002 | valid on 'valid' subset | loss 9.0",
        "{'eval_loss': '9', 'eval_runtime': '0.1', 'epoch': '1'}",
        '{"step": 3, "mode": "val", "loss": 9}',
    ],
)
def test_validation_is_not_training(line):
    assert [(e.loss, e.validation_loss) for e in read(line + "\n")] == [(None, 9)]


@pytest.mark.parametrize(
    ("line", "loss"),
    [
        ("Test: [   3/3]  Time: 0.078 (0.162)  Loss:   0.360 ( 0.624)  Acc@1: 91.6 (77.7)", 0.624),
        ("Test: [ 40/196]\tLoss 1.0000e+00 (1.5000e+00)\tAcc@1  70.00 ( 71.00)", 1.5),
        ("Test: loss 0.5 (0.4)", 0.5),
    ],
)
def test_an_evaluations_loss_is_its_mean_and_not_its_last_batchs(line, loss):
    (event,) = LogStream().feed(f"{line}\n".encode())
    assert event.validation_loss == loss


def test_trainers_step_comes_from_the_bar_that_it_redraws():
    bar = "\r 10%|█    | {}/100 [00:01<00:09, 9.9it/s]".format
    record = "{'loss': 2.0, 'learning_rate': 0.1, 'epoch': 0.1}\n"
    assert [e.step for e in read(bar(7) + "\r" + " " * 40 + "\r" + record + bar(10))] == [10]
    redraws = "".join(bar(step - 3) + "\r" + " " * 40 + bar(step) for step in (10, 20))
    assert [e.step for e in read(redraws + bar(24) + record * 2)] == [10, 20]  # held in a buffer
    assert [e.step for e in read(bar(7) + "\n" + record + bar(8))] == [7]


def test_an_evaluation_does_not_shift_trainers_buffered_records():
    bar, wipe = "\r 10%|█    | {}/{} [00:01<00:09, 9.9it/s]".format, "\r" + " " * 40
    evaluation = bar(0, 5) + wipe + bar(13, 100) + bar(5, 5) + wipe
    bars = bar(9, 100) + wipe + bar(10, 100) + evaluation + wipe + bar(20, 100)
    records = "\n{'loss': 2.0, 'learning_rate': 0.1, 'epoch': 0.1}\n" * 2
    assert [event.step for event in read(bars + records)] == [10, 20]


def test_a_bar_is_read_before_its_next_redraw():
    assert math.isnan(LogStream().feed(FORMS["tqdm"](4, math.nan).encode())[0].loss)


@pytest.mark.parametrize("indent", [None, 2])
def test_trainer_state(indent):
    history = [
        {"epoch": n / 9, "grad_norm": norm, "learning_rate": 1e-4, "loss": loss, "step": 10 * n}
        for n, (loss, norm) in enumerate([(2.0, 1.0), (1.9, 1.0), (0.0, math.nan)], 1)
    ]
    state = {"best_metric": None, "global_step": 30, "log_history": history, "max_steps": 90}
    assert judge(json.dumps(state, indent=indent)).step == 30


@pytest.mark.parametrize("zeros", [4, 4097])
def test_a_log_that_was_rotated_under_its_writer(zeros):
    events = LogStream().feed(bytes(zeros) + b"step 7 loss 2.5\n")
    assert readings(events) == [(7, "2.5", None)]


def test_an_endless_line_is_refused_and_reading_can_go_on():
    stream = LogStream()
    with pytest.raises(StabsearchError, match="Line 1 runs past"):
        for _ in range(5):
            stream.feed(b"x" * (MAX_LINE // 4))
    assert [event.loss for event in stream.feed(b"loss 7\nstep 2 loss 3\n")] == [3]


def test_a_users_pattern_sees_a_nan_that_it_did_not_allow_for():
    events = read("#4 L=0.5\n#5 L=nan\n", r"#(?P<step>\d+) L=(?P<loss>[\d.]+)")
    assert readings(events) == [(4, "0.5", None), (5, "nan", None)]


def test_a_users_pattern_reads_each_value_that_is_not_finite_as_itself():
    (event,) = read("g=inf L=nan\n", r"g=(?P<grad_norm>[\d.]+) L=(?P<loss>\d\.\d{4})")
    assert event.grad_norm == math.inf and math.isnan(event.loss)


@pytest.mark.parametrize("pattern", ["(", r"(\d+)", r"(?P<loss>\d)(?P<rate>\d)"])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(StabsearchError, match="pattern"):
        LogStream(pattern)


@pytest.mark.parametrize(
    "form",
    [
        "Train Epoch: {epoch} [{seen}/1600 ({share:.0%})]\tLoss: {loss:.6f}\n",
        "loss: {loss:>7f}  [{seen:>5d}/ 1600]\n",
    ],
)
@pytest.mark.parametrize("batch_size", [16, None])
def test_a_count_of_samples_is_not_taken_for_steps(form, batch_size):
    steps = range(0, 250, 10)
    text = "".join(
        form.format(epoch=1 + step // 100, seen=step % 100 * 16, share=step % 100 / 100, loss=loss)
        for step, loss in zip(steps, FALLING, strict=False)
    )
    events = LogStream(batch_size=batch_size).feed(text.encode())
    assert [event.step for event in events] == [batch_size and step for step in steps]


def test_a_first_column_with_no_name_is_the_step_and_a_rank_is_not():
    assert [e.step for e in read("7 | loss 2.5 | lr 1e-3\n8 | loss 2.4 | lr 1e-3\n")] == [7, 8]
    assert [e.step for e in read("0: loss 2.5\n0|app | loss 2.4\n")] == [None, None]


@pytest.mark.parametrize(("answer", "is_broken"), [("False", False), ("True", True)])
def test_a_line_that_asks_whether_the_loss_is_nan_counts_by_its_answer(answer, is_broken):
    assert bool(judge(f"step 1 loss 2.5\nloss is nan: {answer}\nstep 2 loss 2.4\n")) is is_broken


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_lines_text_is_the_same_in_each_encoding(encoding):
    mark = "\ufeff" if "16" in encoding else ""
    (event,) = read(f"{mark}Größe: step 1 loss 2.5\n".encode(encoding))
    assert event.text == "Größe: step 1 loss 2.5"


@pytest.mark.parametrize("first", ["", "学习" * 50 + "\n"])
def test_a_stray_byte_and_a_cut_character_spoil_nothing_else(first):
    bars = (first + write("tqdm", FALLING)).encode()
    damaged = bars + b"\n\x81\xff\n" + bars + "\n█".encode()[:-1]
    assert [e.text for e in read(damaged)] == [e.text for e in read(bars + b"\n" + bars)]


def test_lines_that_differ_only_in_their_digits_are_searched_for_messages_once(monkeypatch):
    searched = []
    monkeypatch.setattr("stabsearch.logs.stream.may_be_signal", searched.append)
    losses = [round(1 / 3, places) for places in range(1, 15)]
    events = read("".join(f"unrounded: step {10**n} loss {x}\n" for n, x in enumerate(losses)))
    assert [event.loss for event in events] == losses
    assert len(searched) == 1
