"""Layers of the default network."""
