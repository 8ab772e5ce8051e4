workload: stabsearch.demo.reader:long_job
job_steps: 100000
budget: {share: 0.1}
space:
  warmup_steps: [0, 20, 100, 300]
baseline: {lr: 0.045, warmup_steps: 0, precision: fp32, batch_size: 32}
confirm: {steps: 400}
scan: false  # its data never ends, so the scan would read for as long as it is allowed
