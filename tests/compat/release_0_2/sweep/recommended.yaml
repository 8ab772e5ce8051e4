lr: 0.015
warmup_steps: 50
precision: fp32
batch_size: 32
params:
  weight_decay: 0.0001
