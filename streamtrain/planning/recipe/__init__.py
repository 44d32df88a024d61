"""The automatic recipe: rules that choose settings from the training data. It produces only settings."""
