# Sized for a CPU. For a real job, lengthen the trials and drop the `confirm` line.
workload: ../experiments/frameworks/lora.py:build
space:
  lr: {low: 1e-4, high: 1}
  warmup_steps: [0, 8]
  batch_size: 4
trial_steps: 20
job_steps: 80
budget: {steps: 240}
confirm: {runs: 3, steps: 40}
workers: 1  # each holds a copy of the model
