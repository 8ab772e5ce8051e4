"""What trains: our own loop for a factory, or the loop of a script."""
