workload: ../experiments/incidents/parametric_umap.py:build
space:
  batch_size: [32, 128]
