"""Settings, and the folder in which a run keeps its results."""
