"""Trials on Ray. They pass from `executor` to `bridge` to each rank's `host` and worker."""
