"""The built-in engine beside vLLM and transformers."""
