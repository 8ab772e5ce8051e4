workload: ../experiments/incidents/clip.py:build
baseline: {lr: 1e-3, warmup_steps: 0, precision: fp16-true, batch_size: 64}
trial_steps: 60
job_steps: 300
