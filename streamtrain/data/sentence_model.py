"""Runs a pretrained BERT sentence encoder in NumPy. Each export's runner.py holds this module.

Training, the server and every kind of export then share one implementation, which needs no framework.
"""

import json
import math
from pathlib import Path

import numpy as np

from streamtrain.errors import StreamtrainError, import_package

SENTENCE_FOLDER = "text_encoder"  # in a run folder or an export
SENTENCE_FILES = ("config.json", "tokenizer.json", "model.safetensors")
POOLING_FILE = "1_Pooling/config.json"  # optional; without it, the tokens are averaged

_MOST_PIECES = 128
# Formula 7.1.26 of Abramowitz and Stegun, whose error is below float32's rounding.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


class SentenceModel:
    """A folder in the layout of sentence-transformers.

    Attributes:
        size: the length of an embedding.
        most_pieces: the word pieces of a sentence that are read.
    """

    def __init__(self, folder: Path) -> None:
        tokenizers, safetensors = (
            import_package(module, "tokenizers safetensors", "a pretrained text encoder")
            for module in ("tokenizers", "safetensors.numpy")
        )
        try:
            config = json.loads((folder / "config.json").read_bytes())
            pooling = (
                json.loads((folder / POOLING_FILE).read_bytes()) if (folder / POOLING_FILE).exists() else {}
            )
            _check_bert(config)
            stored = safetensors.load_file(folder / "model.safetensors")
            self._weights = {name.removeprefix("bert."): it.astype(np.float32) for name, it in stored.items()}
            self._tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
            self._takes_first = (
                bool(pooling.get("pooling_mode_cls_token")) or pooling.get("pooling_mode") == "cls"
            )
            self._layers, self._heads = config["num_hidden_layers"], config["num_attention_heads"]
            self._epsilon = config.get("layer_norm_eps", 1e-12)
            self.size: int = config["hidden_size"]
            self.most_pieces: int = min(_MOST_PIECES, config["max_position_embeddings"])
            self("check")
        except Exception as error:  # the libraries raise their own kinds
            raise StreamtrainError(f"cannot load the text encoder in {folder}: {error}") from None

    def __call__(self, sentence: str) -> tuple[np.ndarray, bool]:
        """The sentence's embedding, of length 1, and whether it was cut to `most_pieces`."""
        pieces = self._tokenizer.encode(sentence, padding=None, truncation=None).ids
        is_cut = len(pieces) > self.most_pieces
        pieces = [*pieces[: self.most_pieces - 1], pieces[-1]] if is_cut else pieces
        words, places, kinds = (
            self._weights[f"embeddings.{it}_embeddings.weight"] for it in ("word", "position", "token_type")
        )
        x = self._normalized(words[pieces] + places[: len(pieces)] + kinds[0], "embeddings")
        for layer in (f"encoder.layer.{number}" for number in range(self._layers)):
            attended = self._linear(
                self._attention(x, f"{layer}.attention.self"), f"{layer}.attention.output.dense"
            )
            x = self._normalized(x + attended, f"{layer}.attention.output")
            hidden = _gelu(self._linear(x, f"{layer}.intermediate.dense"))
            x = self._normalized(x + self._linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
        pooled = x[0] if self._takes_first else x.mean(axis=0)
        return (pooled / np.linalg.norm(pooled)).astype(np.float32), is_cut

    def _attention(self, x: np.ndarray, name: str) -> np.ndarray:
        query, key, value = (
            self._linear(x, f"{name}.{part}").reshape(len(x), self._heads, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(key.shape[2])
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        return (weights / weights.sum(axis=2, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _normalized(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + self._epsilon)
        return x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


def _check_bert(config: dict[str, object]) -> None:
    for key, expected in (
        ("model_type", "bert"),
        ("hidden_act", "gelu"),
        ("position_embedding_type", "absolute"),
    ):
        if config.get(key, expected) != expected:
            raise ValueError(
                f"its {key} is {config[key]!r}, and only BERT models such as "
                "sentence-transformers/all-MiniLM-L6-v2 are supported"
            )


def _gelu(x: np.ndarray) -> np.ndarray:
    z = np.abs(x) / math.sqrt(2)
    erf = 1 - np.polyval(np.array(_ERF_TERMS, np.float32), 1 / (1 + _ERF_SCALE * z)) * np.exp(-z * z)
    return x * (1 + np.sign(x) * erf) / 2
