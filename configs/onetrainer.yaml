workload: ../experiments/incidents/onetrainer.py:build
space:
  precision: [fp32, bf16-mixed]
  batch_size: [4, 16]
