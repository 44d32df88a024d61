import subprocess
import sys

import numpy as np
import pytest

import streamtrain as st
from streamtrain.storage.atomic import atomic_folder

KILLED = """
import os, pathlib, sys
from streamtrain.storage.atomic import atomic_folder
with atomic_folder(pathlib.Path(sys.argv[1]), "last") as temporary:
    (temporary / "half").touch()
    os.kill(os.getpid(), 9)
"""
NO_LOCKS = """
import errno, fcntl
def fail(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = fail
"""


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_writers_temporary_folder_is_removed_and_a_live_ones_is_kept(tmp_path, exists):
    out = tmp_path / "my-policy"
    if exists:
        out.mkdir()
    with atomic_folder(out, "last") as live:
        for _ in range(2):
            assert subprocess.run([sys.executable, "-c", KILLED, out]).returncode == -9
        assert live.exists() and len(list(tmp_path.rglob("half"))) == 1
        (live / "last").touch()
    assert (out / "last").exists()


def test_a_field_may_have_any_name(tmp_path):
    episode = {"file": np.arange(3.0), "allow_pickle": np.ones(3), "action": np.zeros((3, 2))}
    st.EpisodeWriter(tmp_path).write(episode)
    np.testing.assert_equal(st.open_dataset(tmp_path)[0], episode)


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_writers_of_one_folder_the_first_to_finish_wins(tmp_path, exists):
    out = tmp_path / "my-policy"
    if exists:
        out.mkdir()
    rejected = pytest.raises(st.StreamtrainError, match="another process has written")
    with rejected, atomic_folder(out, "last") as temporary:
        (temporary / "last").write_text("ours")
        with atomic_folder(out, "last") as other:  # of the same process id, as in two containers
            (other / "last").write_text("theirs")
    assert [(path.name, path.read_text()) for path in tmp_path.rglob("*") if path != out] == [
        ("last", "theirs")
    ]


def test_without_file_locks_no_temporary_folder_is_removed(tmp_path):
    out = tmp_path / "my-policy"
    with atomic_folder(out, "last") as live:
        assert subprocess.run([sys.executable, "-c", NO_LOCKS + KILLED, out]).returncode == -9
        (live / "last").touch()
    assert (out / "last").exists()
