"""Small LeRobot datasets. Step n of the whole dataset has the action (n, -n) and shows frame n."""

import json
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.formats.video_writers import frame_of, write_video
from tests.formats.writers import encoded

CAMERA = "observation.images.top"
TASKS = ["pick it up", "pose ça là"]


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def edit_table(path, drop=(), **columns):
    table = pq.read_table(path)
    kept = {name: table[name] for name in table.column_names if name not in drop}
    write_table(path, pa.table(kept | columns))


def edit_info(root, **entries):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def write_lerobot(root, version="v2.1", camera=None, lengths=(5, 3, 4, 6)):
    """Chunks and data files hold two episodes. In v3.0 a video holds three."""
    starts = [0, *accumulate(lengths)]
    steps = [range(starts[n], starts[n + 1]) for n in range(len(lengths))]
    tables = [_steps(n, own, camera == "image") for n, own in enumerate(steps)]
    rows = [{"episode_index": n, "tasks": [TASKS[n % 2]], "length": len(own)} for n, own in enumerate(steps)]
    features = {"action": {"dtype": "float32", "shape": [2], "names": [["x", "y"]]}}
    if camera:
        features[CAMERA] = {"dtype": camera, "shape": [3, 32, 32], "names": None}
    info = {"codebase_version": version, "fps": 10, "chunks_size": 2, "total_episodes": len(lengths)}
    (root / "meta").mkdir(parents=True)
    info |= (_write_v3 if version == "v3.0" else _write_v2)(root, steps, tables, rows, camera == "video")
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    return root


def _steps(number, steps, images):
    columns = {
        "observation.state": pa.array([[n] * 3 for n in steps], pa.list_(pa.float32())),
        "action": pa.array([[n, -n] for n in steps], pa.list_(pa.float32(), 2)),
        "next.reward": np.ones(len(steps), np.float32),
        "timestamp": np.arange(len(steps), dtype=np.float32) / 10,
        "episode_index": np.full(len(steps), number),
        "index": np.array(steps),
        "task_index": np.full(len(steps), number % 2),
    }
    if images:
        columns[CAMERA] = [{"bytes": encoded(frame_of(n)), "path": f"frame_{n}.png"} for n in steps]
    return pa.table(columns)


def _write_v2(root, steps, tables, rows, videos):
    for n, table in enumerate(tables):
        write_table(root / f"data/chunk-{n // 2:03d}/episode_{n:06d}.parquet", table)
        if videos:
            write_video(root / f"videos/chunk-{n // 2:03d}/{CAMERA}/episode_{n:06d}.mp4", steps[n])
    tasks = [{"task_index": n, "task": task} for n, task in enumerate(TASKS)]
    for name, lines in (("episodes", rows), ("tasks", tasks)):
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }


def _write_v3(root, steps, tables, rows, videos):
    for n, row in enumerate(rows):
        origin = steps[n - n % 3].start
        row |= {"data/chunk_index": 0, "data/file_index": n // 2, "dataset_from_index": steps[n].start}
        place = {"chunk_index": 0, "file_index": n // 3}
        place |= {
            "from_timestamp": (steps[n].start - origin) / 10,
            "to_timestamp": (steps[n].stop - origin) / 10,
        }
        row |= {f"videos/{CAMERA}/{name}": value for name, value in place.items()}
    for n in range(0, len(rows), 2):
        name = f"chunk-000/file-{n // 2:03d}.parquet"
        write_table(root / "data" / name, pa.concat_tables(tables[n : n + 2]))
        write_table(root / "meta/episodes" / name, pa.Table.from_pylist(rows[n : n + 2]))
    for n in range(0, len(rows) if videos else 0, 3):
        numbers = [step for own in steps[n : n + 3] for step in own]
        write_video(root / f"videos/{CAMERA}/chunk-000/file-{n // 3:03d}.mp4", numbers)
    write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}))
    return {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
