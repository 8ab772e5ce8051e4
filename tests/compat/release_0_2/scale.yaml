workload: workload.py:build
scale: {param: width, sizes: [2, 4, 8], target: 32, run_target: true}
job_steps: 3000
budget: {share: 0.15}
workers: 1
device: cpu
