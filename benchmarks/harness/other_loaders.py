"""The loaders that streamtrain is compared with. Each generates one epoch; closing it ends its workers."""

import multiprocessing
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from harness.consumer import Delivery
from harness.readers import OurReader, Padded, PlainReader
from streamtrain.stream.platform import usable_cores

Order = Sequence[Sequence[int]]  # the episode numbers of each batch
Epoch = Generator[Delivery, None, None]


def _delivery(batch: Padded) -> Delivery:
    return batch[0].values(), int(np.asarray(batch[1]).sum())


def queue_pool(work: Callable[[Any], Any], tasks: Sequence[Any], workers: int) -> Generator[Any, None, None]:
    """Yield `work(task)` from processes that exchange tasks and results over `multiprocessing.Queue`."""
    todo, done = multiprocessing.Queue(), multiprocessing.Queue(2 * workers)

    def serve() -> None:
        while True:
            done.put(work(todo.get()))

    processes = [multiprocessing.Process(target=serve, daemon=True) for _ in range(workers)]
    for process in processes:
        process.start()
    try:
        for task in tasks:
            todo.put(task)
        for _ in tasks:
            yield done.get(timeout=120)
    finally:
        for process in processes:
            process.kill()
            process.join()


def queue(reader: PlainReader, order: Order, workers: int) -> Epoch:
    with closing(queue_pool(reader.batch, order, workers)) as batches:
        yield from map(_delivery, batches)


def limit(reader: OurReader, order: Order, workers: int) -> Epoch:
    """The upper limit: read and decode only, with no padding, transfer or consumer."""
    with closing(queue_pool(lambda numbers: sum(map(reader.discard, numbers)), order, workers)) as counts:
        yield from (((), steps) for steps in counts)


def pydataset(reader: PlainReader, order: Order, workers: int) -> Epoch:
    import keras
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter  # as `fit` reads it

    class Batches(keras.utils.PyDataset):
        def __len__(self) -> int:
            return len(order)

        def __getitem__(self, index: int) -> Padded:
            return reader.batch(order[index])

    adapter = PyDatasetAdapter(Batches(workers=workers, use_multiprocessing=True))
    adapter.on_epoch_begin()
    try:
        yield from map(_delivery, adapter.get_numpy_iterator())
    finally:
        adapter.on_epoch_end()


def tf_data(reader: PlainReader, order: Order, workers: int) -> Epoch:
    """Load with tf.data. TensorFlow's own operations decode PNG and JPEG; it has none for HDF5 or video."""
    import tensorflow as tf

    workload = reader.workload
    decode = {
        "png": lambda path: tf.io.decode_png(tf.io.read_file(path), 3),
        "jpeg": lambda data: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"),
    }.get(workload.name)

    def read(number: int) -> list[np.ndarray]:
        episode = reader.stored(number) if decode else reader.episode(number)
        for name in workload.cameras if decode else ():
            frames = [
                frame.encode() if isinstance(frame, str) else frame.tobytes() for frame in episode[name]
            ]
            episode[name] = np.array(frames, object)
        return [episode[name] for name in workload.fields]

    def load(number: Any) -> Any:
        kinds = [tf.string if decode else tf.uint8] * len(workload.cameras)
        values = tf.numpy_function(read, [number], kinds + [tf.float32] * len(workload.vectors))
        episode = dict(zip(workload.fields, values, strict=True))
        for name in workload.cameras:
            if decode:
                episode[name] = tf.map_fn(
                    decode, tf.reshape(episode[name], [-1]), fn_output_signature=tf.uint8
                )
            episode[name].set_shape((None, workload.side, workload.side, 3))
        for name, width in workload.vectors.items():
            episode[name].set_shape((None, width))
        return episode, tf.shape(values[0])[0]

    episodes = tf.data.Dataset.from_tensor_slices(np.concatenate(order))
    episodes = episodes.map(tf.autograph.experimental.do_not_convert(load), num_parallel_calls=workers)
    yield from map(_delivery, episodes.padded_batch(workload.batch_size).prefetch(2).as_numpy_iterator())


def torch_loader(reader: PlainReader | OurReader, order: Order, workers: int) -> Epoch:
    import torch

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """Allocate a worker's batch in shared memory to save a copy, as torch's own collation does."""
        kind = getattr(torch, dtype.name)
        if not workers:
            return torch.empty(shape, dtype=kind)
        storage = torch.UntypedStorage._new_shared(int(np.prod(shape)) * dtype.itemsize)
        return torch.empty(0, dtype=kind).set_(storage).view(shape)

    class Batches(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(order)

        def __getitem__(self, index: int) -> Padded:
            return reader.batch(order[index], allocate)

    class Loader(torch.utils.data.DataLoader):
        def check_worker_number_rationality(self) -> None:
            """Skip torch's warning: more workers than cores are tried on purpose."""

    yield from map(_delivery, Loader(Batches(), None, num_workers=workers, collate_fn=tuple))


def grain_loader(reader: PlainReader | OurReader, order: Order, workers: int) -> Epoch:
    """Load with Grain. With no worker processes it reads in one thread per core."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    threads = 0 if workers else usable_cores()
    batches = grain.MapDataset.source(order).map(reader.batch)
    batches = batches.to_iter_dataset(
        grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    )
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
    with closing(iter(batches)) as iterator:
        yield from map(_delivery, iterator)
