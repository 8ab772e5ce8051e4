workload: workload.py:build

job_steps: 20000              # the real job's length
# budget: {share: 0.1}        # a cap on the sweep's cost; by default a tenth, or what it needs

space:                        # the learning rates to try are found for you
  warmup_steps: [0.25%, 1%]   # of job_steps; or give steps
  precision: [fp32, bf16-mixed]
  batch_size: 32

# What you meant to launch. `stabsearch check` judges it alone.
# baseline: {lr: 0.01, warmup_steps: 200, precision: bf16-mixed, batch_size: 32}
