"""Training logs, read as losses: `inspect`, `watch` and scripts' trials."""
