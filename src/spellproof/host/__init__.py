"""What every program needs from its machine: settings, keys, model files, ports and logs."""
