"""The audit beside vLLM scoring the same transcripts."""
