lr: 0.35
warmup_steps: 5
precision: fp32
batch_size: 32
params:
  scale: 1
