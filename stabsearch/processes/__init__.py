"""Subprocesses that leave nothing behind: workers, scripts, watched jobs and queued sweeps."""
