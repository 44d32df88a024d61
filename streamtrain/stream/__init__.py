"""Loads batches in worker processes and streams them to the consumer, such as the training loop.

The `sampler` says which steps make up a batch. The `feed` sends that request to the `pool`, where a `worker`
process runs the `filler`. It reads the steps, perhaps from the `cache`, into one of the shared-memory
`slots`. The feed wraps that slot as a `batch`. The `memory_guard` shrinks feeds and caches if memory runs
low.
"""
