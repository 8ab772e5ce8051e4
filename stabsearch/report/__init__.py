"""Renders one `Summary`, as text, files and plots."""
