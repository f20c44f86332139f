"""The gateway that serves callers, and the workers that judge and pay miners."""
