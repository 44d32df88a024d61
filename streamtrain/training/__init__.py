"""From a dataset to a finished run folder."""
