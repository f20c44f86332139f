"""Stock vLLM servers as an engine."""
