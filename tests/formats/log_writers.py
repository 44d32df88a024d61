"""Writes DonkeyCar tubs, ManiSkill trajectories and image files."""

import json

import numpy as np

from tests.formats.writers import encoded, write_hdf5


def write_image(path, value, kind="png"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(encoded(np.full((16, 16, 3), value, np.uint8), kind)))


def lines(records):
    return "".join(json.dumps(it) + "\n" for it in records)


def write_tub(folder, sessions="aaaaabbbbb", deleted=(), pause_at=99):
    records = []
    for index, session in enumerate(sessions):
        write_image(folder / "images" / (name := f"{index}_cam_image_array_.jpg"), 10 * index, "jpeg")
        time = 1_700_000_000_000 + 50 * index + 9000 * (index >= pause_at)
        records.append(
            {"_index": index, "_session_id": session, "_timestamp_ms": time, "cam/image_array": name}
            | {"user/angle": index / 10, "user/mode": "user", "user/throttle": 0.5}
        )
    paths = [f"catalog_{number}.catalog" for number in range(-(-len(records) // 4))]
    for number, name in enumerate(paths):
        (folder / name).write_text(lines(records[4 * number : 4 * number + 4]))
    catalogs = {"paths": paths, "current_index": len(records), "max_len": 4, "deleted_indexes": list(deleted)}
    (folder / "manifest.json").write_text(lines([["cam/image_array"], ["image_array"], {}, {}, catalogs]))
    return folder


def write_maniskill(path, observed=("obs",), mode="pd_joint_delta_pos", successes=(True, False)):
    arrays = {}
    for number in range(len(successes)):
        steps = np.arange(6, dtype=np.float32)[:, None] + 100 * number
        own = {
            "actions": steps[:5] * [1, -1],
            "env_states/actors/cube": steps,
            "truncated": np.arange(5) == 4,
        }
        own |= {name: np.zeros((6, 16, 16, 3), np.uint8) if "camera" in name else steps for name in observed}
        arrays |= {f"traj_{number}/{name}": rows for name, rows in own.items()}
    write_hdf5(path, arrays)
    episodes = [{"episode_id": n, "control_mode": mode, "success": it} for n, it in enumerate(successes)]
    about = {"env_info": {"env_kwargs": {"sim_config": {"control_freq": 25}}}, "episodes": episodes}
    path.with_suffix(".json").write_text(json.dumps(about))
    return path
