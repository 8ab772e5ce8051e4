"""Trials on Ray. They pass from `executor` to `bridge` to a `host` actor to its worker."""
