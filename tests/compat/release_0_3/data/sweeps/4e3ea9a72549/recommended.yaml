lr: 0.23
warmup_steps: 4
precision: fp32
batch_size: 64
params:
  note: "<i>plain</i>"
  width: 4
