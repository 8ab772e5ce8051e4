"""The stages that spend compute, and the two pipelines over them: `run` and `check`."""
