import os
import sys

import psutil
import pytest

import streamtrain as st
from streamtrain.data.reader import Reader
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed
from streamtrain.stream.memory import capacity
from streamtrain.stream.memory_guard import MemoryGuard
from streamtrain.stream.platform import usable_cores
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.watch import RamWatch
from tests.episodes import Counting, run_script

GIB = 1 << 30


class Container:
    """The cgroup files of a process whose parent group is limited to 2 GiB."""

    def __init__(self, root, version):
        self.version = version
        self.folder = root / "sys/fs/cgroup" / ("" if version == 2 else "memory") / "job"
        (self.folder / "step").mkdir(parents=True)
        (root / "proc/self").mkdir(parents=True)
        (root / "proc/self/cgroup").write_text(
            "0::/job/step\n" if version == 2 else "7:memory:/job/step\n3:cpu:/\n"
        )
        limit, unlimited = ("memory.max", "max") if version == 2 else ("memory.limit_in_bytes", 2**63 - 4096)
        (self.folder / limit).write_text(f"{2 * GIB}\n")
        (self.folder / "step" / limit).write_text(f"{unlimited}\n")
        self.use(0.1)

    def use(self, gib, cache=0):
        usage, prefix = ("memory.current", "") if self.version == 2 else ("memory.usage_in_bytes", "total_")
        (self.folder / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file {int(cache * GIB)}\n")
        (self.folder / usage).write_text(f"{int(gib * GIB)}\n")


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_applies_and_its_page_cache_counts_as_free(tmp_path, version):
    Container(tmp_path, version).use(1.75, cache=0.5)
    assert capacity(tmp_path) == (2 * GIB, 0.75 * GIB)
    assert RamWatch(root=tmp_path).budget == int(1.6 * GIB)
    assert capacity(tmp_path / "no cgroups").total == psutil.virtual_memory().total


def test_a_cpu_quota_limits_the_cores(tmp_path):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_memory_pressure_stops_prefetching_warns_once_recovers_and_finally_raises(tmp_path, version):
    container = Container(tmp_path, version)
    watch = RamWatch(64 * GIB, root=tmp_path)
    dataset = st.Dataset(Counting([4] * 200))
    with Pool(2) as pool:
        guard = MemoryGuard(watch, pool)
        feed = guard.add(
            Feed(
                pool,
                Reader(dataset.loader, dataset.spec),
                Sampler(dataset.episode_keys, 1),
                ErrorPolicy(),
                GIB,
                False,
            )
        )
        batches, seen = feed.batches(0, 200), []

        def slots_in_use(gib):
            container.use(gib)
            for _ in range(12):
                watch.measure()
                guard.check()
                index, batch = next(batches)
                seen.append(index)
                assert batch["action"][0, 0, 0] == 1000 * int(batch.episode_keys[0][1:]) + 0.5
            return sum(slot.size > 0 for slot in feed._slots)

        assert slots_in_use(0.1) >= 5
        with pytest.warns(UserWarning, match="memory is short") as caught:
            assert slots_in_use(1.8) <= 2
            assert slots_in_use(0.1) >= 5
            with pytest.raises(st.StreamtrainError, match=r"102 MiB of 2\.0 GiB left.*--batch-size"):
                slots_in_use(1.9)
        assert len(caught) == 1
    assert seen == list(range(len(seen)))


ONE_LARGE_BATCH = """
import numpy as np, streamtrain as st
from streamtrain.stream.memory import tree_bytes

class Large(st.EpisodeLoader):
    def list_episodes(self): return ["a"]
    def load(self, key): return {"x": np.broadcast_to(np.uint8(1), (400, 1 << 20))}

before = tree_bytes()
with st.EpisodeStream(st.Dataset(Large()), workers=1) as stream:
    batch = next(stream)
    assert batch["x"].all()
    print(tree_bytes() - before)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or os.environ.get("STREAMTRAIN_PORTABLE") == "1", reason="needs PSS"
)
def test_shared_memory_is_counted_once(tmp_path):
    """It runs in a script, since pytest's PSS changes whenever another process maps TensorFlow."""
    done = run_script(tmp_path, ONE_LARGE_BATCH)
    assert done.returncode == 0, done.stderr
    assert 380 << 20 < int(done.stdout) < 500 << 20


def test_a_soft_limit_below_the_hard_one_counts(tmp_path):
    container = Container(tmp_path, 2)
    (container.folder / "memory.high").write_text(f"{GIB}\n")
    assert capacity(tmp_path) == (GIB, GIB - int(0.1 * GIB))
