name: least squares
workload: workload.py:build
job_samples: 320000
space:
  warmup_steps: 1%
  batch_size: [16, 32]
  optimizer: {weight_decay: [1e-4, 0.3]}
baseline: {lr: 5, warmup_steps: 1%, batch_size: 32}
workers: 1
device: cpu
