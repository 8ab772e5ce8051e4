"""The statistical models, in NumPy and SciPy."""
