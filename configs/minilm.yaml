# Fine-tuning all-MiniLM-L6-v2. High rates leave it at chance without ever giving a NaN.
workload: ../experiments/workloads/minilm.py:build
space:
  warmup_steps: [0, 20]
  batch_size: 8
trial_steps: 60
job_steps: 180
budget: {trials: 16}
confirm: {runs: 4}
