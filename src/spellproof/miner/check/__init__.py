"""Would this engine pass? The one part of a miner that uses the audit. No daemon imports it."""
