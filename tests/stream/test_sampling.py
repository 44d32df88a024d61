from collections import Counter

import numpy as np
import pytest

import streamtrain as st
from streamtrain.stream.sampler import DatasetWeight, Sampler
from tests.episodes import Counting, collect


def windows(lengths, **options):
    """For each row of the stream: its steps, and those of them that carry a loss."""
    dataset = st.Dataset(Counting(lengths))
    with st.EpisodeStream(dataset, batch_size=3, workers=0, shuffle=False, **options) as stream:
        return [
            (values[real].tolist(), values[counted].tolist())
            for batch in stream
            for values, real, counted in zip(
                batch["observation"][..., 0].astype(int), batch.mask, batch.loss_mask, strict=True
            )
        ]


def test_a_stride_overlaps_windows_and_the_last_ones_are_padded():
    assert [steps for steps, _ in windows([7], window=4, stride=2)] == [
        [0, 1, 2, 3],
        [2, 3, 4, 5],
        [4, 5, 6],
        [6],
    ]


def test_without_padding_the_last_window_ends_with_its_episode():
    found = [steps for steps, _ in windows([7, 2, 4], window=4, stride=2, pad=False)]
    assert found == [[0, 1, 2, 3], [2, 3, 4, 5], [3, 4, 5, 6], [1000, 1001], [2000, 2001, 2002, 2003]]


def test_burn_in_is_real_context_with_no_loss():
    assert windows([7], window=3, burn_in=2) == [
        ([0, 1, 2], [0, 1, 2]),
        ([1, 2, 3, 4, 5], [3, 4, 5]),
        ([4, 5, 6], [6]),
    ]


def test_overlapping_windows_do_not_depend_on_the_number_of_loaders():
    dataset = st.Dataset(Counting([9, 1, 30]))
    options = {"window": 5, "stride": 2, "burn_in": 3, "epochs": 2}
    assert collect(dataset, workers=0, **options) == collect(dataset, workers=2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2}, "needs a window"),
        ({"burn_in": 1}, "needs a window"),
        ({"window": 2, "stride": 3}, "leave steps out"),
    ],
)
def test_window_options_that_make_no_sense_are_rejected(options, message):
    with pytest.raises(st.StreamtrainError, match=message):
        windows([5], **options)


@pytest.mark.parametrize("pad", [True, False])
def test_steps_by_episode_matches_the_sampled_segments(pad):
    sampler = Sampler("abc", 4, window=5, stride=2, pad=pad, lead=1, lengths=[1, 12, 31])
    given = Counter()
    for index in range(sampler.batches_per_epoch):
        for segment in sampler.batch(index):
            given[segment.key] += segment.stop - segment.start - segment.lead
    assert sampler.steps_by_episode().tolist() == [given[key] for key in "abc"]


@pytest.mark.parametrize("weights", [(1, 1, 2), (0.001, 5, 1)])
def test_datasets_are_mixed_by_weight_and_their_episodes_repeat_evenly(weights):
    keys = [
        f"{source}{number}"
        for source, count in zip("abc", (40, 3, 7), strict=True)
        for number in range(count)
    ]
    sampler = Sampler(
        keys, 10, shares=list(map(DatasetWeight, (range(40), range(40, 43), range(43, 50)), weights))
    )
    seen = Counter(segment.key for index in range(100 * 5) for segment in sampler.batch(index))
    for source, weight in zip("abc", weights, strict=True):
        counts = [seen[key] for key in keys if key[0] == source]
        assert sum(counts) == pytest.approx(5000 * weight / sum(weights), abs=1)
        assert np.ptp(counts) <= 1


def test_weights_apply_to_steps_whatever_the_episode_lengths():
    lengths = {"a": 200, "b": 200, "c": 10, "d": 10}
    sampler = Sampler(
        "abcd", 4, lengths=list(lengths.values()), shares=[DatasetWeight([0, 1], 1), DatasetWeight([2, 3], 1)]
    )
    steps = [lengths[segment.key] for index in range(1000) for segment in sampler.batch(index)]
    assert 200 * steps.count(200) / sum(steps) == pytest.approx(0.5, abs=0.01)


def test_batching_by_length_pads_little_and_stays_shuffled():
    lengths = np.random.default_rng(0).integers(60, 181, 403)
    keys = list(map(str, range(403)))
    sampler = Sampler(keys, 16, lengths=lengths, by_length=True)
    epochs = [
        [[int(segment.key) for segment in sampler.batch(26 * epoch + k)] for k in range(26)]
        for epoch in (0, 1)
    ]
    for batches in epochs:
        assert sorted(number for batch in batches for number in batch) == list(range(403))
        assert lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches) > 0.9
        assert abs(np.corrcoef(range(26), [lengths[batch].mean() for batch in batches])[0, 1]) < 0.5
    assert max(len(set(a) & set(b)) for a in epochs[0] for b in epochs[1]) < 13
    assert Sampler(keys, 16, lengths=lengths, by_length=True).batch(30) == sampler.batch(30)
