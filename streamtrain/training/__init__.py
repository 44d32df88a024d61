"""The update step, the training loop, checkpointing and `Trainer`."""
