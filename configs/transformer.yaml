# A small post-norm transformer on real text, with and without QK-norm.
workload: ../experiments/workloads/language_models.py:transformer
space:
  warmup_steps: [0, 15, 40]
  precision: [fp32, bf16-mixed]
  batch_size: 32
  params: {qk_norm: [false, true]}
budget: {steps: 3000}
confirm: {runs: 5}
