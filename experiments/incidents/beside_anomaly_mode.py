"""Each fault's diagnosis beside what torch.autograd.detect_anomaly says of it.

python experiments/incidents/beside_anomaly_mode.py
"""

import contextlib
import io
import tempfile
import warnings

import faults
import torch

import stabsearch as ss

STEPS = 40
CASES = [
    (faults.steep_regression, 3.0, "fp32"),
    (faults.large_activations, 0.01, "fp16-mixed"),
    (faults.healthy, 0.01, "fp16-true"),
    (faults.healthy, 2e-5, "bf16-true"),
    (faults.nan_pixel, 0.01, "fp32"),
    (faults.short_ctc_input, 0.01, "fp32"),
    (faults.padded_attention, 0.01, "fp32"),
    (faults.lone_last_sample, 0.01, "fp32"),
    (faults.log_of_zero, 0.01, "fp32"),
    (faults.sqrt_at_zero, 0.01, "fp32"),
    (faults.spoilt_statistics, 0.01, "fp32"),
    (faults.bad_checkpoint, 0.01, "fp32"),
    (faults.damaged_moments, 0.01, "fp32"),
]


def anomaly_mode(build: object, lr: float, precision: str) -> str:
    torch.manual_seed(0)
    settings = {"lr": lr, "warmup_steps": 0, "precision": precision, "batch_size": 32}
    work = build(ss.TrialContext(**settings, seed=0, device="cpu", job_steps=STEPS))
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision[:4])
    dtype = half if precision.endswith("true") else torch.float32
    work.model.to(dtype)
    optimizer = work.optimizer or torch.optim.AdamW(work.model.parameters(), lr=lr)
    loader = torch.utils.data.DataLoader(work.data, 32, shuffle=True)
    batches = (batch for _ in range(STEPS) for batch in loader)
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        for step, batch in zip(range(1, STEPS + 1), batches, strict=False):
            with torch.autocast("cpu", half, enabled=precision.endswith("mixed")):
                loss = work.loss(
                    work.model, [t.to(dtype) if t.is_floating_point() else t for t in batch]
                )
            optimizer.zero_grad()
            try:
                loss.backward()
            except RuntimeError as error:
                return f"`{str(error).split(chr(39))[1]}`, step {step}"
            optimizer.step()
    return "nothing"


def main() -> None:
    print("| Fault | stabsearch | Cost, in trials | Anomaly mode |\n| --- | --- | --- | --- |")
    for build, lr, precision in CASES:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            baseline = {"lr": lr, "precision": precision}
            result = ss.check(
                build, out=folder, baseline=baseline, trial_steps=STEPS, confirm=False, workers=1
            )
        found = result.diagnoses[0]
        place = [
            found.phase,
            found.where and f"`{found.where}`",
            found.samples and f"samples {found.samples}",
        ]
        answer = ", ".join(filter(None, [f"`{found.cause}`", *place]))
        cost = result.cost.diagnosis_steps / STEPS
        name = f"{build.__name__.replace('_', ' ')}, {precision}"
        print(
            f"| {name} | {answer} | {cost:.1f} | {anomaly_mode(build, lr, precision)} |", flush=True
        )


if __name__ == "__main__":
    main()
