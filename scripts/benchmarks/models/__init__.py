"""Honest and cheating miners on quantised releases and other architectures."""
