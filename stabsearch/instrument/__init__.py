"""What sees and steers training. It knows only modules, optimizers and step events."""
