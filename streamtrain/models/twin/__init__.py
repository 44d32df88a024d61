"""The stateful twin, and the check that it matches its model."""
