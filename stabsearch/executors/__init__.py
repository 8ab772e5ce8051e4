"""Where trials run: local worker processes, or Ray."""
