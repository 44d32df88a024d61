"""Everything that is decided before TensorFlow loads."""
