"""Decides whether a transcript is the work of the pinned model."""
