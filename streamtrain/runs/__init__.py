"""The run folder: its record, checkpoints and reports."""
