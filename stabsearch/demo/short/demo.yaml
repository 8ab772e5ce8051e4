# The demo where --set changes its size, since that may not fit in a share of the long job.
workload: stabsearch.demo.reader:build
space:
  warmup_steps: [0, 5, 15, 30]
  precision: [fp32, bf16-mixed, fp16-mixed]
  batch_size: [16, 64]
trial_steps: 60
job_steps: 600
budget: {steps: 3000}
