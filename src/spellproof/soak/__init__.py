"""Load, faults and cheating miners, to try a network before callers do."""
