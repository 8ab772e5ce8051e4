lr: 0.014
warmup_steps: 40
precision: fp32
batch_size: 32
params:
  width: 32
