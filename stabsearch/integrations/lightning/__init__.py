"""Lightning's module and Trainer."""
