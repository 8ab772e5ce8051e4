lr: 0.014
warmup_steps: 100
precision: fp32
batch_size: 32
params: {}
optimizer:
  weight_decay: 0.0001
