"""Our own training loop, for what a factory builds."""
