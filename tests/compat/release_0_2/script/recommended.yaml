lr: 0.046
params: {}
