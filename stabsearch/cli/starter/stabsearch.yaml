workload: workload.py:build

space:                        # the learning rates to try are found for you
  warmup_steps: [0, 10, 40]
  precision: [fp32, bf16-mixed]
  batch_size: [32, 128]

trial_steps: 100
job_steps: 1000               # the real job's length

# What you meant to launch. `stabsearch check` judges it alone.
# baseline: {lr: 0.1, warmup_steps: 10, precision: bf16-mixed, batch_size: 32}

# Without a budget, the search ends when the map is sharp enough.
# budget: {steps: 4000, time: 10m}
