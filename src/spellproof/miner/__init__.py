"""The daemon that runs the model, and its engines."""
