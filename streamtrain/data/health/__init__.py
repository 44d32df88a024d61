"""Checks that find problems in recorded episodes."""
