"""Caches of decoded episodes and of opened ones."""
