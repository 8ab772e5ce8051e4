workload: ../experiments/frameworks/digit_module.py:build
space:
  lr: {low: 1e-4, high: 3}
  warmup_steps: [0, 20]
  precision: [fp32, bf16-mixed]
  batch_size: [16, 64]
trial_steps: 60
job_steps: 1000
budget: {steps: 2000}
confirm: {runs: 5, steps: 300}
