lr: 0.05
warmup_steps: 12
params: {}
lr_scale: 5.0
