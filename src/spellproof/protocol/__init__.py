"""What miners and validators must agree on. Nothing here does I/O."""
