"""Caches that let loader processes skip decoding an episode again, or opening its files again."""
