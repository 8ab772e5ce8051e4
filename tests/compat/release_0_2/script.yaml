command: [python, -S, train.py, "{settings}"]
templates: {settings: settings.json}
job_steps: 10000
budget: {share: 0.1}
workers: 1
