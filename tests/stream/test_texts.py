import numpy as np
import pytest

import streamtrain as st
from tests.episodes import InMemory, random_episodes, write_npz

EPISODES = [
    episode
    | {
        "mission": f"tâche {number}",
        "phase": np.array([f"{number}.{t // 2}" for t in range(len(episode["action"]))]),
    }
    for number, episode in enumerate(random_episodes([5, 3, 7]))
]


@pytest.mark.parametrize(
    "options", [{}, {"window": 3, "burn_in": 1}, {"window": 3, "cache_bytes": 1 << 20, "workers": 1}]
)
@pytest.mark.parametrize("from_files", [False, True])
def test_text_passes_through_the_stream_but_is_not_iterated(tmp_path, options, from_files):
    dataset = st.open_dataset(write_npz(tmp_path, EPISODES)) if from_files else st.Dataset(InMemory(EPISODES))
    seen = 0
    with st.EpisodeStream(dataset, 2, epochs=2, **{"workers": 0} | options) as stream:
        for batch in stream:
            assert list(batch) == ["observation", "action"] and set(batch.texts) == {"mission", "phase"}
            for row, (key, start) in enumerate(zip(batch.episode_keys, batch.starts, strict=True)):
                real, episode = batch.mask[row], dataset[key]
                for name in batch.texts:
                    assert (
                        batch[name][row, real].tolist() == episode[name][start : start + real.sum()].tolist()
                    )
                    assert not any(batch[name][row, ~real])
                seen += batch.loss_mask[row].sum()
    assert seen == 2 * 15


def test_an_episode_without_its_text_is_still_streamed():
    episodes = [*EPISODES, *random_episodes([4]), random_episodes([4])[0] | {"mission": ["a", "b"]}]
    with st.EpisodeStream(st.Dataset(InMemory(episodes)), 5, workers=0, shuffle=False) as stream:
        assert next(stream)["mission"][:, 0].tolist() == ["tâche 0", "tâche 1", "tâche 2", "", ""]


def test_augment_may_reword_the_text():
    class Polite(InMemory):
        def augment(self, episode, rng):
            return episode | {"mission": f"please, {episode['mission']}"}

    with st.EpisodeStream(st.Dataset(Polite(EPISODES)), 1, workers=0, shuffle=False) as stream:
        assert next(stream)["mission"][0, 0] == "please, tâche 0"
