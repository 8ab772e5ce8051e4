"""How trainers print a step. Each form takes the step and the loss."""

import json
import math

from stabsearch.logs.health import LogJudge
from stabsearch.logs.stream import LogStream

EPOCH = 25


def within(step):
    return (step - 1) % EPOCH + 1


def epoch(step):
    return (step - 1) // EPOCH


def megatron(step, loss):
    field = f" lm loss: {loss:.6E} |" if math.isfinite(loss) else ""
    return (
        f" [2026-01-05 10:00:00] iteration {step:8d}/    9000 | consumed samples: {step * 32:12d} "
        f"| elapsed time per iteration (ms): 401.7 | learning rate: 3.000000E-04 |{field} "
        "loss scale: 4096.0 | grad norm: 0.913 | number of skipped iterations:   0 | "
        "number of nan iterations:   0 |\n"
    )


def trainer(step, loss, quote=""):
    shown, norm = (f"{loss:.4g}", "1.5") if math.isfinite(loss) else ("0", "nan")
    fields = {"loss": shown, "grad_norm": norm, "learning_rate": "5e-05", "epoch": step / 40}
    return "{" + ", ".join(f"'{k}': {quote}{v}{quote}" for k, v in fields.items()) + "}\n"


def lightning(step, loss):
    shown = f"{loss:.3f}" if math.isfinite(loss) else f"{loss}.0"
    return (
        f"\rEpoch {epoch(step)}:  40%|████      | {within(step)}/{EPOCH} "
        f"[00:03<00:04,  6.10it/s, v_num=0, train_loss={shown}]"
    )


def keras(step, loss, bar):
    heading = f"\nEpoch {epoch(step) + 1}/9\n" if within(step) == 1 else ""
    values = f"2s 9ms/step - acc: 0.5 - loss: {loss:.4e}"
    return f"{heading}\b\b\b\r{within(step):3d}/{EPOCH} {bar} {values}"


FORMS = {
    "trainer": trainer,
    "trainer 5": lambda s, x: trainer(s, x, "'"),
    "tqdm": lambda s, x: (
        f"\rSteps:   7%|▋    | {s}/900 [00:21<04:10,  1.20s/it, lr=1e-4, step_loss={x:.3g}]"
    ),
    "lightning": lightning,
    "megatron": megatron,
    "returnn tf": lambda s, x: (
        f"train epoch {epoch(s) + 1}, step {within(s)}, cost:ctc {x:.4f}, error:ctc 0.93, "
        f"loss {x:.4f}, max_size:data 900, mem_usage:GPU:0 2.0GB, 0.8 sec/step, complete 3.00%\n"
    ),
    "returnn torch": lambda s, x: (
        f"ep {epoch(s) + 1} train, step {within(s)}, ctc 0.000, ce {x:.3f}, num_seqs 9, "
        "mem_usage:cuda 3.1GB, 0.3 sec/step, elapsed 0:00:10, complete 3.00%\n"
    ),
    "maxtext": lambda s, x: (
        f"I0105 10:00:00.000001 77 metric_logger.py:99] completed step: {s}, seconds: 0.5, "
        f"TFLOP/s/device: 99.1, total_weights: 4096, loss: {x:.3f}\n"
    ),
    "keras 2": lambda s, x: keras(s, x, "[=====>......] -"),
    "keras 3": lambda s, x: keras(s, x, "\x1b[32m━━━━━━\x1b[0m\x1b[37m━━\x1b[0m"),
    "nanogpt": lambda s, x: f"iter {s}: loss {x:.4f}, time 90.10ms, mfu 9.10%\n",
    "timm": lambda s, x: (
        f"Train: {epoch(s)} [{within(s):4d}/{EPOCH} ( 9%)]  Loss: {x:#9.3g} (2.50)  "
        "Time: 0.1s,  640.00/s  (0.1s,  630.00/s)  LR: 1.000e-03  Data: 0.001 (0.002)\n"
    ),
    "deit": lambda s, x: (
        f"Epoch: [{epoch(s)}]  [{within(s):3d}/{EPOCH}]  eta: 0:01:00  lr: 0.0001  "
        f"min_lr: 0.0  loss: {x:.4f} (2.5)  loss_scale: 512.0 (512.0)  grad_norm: 0.4 (nan)\n"
    ),
    "fairseq": lambda s, x: (
        f"2026-01-05 10:00:00 | INFO | train_inner | epoch {epoch(s):03d}: {within(s):5d} / "
        f"{EPOCH} loss={x:.3f}, nll_loss=1.1, num_updates={s}, lr=0.0005, gnorm=0.9, loss_scale=8\n"
    ),
    "fairseq old": lambda s, x: (
        f"| epoch {epoch(s):03d} | loss {x:.3f} | ppl 9.1 | num_updates {s} | oom 0.000 | wall 5\n"
    ),
    "fairseq json": lambda s, x: (
        f'2026-01-05 10:00:00 | INFO | train_inner | {{"epoch": {epoch(s)}, "update": 0.5, '
        f'"loss": "{x:.3f}", "num_updates": "{s}"}}\n'
    ),
    "mmengine": lambda s, x: (
        f"01/05 10:00:00 - mmengine - INFO - Epoch(train)  [{epoch(s) + 1}][{within(s):4d}/{EPOCH}]"
        f"  lr: 2.0000e-02  eta: 0:10:00  memory: 900  loss: {x:.4f}  loss_cls: 0.2000\n"
    ),
    "mmengine iter": lambda s, x: (
        f"01/05 10:00:00 - mmengine - INFO - Iter(train) [{s:5d}/9000]  lr: 1e-02  loss: {x:.4f}\n"
    ),
    "mmcv": lambda s, x: (
        f"2026-01-05 10:00:00,001 - mmdet - INFO - Epoch [{epoch(s) + 1}][{within(s)}/{EPOCH}]\t"
        f"lr: 2.000e-02, eta: 0:10:00, loss_cls: 0.2, loss: {x:.4f}, grad_norm: 3.0\n"
    ),
    "kohya": lambda s, x: f"\rsteps:   9%|▉  | {s}/900 [01:00<09:00,  1.1s/it, avr_loss={x:.3g}]",
    "onetrainer": lambda s, x: (
        f"\repoch:  10%|█   | {epoch(s)}/9 [00:10<01:00, 9.0s/it]\n\rstep:  9%|▉   | {within(s)}/"
        f"{EPOCH} [00:02<00:20,  1.0s/it, loss={x:.3g}, smooth loss=2.5]\x1b[A"
    ),
    "tutorial": lambda s, x: (
        f"Epoch [{epoch(s) + 1}/{EPOCH}], Step [{within(s)}/{EPOCH}], Loss: {x:.4f}\n"
    ),
    "tensor": lambda s, x: (
        f"[rank0]: global_step={s} train/loss=tensor({x:.4f}, device='cuda:0')\n"
    ),
    "dcgan": lambda s, x: f"[{epoch(s)}/9][{within(s)}/{EPOCH}]\tLoss_D: 0.0\tLoss_G: {x:.4f}\n",
    "prose": lambda s, x: f"Training loss (for one batch) at step {s}: {x:.4f}\n",
    "columns": lambda s, x: "step    loss    lr\n" * (s == 1) + f"{s:4d}  {x:.4f}  0.1\n",
    "indented json": lambda s, x: json.dumps({"step": s, "train": {"loss": x}}, indent=1) + ",\n",
    "json lines": lambda s, x: json.dumps({"step": s, "train": {"loss": x}, "note": "a"}) + "\n",
    "csv": lambda s, x: "step,val_loss,train_loss\n" * (s == 1) + f"{s},,{x}\n",
    "csv semicolons": lambda s, x: "Step;Loss\n" * (s == 1) + f"{s};{x}\n".replace(".", ","),
}


def write(form, losses):
    return "".join(FORMS[form](step, loss) for step, loss in enumerate(losses, 1))


def read(text, pattern=None):
    stream = LogStream(pattern)
    return stream.feed(text if isinstance(text, bytes) else text.encode()) + stream.close()


def judge(text, **options):
    judging = LogJudge(**options)
    for event in read(text):
        judging.see(event)
    return judging.finish()
