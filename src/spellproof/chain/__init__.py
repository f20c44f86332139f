"""A Bittensor subnet as the registry. Only `hotkey` and `subnet` import the optional SDK."""
