import gzip
import json
import math
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner
from logs.log_forms import write

from stabsearch.cli.main import commands

WATCH = [sys.executable, "-m", "stabsearch", "watch"]
FP16_TRAINER = """
import torch, transformers
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config).half()
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 4))]
arguments = transformers.TrainingArguments(
    "out", max_steps=6, logging_steps=1, optim="adamw_torch", report_to=[], use_cpu=True
)
transformers.Trainer(model, arguments, train_dataset=data).train()
"""


def inspect(*arguments):
    return CliRunner().invoke(commands, ["inspect", *map(str, arguments)])


def watch(script, *options):
    command = [*WATCH, *options, "--", sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, timeout=300)


@pytest.fixture
def broken(tmp_path):
    path = tmp_path / "train.log"
    path.write_text(write("timm", [2.0] * 28 + [9.0, math.nan, math.nan]))
    return path


def test_inspect_names_the_step_and_what_led_up_to_it(broken):
    result = inspect(broken, "--json")
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, found["healthy"], found["first_bad_step"]) == (1, False, 30)
    assert (found["epoch"], found["logged_step"], found["line"]) == (1, 5, 30)
    assert [row["loss"] for row in found["lead_up"][-3:]] == [2, 9, "nan"]
    assert "The loss had risen from about 2 to 9." in inspect(broken).stdout


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_inspect_masks_a_secret_in_the_line_that_it_quotes(tmp_path, options):
    (tmp_path / "log").write_text("step 1 loss 2\nLoss is nan, stopping: password=hunter22\n")
    shown = inspect(tmp_path / "log", *options).stdout
    assert "password=<masked>" in shown and "hunter22" not in shown


def test_inspect_plots_on_request(broken, tmp_path):
    assert inspect(broken, "--plot", tmp_path / "new" / "a.svg").exit_code == 1
    assert "first bad step" in (tmp_path / "new" / "a.svg").read_text()
    assert inspect(broken, "--plot", broken).exit_code == 2


def test_inspect_reads_gzip_even_half_written(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(write("csv", [2.0] * 99).encode())[:-9])
    result = inspect(tmp_path / "log.gz", "--json")
    assert (result.exit_code, json.loads(result.stdout)["first_bad_step"]) == (0, None)


@pytest.mark.parametrize("content", [b"", b"it 1 L=2.0\n", bytes(range(256))])
def test_a_log_without_a_loss_is_never_healthy(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    result = inspect(tmp_path / "log")
    assert result.exit_code == 2 and "--pattern" in result.stderr


def test_watch_passes_on_output_and_the_exit_code():
    done = watch(r"import os; os.write(1, b'loss 1\r\xff'); os.write(2, b'aside'); exit(7)")
    assert (done.returncode, done.stdout, done.stderr) == (7, b"loss 1\r\xff", b"aside")


def test_watch_says_when_it_guarded_nothing():
    done = watch("print('hello')")
    assert done.returncode == 0 and b"was not guarded" in done.stderr


def test_watch_lets_a_broken_job_clean_up():
    done = watch(
        "import signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (print('x' * 10**6, 'tidied'), exit(0)))\n"
        "print('step 4 loss 1'); print('step 5 loss nan'); time.sleep(600)"
    )
    assert done.returncode == 86 and done.stdout.endswith(b"tidied\n")
    assert b"broke at step 5" in done.stderr


def test_watch_kills_a_job_that_will_not_stop():
    done = watch(
        "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "print(os.getpid(), 'L=inf'); time.sleep(600)",
        *("--grace", "0.2", "--pattern", r"L=(?P<loss>\S+)"),
    )
    assert done.returncode == 86 and not psutil.pid_exists(int(done.stdout.split()[0]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_watch_passes_on_signals(number):
    script = (
        f"import signal, time; signal.signal({int(number)}, lambda *_: exit(42))\n"
        "print('loss 1'); time.sleep(600)"
    )
    with subprocess.Popen([*WATCH, sys.executable, "-c", script], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(120) == 42


@pytest.mark.slow
def test_a_real_trainer_that_logs_a_loss_of_zero(tmp_path):
    # With SIGTERM ignored it runs to its normal end, so one run serves both commands.
    script = f"import signal; signal.signal(15, signal.SIG_IGN)\n{FP16_TRAINER}"
    with (tmp_path / "log").open("wb") as log:
        command = [*WATCH, "--grace", "300", "--", sys.executable, "-c", script]
        code = subprocess.call(command, stdout=log, stderr=log, cwd=tmp_path)
    text = (tmp_path / "log").read_text()
    assert code == 86 and "broke at step 2" in text and "train_runtime" in text
    for path in ("log", "out/checkpoint-6"):
        found = json.loads(inspect(tmp_path / path, "--json").stdout)
        assert found["first_bad_step"] == 2 and "logged as 0" in found["reason"]
