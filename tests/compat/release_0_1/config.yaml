workload: workload.py:build
space:
  lr: {low: 1e-4, high: 100}
  warmup_steps: [0, 5]
  precision: fp32
  batch_size: 32
  params: {scale: [1, 2]}
baseline: {lr: 5, warmup_steps: 0, precision: fp32, batch_size: 32, params: {scale: 1}}
trial_steps: 20
job_steps: 40
budget: {trials: 16, steps: 2000, time: 10m}
confirm: {runs: 2, steps: 40}
scan: {time: 5s, forward: false}
executor: local
workers: 1
device: cpu
seed: 0
stall_timeout: 10m
