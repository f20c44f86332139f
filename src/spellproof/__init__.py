"""An OpenAI-compatible inference service on GPUs that nobody trusts."""
