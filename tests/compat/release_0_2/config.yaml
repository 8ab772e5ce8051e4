name: least squares
workload: workload.py:build
job_steps: 10000
budget: {share: 0.12}
space:
  warmup_steps: [0.1%, 50]
  params: {weight_decay: {low: 1e-4, high: 1e-2}}
baseline: {lr: 5, warmup_steps: 0.1%, params: {weight_decay: 1e-4}}
ranks: 1
workers: 1
device: cpu
