import os
import subprocess
import sys

import numpy as np

from tests.formats.writers import write_robomimic

READ = """
import sys, streamtrain as st
from streamtrain.formats.filetypes import hdf5
asked, locate = [], hdf5._locate
hdf5._locate = lambda *arguments: asked.append(1) or locate(*arguments)
dataset = st.open_dataset(sys.argv[1], ["actions"], format="robomimic")
total = sum(episode["actions"].sum() for episode in dataset)
print(len(asked), total)
"""


def test_the_index_is_kept_and_is_never_stale_or_needed(tmp_path):
    def read(home=tmp_path / "home"):
        environment = os.environ | {"STREAMTRAIN_CACHE_HOME": str(home)}
        asked, total = subprocess.check_output(
            [sys.executable, "-c", READ, tmp_path / "a.hdf5"], env=environment
        ).split()
        np.testing.assert_allclose(
            float(total), sum(episode["actions"].sum() for episode in episodes.values()), 1e-5
        )
        return int(asked)

    episodes = write_robomimic(tmp_path / "a.hdf5", {0: 4, 1: 5, 2: 6})
    assert [read(), read()] == [3, 0]
    (log,) = (tmp_path / "home" / "index").iterdir()
    log.write_bytes(log.read_bytes().replace(b" 5 ", b" 4 "))
    assert [read(), read()] == [1, 0]
    episodes = write_robomimic(tmp_path / "a.hdf5", {0: 6, 1: 5, 2: 4}, seed=1)
    assert read() == 3
    assert len(list(log.parent.iterdir())) == 1
    assert read(home=tmp_path / "a.hdf5" / "cannot be made") == 3
