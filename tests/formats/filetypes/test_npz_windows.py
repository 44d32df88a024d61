import numpy as np

import streamtrain as st
from streamtrain.formats.filetypes import npz


def test_windows_of_a_compressed_episode_do_not_inflate_it_again_and_again(tmp_path, monkeypatch):
    frames = np.repeat(np.arange(200, dtype=np.uint8), 100_000).reshape(200, -1)
    np.savez_compressed(tmp_path / "episode_0.npz", observation=frames, action=np.ones((200, 1)))
    inflated, blocks = [], npz._ZippedColumn.blocks
    monkeypatch.setattr(
        npz._ZippedColumn,
        "blocks",
        lambda self, offset, size: inflated.append(offset + size) or blocks(self, offset, size),
    )
    for batch in st.EpisodeStream(st.open_dataset(tmp_path), 1, window=4, workers=0):
        np.testing.assert_array_equal(batch["observation"][0], frames[batch.starts[0] :][:4])
    assert 0 < sum(inflated) < 4 * frames.nbytes
