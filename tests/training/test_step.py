import keras
import numpy as np
import pytest
from keras import layers

import streamtrain as st
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import Output
from streamtrain.data.summary import summarize
from streamtrain.data.task import define_task
from streamtrain.models import Blueprint
from streamtrain.models.binding import bind
from streamtrain.models.layers.core import replace_time_distributed
from streamtrain.planning.fields import choose_fields
from streamtrain.settings.definitions import Settings
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.training.behavior_cloning import BehaviorCloningLoss
from streamtrain.training.step import MeasureStep, TrainStep, as_tensors
from tests.episodes import Counting, InMemory, random_episodes


class StepHarness:
    """A model with its loss and update step, and batches that are padded to any given length."""

    def __init__(self, episodes, model, outputs):
        dataset = st.Dataset(InMemory(episodes))
        parsed = [Output.parse(text, dataset.spec) for text in outputs]
        self.keys, self.lengths = dataset.episode_keys, [len(episode["observation"]) for episode in episodes]
        self.reader = ExampleReader(dataset.loader, dataset.spec, ["observation"], parsed)
        replace_time_distributed(model)
        task = define_task(self.reader, summarize(self.reader, self.keys[-1]).statistics, {})
        self.objective = BehaviorCloningLoss(model, bind(model, task), {})
        optimizer = keras.optimizers.SGD(1.0)
        optimizer.build(model.trainable_variables)
        self.step = TrainStep(model, optimizer, self.objective, self.reader.spec, clip_norm=0)

    def batches(self, batch_size, window=None, padded_to=None):
        class Padded(Sampler):
            longest = padded_to or Sampler.longest

        sampler = Padded(self.keys, batch_size, window=window or padded_to, lengths=self.lengths)
        feed = Feed(Pool(0), self.reader, sampler, ErrorPolicy(), 1 << 20, augment=False)
        return [batch for _, batch in feed.batches(0, sampler.batches_per_epoch)]


def test_every_head_and_metric_has_its_known_value_however_long_the_padding():
    episodes = [{"observation": np.ones((n, 1), np.float32), "one": np.ones(n)} for n in (3, 10)]
    changes = []
    for padded_to in (10, 32):
        inputs = keras.Input((None, 1), name="observation")
        widths = {"mse": 1, "l1": 1, "categorical": 2, "binary": 1}
        heads = {
            name: layers.Dense(width, kernel_initializer="zeros")(inputs) for name, width in widths.items()
        }
        model = keras.Model(inputs, heads)
        harness = StepHarness(episodes, model, [f"{head}=one:{head}" for head in widths])
        (batch,) = harness.batches(2, padded_to=padded_to)
        assert batch.mask.shape == (2, padded_to)
        update = harness.step(batch)
        assert harness.objective.means(update.totals) == pytest.approx(
            {"loss": 2 + 2 * np.log(2), "mse_loss": 1, "mse_mae": 1, "l1_loss": 1, "l1_mae": 1}
            | {
                "categorical_loss": np.log(2),
                "categorical_accuracy": 0,
                "binary_loss": np.log(2),
                "binary_accuracy": 0,
            }
        )
        # Each head has a kernel and a bias, whose gradients are 2, 1, (0.5, 0.5) and 0.5 in size.
        assert update.gradient_norm == pytest.approx(np.sqrt(2 * (4 + 1 + 0.5 + 0.25)))
        changes.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_array_max_ulp(*changes, maxulp=1)  # a longer sum is added up in another order


@pytest.mark.parametrize("head", ["mse", "mixture", "flow"])
def test_padding_changes_nothing_for_chunks_and_sampling_heads(head):
    loader = InMemory(random_episodes([3, 10]))
    settings = Settings(outputs=f"action:{head}", chunk=4, units=4, dense=4, flow_units=8)
    dataset, results = st.Dataset(loader), []
    reader = choose_fields(dataset, settings).reader(loader, dataset.spec)
    task = define_task(reader, summarize(reader, "e1").statistics, {})
    for padded_to in (10, 32):
        keras.utils.set_random_seed(0)
        model = st.build_network(Blueprint(task, settings))
        objective, optimizer = BehaviorCloningLoss(model, bind(model, task), {}), keras.optimizers.SGD(0.1)
        optimizer.build(model.trainable_variables)
        sampler = type("Padded", (Sampler,), {"longest": padded_to})(
            ["e0", "e1"], 2, window=32, lengths=[3, 10]
        )
        ((_, batch),) = Feed(Pool(0), reader, sampler, ErrorPolicy(), 1 << 20, augment=False).batches(0, 1)
        update = TrainStep(model, optimizer, objective, reader.spec, clip_norm=0)(batch)
        measured, _ = MeasureStep(model, objective, reader.spec)(batch)
        results.append(
            np.concatenate([part.ravel() for part in (update.totals, measured, *model.get_weights())])
        )
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "middle",
    [
        lambda: layers.BatchNormalization(),
        lambda: layers.TimeDistributed(keras.Sequential([layers.Dense(3), layers.BatchNormalization()])),
        lambda: layers.Dense(3, activity_regularizer="l2"),
        lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    ],
    ids=["batch norm", "batch norm per step", "activity penalty", "bidirectional"],
)
def test_padding_reaches_no_weight_or_moving_statistic(middle):
    weights = []
    for padded_to in (10, 32):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((None, 3), name="observation")
        model = keras.Model(inputs, layers.Dense(2)(middle()(inputs + 5)))
        harness = StepHarness(random_episodes([3, 10]), model, ["action"])
        harness.step(harness.batches(2, padded_to=padded_to)[0])
        weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_windows_make_every_step_a_target_with_one_trace():
    inputs = keras.Input((None, 3), name="observation")
    model = keras.Model(
        inputs, {name: layers.LSTM(3, return_sequences=True)(inputs) for name in ("now", "next")}
    )
    harness = StepHarness(random_episodes([1, 7, 50, 400]), model, ["now=observation", "next=observation@1"])
    counts = sum(harness.step(batch).totals[1] for batch in harness.batches(4, window=16))
    assert counts.tolist() == [458, 458, 454, 454]  # only an episode's last step has no next one
    for batch in harness.batches(3):
        harness.step(batch)
    assert harness.step.compiled.experimental_get_tracing_count() == 1


def test_tensors_share_the_memory_of_the_batch_and_keep_it_alive():
    dataset = st.Dataset(Counting([4] * 40))
    with st.EpisodeStream(dataset, 1, workers=2, shuffle=False) as stream:
        batch = next(stream)
        tensor = as_tensors(batch)[0]
        batch["observation"][0, 0, 0] = 77
        assert tensor[0, 0, 0] == 77
        del batch
        kept = [as_tensors(batch)[0] for batch in stream]
    assert [float(later[0, 0, 0]) for later in [tensor, *kept]] == [77, *range(1000, 40_000, 1000)]
