"""A test and its advice for each cause of failure."""
