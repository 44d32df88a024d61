"""Writes Minari datasets as Minari does, without Minari."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DISCRETE = {"type": "Discrete", "start": 0, "n": 5}


def box(*shape, dtype="float32"):
    return {"type": "Box", "dtype": dtype, "shape": shape, "low": float("-inf"), "high": float("inf")}


def write_minari(root, storage, episodes, observation_space, action_space=DISCRETE, declared=None):
    """An episode maps names to arrays, dicts, tuples, or lists of text or of encoded frames."""
    folder = root / "data"
    folder.mkdir(parents=True)
    metadata = {"total_episodes": declared or len(episodes)}
    metadata |= {"observation_space": json.dumps(observation_space), "action_space": json.dumps(action_space)}
    if storage != "old hdf5":
        (folder / "metadata.json").write_text(json.dumps(metadata))
    if "hdf5" in storage:
        with h5py.File(folder / "main_data.hdf5", "w") as file:
            file.attrs.update(metadata if storage == "old hdf5" else {})
            to_hdf5(file, {f"episode_{number}": each for number, each in enumerate(episodes)})
        return root
    for number, each in enumerate(episodes):
        table = pa.table({name: to_arrow(value, len(each["rewards"]) + 1) for name, value in each.items()})
        (folder / str(number)).mkdir()
        path = str(folder / str(number) / f"part-0.{storage}")
        if storage == "parquet":
            pq.write_table(table, path)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
    return root


def to_hdf5(group, members):
    for name, value in members.items():
        if isinstance(value, tuple):
            value = {f"_index_{index}": member for index, member in enumerate(value)}
        if isinstance(value, dict):
            to_hdf5(group.create_group(name), value)
        elif isinstance(value, list) and isinstance(value[0], bytes):
            rows = [np.frombuffer(data, np.uint8) for data in value]
            alike = len(set(map(len, rows))) == 1
            group.create_dataset(name, data=rows, dtype=None if alike else h5py.vlen_dtype(np.uint8))
        else:
            group[name] = value


def to_arrow(value, rows):
    if isinstance(value, tuple):
        value = {str(index): member for index, member in enumerate(value)}
    if isinstance(value, dict):
        return pa.StructArray.from_arrays([to_arrow(member, rows) for member in value.values()], list(value))
    if isinstance(value, list):
        return pa.array(value + [None] * (rows - len(value)))
    value = np.concatenate([value, np.zeros((rows - len(value), *value.shape[1:]), value.dtype)])
    return (
        pa.array(value)
        if value.ndim == 1
        else pa.FixedSizeListArray.from_arrays(value.ravel(), value[0].size)
    )


def episode(observations, length=3, **others):
    ends = np.arange(length) == length - 1
    common = {"actions": np.arange(length) + 1, "rewards": np.ones(length, int), "terminations": ends}
    return {"observations": observations, **common, "truncations": ends & False, **others}


def numbered(count):
    return [episode(np.full((4, 2, 3), number, np.float32)) for number in range(count)]
