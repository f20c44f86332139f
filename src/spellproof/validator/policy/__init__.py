"""The validator's decisions, as pure functions that the daemon and the simulation share."""
