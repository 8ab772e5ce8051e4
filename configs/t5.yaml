workload: ../experiments/incidents/t5.py:build
baseline: {lr: 3e-4, warmup_steps: 0, precision: fp16-mixed, batch_size: 4}
trial_steps: 20
job_steps: 20
confirm: {runs: 3}
