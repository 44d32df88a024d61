"""Converts a run's policy to a folder that runs on a robot, and checks the result."""
