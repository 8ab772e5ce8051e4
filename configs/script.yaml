# An unchanged script, swept through its own arguments.
command: [python, ../experiments/scripts/train.py, --lr, "{lr}", --warmup, "{warmup_steps}",
          --seed, "{seed}", --steps, "{job_steps}"]
space:
  warmup_steps: [0, 20]
trial_steps: 60
job_steps: 600
budget: {trials: 20}
confirm: {runs: 5}
