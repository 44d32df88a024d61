"""Layers that turn an instruction's tokens or embedding into features, and condition others on those."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.text import FIRST_WORD, NO_WORD
from streamtrain.models.compat import consumers
from streamtrain.models.layers.core import fold, serializable, unfold
from streamtrain.models.layers.state import StateDropout

SENTENCE_FEATURES = 64

_WORD_FEATURES = 32
_EMBEDDING_GAIN = 4.0  # an embedding has length 1, and similar sentences differ by a small part of that
_MOST_MIXED = 0.45  # the share of another row's sentence
_LEAST_SCALE = 0.6  # about the cosine between a sentence and a loose rewording of it


@serializable
class HideText(StateDropout):
    """In training, takes the instruction away from a random share of the batch's rows."""

    hidden = NO_WORD


@serializable
class Words(keras.Layer):
    """Encodes `[B, T, tokens]` as `[B, T, features]`, with two convolutions over the words and their mean.

    Each word is embedded with its position, so the order of the words counts.
    """

    def __init__(self, capacity: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.capacity = capacity

    def build(self, input_shape: Any) -> None:
        normal = keras.initializers.RandomNormal
        self.table = self.add_weight(
            (FIRST_WORD + self.capacity, _WORD_FEATURES), normal(stddev=1.0), name="table"
        )
        self.places = self.add_weight((input_shape[-1], _WORD_FEATURES), normal(stddev=0.1), name="places")
        self.first = self.add_weight((3 * _WORD_FEATURES, _WORD_FEATURES), "glorot_uniform", name="first")
        self.second = self.add_weight((3 * _WORD_FEATURES, SENTENCE_FEATURES), "he_normal", name="second")

    def call(self, inputs: Any) -> Any:
        return unfold(self.encode(fold(inputs)), inputs)

    def encode(self, tokens: Any) -> Any:
        tokens = tf.minimum(tf.maximum(tf.cast(tokens, tf.int32), 0), FIRST_WORD + self.capacity - 1)
        is_word = tf.cast(tokens >= FIRST_WORD, tf.float32)[:, :, None]
        x = (tf.gather(self.table.value, tokens) + self.places) * is_word
        x += tf.nn.relu(_over_neighbours(x, self.first)) * is_word
        x = tf.nn.relu(_over_neighbours(x, self.second)) * is_word
        return tf.reduce_sum(x, 1) / tf.maximum(tf.reduce_sum(is_word, 1), 1.0)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((*inputs.shape[:2], SENTENCE_FEATURES))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "capacity": self.capacity}


def _over_neighbours(words: Any, kernel: Any) -> Any:
    padded = tf.pad(words, [[0, 0], [1, 1], [0, 0]])
    rows = tf.reshape(tf.concat([padded[:, :-2], words, padded[:, 2:]], 2), [-1, kernel.shape[0]])
    return tf.reshape(tf.matmul(rows, kernel), [-1, words.shape[1], kernel.shape[1]])


def once_per_sentence(layer: Words, call: Callable[..., Any], inputs: Any) -> Any:
    """`Words.call` on only the distinct sentences of a batch. XLA and exports need fixed shapes."""
    distinct, places = tf.raw_ops.UniqueV2(x=fold(inputs), axis=[0])
    features = layer.encode(tf.ensure_shape(distinct, [None, inputs.shape[2]]))
    return unfold(tf.gather(features, places), inputs)


@serializable
class SentenceNoise(keras.Layer):
    """Scales pretrained `[B, T, size]` embeddings. In training it disturbs them, as rewording would.

    No instruction, which is all ones, becomes all zeros.
    """

    def __init__(self, noise: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.noise = noise
        self.seeds = keras.random.SeedGenerator()

    def call(self, inputs: Any, training: bool = False) -> Any:
        x = inputs - tf.reduce_mean(inputs, axis=2, keepdims=True)
        if training:
            level = keras.random.uniform(tf.shape(x[:, :1, :1]), seed=self.seeds)
            noise = self.noise * keras.random.normal(tf.shape(x[:, :1]), seed=self.seeds)
            # A rewording lies between the known sentences, and should count as the nearest of them.
            share = _MOST_MIXED * keras.random.uniform(tf.shape(level), seed=self.seeds)
            is_given = tf.cast(tf.reduce_any(x != 0, axis=2, keepdims=True), x.dtype)
            x += share * is_given * (tf.roll(x[:, :1], 1, axis=0) - x)
            x += level * (noise - (1 - _LEAST_SCALE) * x)
        return _EMBEDDING_GAIN * x

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "noise": self.noise}


@serializable
class Film(keras.Layer):
    """Scales and shifts each channel of `x` by amounts that depend on a sentence (Perez et al., 2018).

    It takes `[x, sentence]`. The sentence has the leading axes of `x`, and then its features.
    """

    def build(self, input_shape: Any) -> None:
        shape = input_shape[1][-1], 2 * input_shape[0][-1]
        self.kernel = self.add_weight(shape, keras.initializers.VarianceScaling(0.1), name="kernel")

    def call(self, inputs: list[Any]) -> Any:
        x, sentence = inputs
        both = tf.matmul(tf.reshape(sentence, [-1, sentence.shape[-1]]), self.kernel)
        both = unfold(both, sentence) if len(sentence.shape) == 3 else both
        for _ in range(len(x.shape) - len(sentence.shape)):
            both = tf.expand_dims(both, -2)
        scale, shift = tf.split(both, 2, axis=-1)
        return x * (1 + scale) + shift

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]


@serializable
class OptionalTextModel(keras.Model):
    """A functional model that may be called without the inputs that go to a `HideText`."""

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        texts = {name: it for name, it in self.input.items() if isinstance(consumers(it)[0], HideText)}
        others = sorted(self.input.keys() - texts.keys())
        if not isinstance(inputs, Mapping) and len(given := keras.tree.flatten(inputs)) == len(others):
            inputs = dict(zip(others, given, strict=True))
        if isinstance(inputs, Mapping) and (missing := texts.keys() - inputs.keys()) and inputs:
            steps = keras.ops.shape(next(iter(inputs.values())))[:2]
            blank = {
                it: keras.ops.full((*steps, texts[it].shape[2]), NO_WORD, texts[it].dtype) for it in missing
            }
            inputs = {name: keras.ops.convert_to_tensor(it) for name, it in inputs.items()} | blank
        return super().__call__(inputs, *args, **kwargs)


def noise_for(embeddings: np.ndarray) -> float:
    """The most noise under which the training sentences can still be told apart."""
    some = np.unique(embeddings, axis=0)[:: -(-len(embeddings) // 1000) or 1]
    distances = np.sqrt(np.maximum(2 - 2 * some @ some.T, 0)) + 2 * np.eye(len(some))
    return float(min(0.1, np.quantile(distances.min(axis=1), 0.25) / 8)) if len(some) else 0.0
