"""Runs policies in Gymnasium environments, and records the episodes."""
