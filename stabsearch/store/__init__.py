"""A sweep's folder, and the Optuna journal in it."""
