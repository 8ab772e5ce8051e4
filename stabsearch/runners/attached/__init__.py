"""A trial inside a training loop that is not ours."""
