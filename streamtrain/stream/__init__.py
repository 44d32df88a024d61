"""The pool of loader processes and the stream of batches that it fills."""
