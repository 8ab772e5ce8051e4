"""A trial of an unchanged script."""
