"""Convolutions and `dense`, which is one with no spatial axes."""
